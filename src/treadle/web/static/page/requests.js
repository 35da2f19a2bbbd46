// Cards for calls that wait for a person: an approval, an answer, or what came of them.

import { argumentList } from "./calls.js";
import { chat } from "./chat.js";
import { button, focusInput } from "./controls.js";
import { el } from "./dom.js";
import { joined, literal, moment } from "./format.js";
import { icon } from "./icons.js";

export function unknownOutcomeCard({ id, tool, reason, arguments: values }) {
  const note = el("input", { placeholder: "Details, if any", ariaLabel: "Details, if any" });
  const choice = (label, result) => button(label, () => chat.resolve(id, result()).then(focusInput));
  const tookEffect = () => `It took effect. ${note.value}`.trim();
  return el(
    "section.request",
    { ariaLabel: `The outcome of ${tool} is unknown` },
    el("h3", {}, icon("alert"), el("span", {}, "Did ", el("code", {}, tool), " take effect?")),
    el("p", {}, `${reason} Check, and say what you found.`),
    argumentList(values),
    el("div.choices", {}, note, choice("It had no effect", () => null), choice("It took effect", tookEffect)),
  );
}

const TEN_YEARS = 10 * 365 * 86_400; // A wait with no time-out lasts a century.

export function waitNotice({ kind, tool, arguments: values, asked_at, expires_at }) {
  const what = { timer: "", signal: ` for the signal ${literal(values.name ?? "")}`, outcome: ` for the outcome of ${tool}` };
  const until = expires_at - asked_at < TEN_YEARS ? ` until ${moment(expires_at)}` : "";
  return el("div.notice", { role: "status" }, el("span", {}, `Waiting${what[kind]}${until}`));
}

/** With `onDecided` it stands outside its conversation, so it says who is asking. */
export function requestCard(request, onDecided) {
  const asks = request.kind !== "approval";
  const { question, schema } = request.kind === "question" ? request.arguments : {};
  const typed = schema && schema.type !== "string";
  const placeholder = typed ? "Your answer, as JSON" : asks ? "Your answer" : "Reason, if you reject";
  const note = el("input", { placeholder, ariaLabel: placeholder });
  const choice = (label, decide, style) => button(label, () => decide().then(onDecided ?? focusInput), style);
  const accept = asks
    ? choice("Answer", () => chat.answer(request.id, note.value), ".primary")
    : request.can_approve && choice("Approve", () => chat.approve(request), ".primary");
  const reject = choice(asks ? "Decline" : "Reject", () => chat.reject(request, note.value));
  const keep = request.replaces && request.can_approve && choice("Keep the logged result", () => chat.keep(request));
  note.onkeydown = (event) => {
    if (event.key === "Enter" && !event.isComposing && note.value) (asks ? accept : reject).click();
  };

  const wants = asks ? "needs your answer" : accept ? "needs approval" : "waits for an approver";
  const why = request.kind !== "answer" && request.reason !== `${request.tool} needs approval.` && request.reason;
  const who = onDecided && joined(`For ${request.principal ?? "the program"}`, moment(request.asked_at));
  const url = asks && /^https?:\/\//i.test(request.arguments.url) && URL.parse(request.arguments.url);
  const link = url && el("a", { href: url.href, target: "_blank", rel: "noopener noreferrer" }, `Open ${url.host}`);
  return el(
    "section.request",
    { ariaLabel: `${request.tool} ${wants}` },
    el("h3", {}, icon("shield"), el("span", {}, el("code", {}, request.tool), ` ${wants}`)),
    who && el("p.quiet", {}, who),
    why && el("p", {}, why),
    argumentList(schema ? { question, ...(typed && { schema }) } : request.arguments),
    link && el("p", {}, link),
    el("div.choices", {}, note, reject, keep, accept),
  );
}
