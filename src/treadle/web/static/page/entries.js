// A card at the desk. It stays in its place from the request to what came of it.

import { chat } from "./chat.js";
import { el, fill } from "./dom.js";
import { joined, literal, moment } from "./format.js";
import { icon } from "./icons.js";
import { answerForm, approvalForm, outcomeForm, particulars, titleOf } from "./requests.js";

const DECISIONS = { approved: "Approved", rejected: "Rejected", answered: "Answered", kept: "The logged result was kept" };
const OUTCOMES = {
  "": ["clock", "Not finished yet"],
  ok: ["check", "Done"],
  error: ["alert", "Failed"],
  invalid: ["alert", "Not run: its arguments were not valid"],
  denied: ["alert", "Refused"],
  rate_limited: ["alert", "Not run: too many calls"],
  expired: ["close", "Expired"],
  not_run: ["close", "Withdrawn before it ran"],
  interrupted: ["alert", "Interrupted"],
  unknown: ["alert", "Outcome unknown"],
  gone: ["close", "No longer waiting"],
};

export const ownerOf = ({ principal }) => principal ?? "the program";

/** An icon's name, and who did what. */
export function verdictOf({ decision, by, reason, edits, outcome, failure, settled_by }) {
  const changes = Object.entries(edits ?? {}).map(([name, value]) => `${literal(name)} changed to ${literal(value, 0)}`);
  const decided = decision && [`${DECISIONS[decision]} by ${by}`, ...changes].join(", with ") + (reason && `: ${literal(reason)}`);
  if (settled_by) {
    const said = outcome === "ok" ? "It took effect" : "It had no effect";
    return [outcome === "ok" ? "check" : "close", joined(decided, `${said}, says ${settled_by}`)];
  }
  if (decision && decision !== "approved") return [decision === "rejected" ? "close" : "check", decided];
  const [mark, ended] = OUTCOMES[outcome] ?? OUTCOMES.gone;
  return [mark, joined(decided, failure ? `${ended}: ${literal(failure)}` : ended)];
}

/** `refresh` fetches the desk again. The card has its `form` and, if it may be decided with others, a `box`. */
export function entryCard(first, refresh) {
  const { request } = first;
  const title = titleOf(request);
  const box = el("input", { type: "checkbox", ariaLabel: `Select ${title}, for ${ownerOf(request)}` });
  const facts = joined(`For ${ownerOf(request)}`, title !== request.tool && request.kind === "approval" && request.tool, moment(request.asked_at));
  const verdict = el("p.verdict", { role: "status", tabIndex: -1 });
  const foot = el("div.foot", {}, verdict);
  const heading = el("div.top", {}, el("label", {}, box), el("div", {}, el("h3", {}, el("strong", {}, title)), el("p.quiet", {}, facts)));
  const card = el("div.request", { role: "group", ariaLabel: title }, heading, particulars(request, true), foot);
  let [entry, shown, wasLate] = [null, "", false];

  async function after(error) {
    wasLate = error?.status === 409;
    await refresh();
    showVerdict();
  }

  function formOf({ state }) {
    if (state === "unsettled") return outcomeForm(request, after);
    if (state !== "open") return null;
    if (request.kind === "approval") return approvalForm(request, true, after);
    return answerForm(request, (text) => chat.answer(request, text), after);
  }

  function showVerdict() {
    const [mark, said] = entry.state === "open" ? [] : verdictOf(entry);
    const text = joined(said, wasLate && entry.state === "closed" && "Yours came too late, and was not used");
    if (text !== shown) fill(verdict, text && [icon(mark), el("span", {}, text, el("time.quiet", {}, moment(entry.at)))]);
    shown = text;
    card.dataset.mark = mark ?? "";
  }

  card.update = (next) => {
    const [before, hadFocus] = [entry, card.contains(document.activeElement)];
    const room = card.form?.querySelector(".choices").getBoundingClientRect().height;
    entry = next;
    showVerdict();
    if (next.state === before?.state) return;
    foot.style.setProperty("--room", `${room ?? 0}px`); // The verdict takes the buttons' place, so nothing below moves.
    card.form?.remove();
    if ((card.form = formOf(next))) foot.append(card.form);
    card.box = card.form?.approve ? box : null;
    [box.disabled, card.dataset.state] = [!card.box, next.state];
    box.checked = false;
    if (hadFocus) verdict.focus({ preventScroll: true });
  };
  card.update(first);
  return card;
}
