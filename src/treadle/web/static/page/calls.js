// A call's card: its arguments, live output, result and duration, and a sub-agent's own work.

import { attachments, sources } from "./attachments.js";
import { chat, viewer } from "./chat.js";
import { el, fill, setText } from "./dom.js";
import { duration, joined, literal } from "./format.js";
import { icon } from "./icons.js";
import { readable, structureIn, words } from "./readable.js";

const STATUS = {
  queued: ["clock", "Queued"],
  waiting: ["clock", "Waiting"],
  running: ["spinner", "Running"],
  ok: ["check", ""],
  error: ["alert", "Failed"],
  invalid: ["alert", "Invalid"],
  denied: ["close", "Denied"],
  rate_limited: ["close", "Rate limited"],
  rejected: ["close", "Rejected"],
  expired: ["close", "Expired"],
  not_run: ["close", "Not run"],
  interrupted: ["close", "Interrupted"],
  unknown: ["alert", "Outcome unknown"],
};

/** An icon's name and a label. A decision shows at once, though its call may wait behind another. */
function stateOf({ status, decision, decided_by }) {
  const [mark, label] = STATUS[status];
  if (decision === "settled") return [mark, `${status === "ok" ? "Took effect" : "Had no effect"}, says ${decided_by}`];
  if (decision === "rejected") return ["close", `Rejected by ${decided_by}`];
  if (decision === "approved") return [mark, joined(`Approved by ${decided_by}`, status === "waiting" ? "Queued" : label)];
  return [mark, label];
}

export function argumentList(values) {
  const rows = Object.entries(values).flatMap(([name, value]) => [
    el("dt", {}, literal(name)),
    el("dd", {}, literal(value)),
  ]);
  return rows.length > 0 && el("dl.arguments", {}, rows);
}

function exactly({ arguments: given, result }) {
  const hidden = el("p.quiet", {}, "Its arguments are not shown.");
  return [given ? argumentList(given) : hidden, result && el("pre", { tabIndex: 0 }, result)];
}

/** A script is for developers. The calls that it makes have cards of their own. */
const plainArguments = ({ name, arguments: given }) => (name !== "run_code" && given) || {};

/** What a call that went wrong returns is advice for the model. */
function plainly(call) {
  const { status, result } = call;
  const frame = (value) => el("div.plain-values", { tabIndex: 0 }, readable(value));
  const given = Object.keys(plainArguments(call)).length > 0 && frame(call.arguments);
  return [given, status === "ok" && result && frame(structureIn(result) ?? result)];
}

/** `viewOf` draws the messages of a sub-agent. */
export function callCard(first, session, viewOf) {
  const [summary, body, extras] = [el("summary"), el("div.body"), el("div")];
  const details = el("details", { ontoggle: drawBody }, summary, body);
  const output = el("pre.output", { hidden: true, tabIndex: 0 });
  const card = el("div.call", {}, el("div.card", {}, details, output), extras);
  let call;

  // Drawn only when it is open, since a long session has many large results.
  function drawBody() {
    if (!details.open) return;
    const work = call.kind === "agent" && el("div.nested");
    const [given, result] = viewer.isDeveloper ? exactly(call) : plainly(call);
    fill(body, given, work, result && [el("h3", {}, "Result"), result]);
    if (!body.firstChild) fill(body, el("p.quiet", {}, "There are no details."));
    if (!work) return;
    const child = `sub-${call.id}`;
    const shown = (message) => message.role !== "user" && viewOf(message, child);
    chat.history(child).then((messages) => fill(work, messages.map(shown)), () => work.remove());
  }

  card.update = (next) => {
    call = next;
    const [mark, label] = stateOf(call);
    const { isDeveloper } = viewer;
    const given = Object.values(isDeveloper ? (call.arguments ?? {}) : plainArguments(call));
    const values = given.filter((value) => isDeveloper || typeof value !== "object").map((value) => literal(value, 0));
    const name = call.summary ? literal(call.summary) : isDeveloper ? call.name : words(call.name);
    card.dataset.status = call.decision === "rejected" ? "rejected" : call.status;
    card.classList.toggle("decided", Boolean(call.decision));
    fill(
      summary,
      icon(mark),
      el(isDeveloper ? "span.name" : "span.name.plain", {}, name),
      isDeveloper && call.kind === "agent" && el("span.tag", {}, icon("agent"), "sub-agent"),
      isDeveloper && call.kind === "hosted" && el("span.tag", {}, "hosted"),
      el("span.gist", {}, !call.summary && values.join(", ").slice(0, 200)),
      el("span.meta", {}, joined(label, (isDeveloper || call.duration >= 1) && call.duration && duration(call.duration))),
      icon("chevron"),
    );
    fill(extras, attachments(call.attachments, session), sources(call.sources));
    if (call.status !== "running") card.showOutput("");
    drawBody();
  };

  card.showOutput = (text) => {
    const atEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 24;
    output.hidden = !text.trim();
    setText(output, text.replace(/\x1b\[[\d;?]*[A-Za-z]/g, "").trim());
    if (atEnd) output.scrollTop = output.scrollHeight;
  };

  card.dataset.id = first.id;
  card.classList.toggle("inner", Boolean(first.parent));
  card.update(first);
  return card;
}
