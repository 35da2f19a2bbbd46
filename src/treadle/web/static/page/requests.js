// Cards for calls that wait for a person: an approval, an answer, or what came of them.

import { argumentList } from "./calls.js";
import { chat } from "./chat.js";
import { focusInput } from "./controls.js";
import { el } from "./dom.js";
import { field, schemaOf } from "./form.js";
import { literal, moment } from "./format.js";
import { icon } from "./icons.js";

const TEN_YEARS = 10 * 365 * 86_400; // A wait with no time-out lasts a century.

export const argumentsOf = (request) => ({ ...request.arguments, ...request.unmasked });
const questionOf = ({ kind, arguments: values }) => kind === "question" && values.question;
export const titleOf = (request) => literal(request.summary || questionOf(request) || request.tool);

/** What is asked, and by which sub-agent. Whoever may approve sees every argument. */
export function particulars(request, mayApprove) {
  const { kind, tool, reason, summary, agent, task } = request;
  const why = kind !== "answer" && request.on_message !== "answer" && reason !== `${tool} needs approval.` && reason;
  const { question, schema, ...beside } = request.arguments;
  const values = argumentList(questionOf(request) ? beside : argumentsOf(request));
  const folded = values && summary && !mayApprove && el("details", {}, el("summary.quiet", {}, "Details", icon("chevron")), values);
  const url = kind !== "approval" && /^https?:\/\//i.test(request.arguments.url) && URL.parse(request.arguments.url);
  const link = url && el("a", { href: url.href, target: "_blank", rel: "noopener noreferrer" }, `Open ${url.host}`);
  return [
    task && el("p.task", {}, "The sub-agent ", el("strong", {}, agent), ` asks. Its task: ${literal(task)}`),
    why && el("p", {}, why),
    folded || values,
    link && el("p", {}, link),
  ];
}

/**
 * A form that sends one decision at a time. `act(send)` calls `after(error)` when the server has
 * answered, and shows a refusal in place.
 */
function decisionForm(after) {
  const problem = el("p.problem", { role: "alert" });
  const form = el("form.deciding", { onsubmit: (event) => event.preventDefault() }, problem);
  async function act(send) {
    if (form.ariaBusy) return;
    [form.ariaBusy, problem.textContent] = ["true", ""];
    const error = await send().then(() => null, (error) => error);
    await after(error);
    [form.ariaBusy, problem.textContent] = [null, error?.message ?? ""];
  }
  // A click leaves the focus where it is, which may be in the reason of another card.
  const onmousedown = (event) => event.preventDefault();
  const choice = (label, onclick, style = "") => el(`button.button${style}`, { type: "button", onclick, onmousedown }, label);
  return { form, act, choice };
}

const noteBox = (label) => el("input", { placeholder: label, ariaLabel: label, maxLength: 9000 });
const isEnter = ({ key, isComposing, target }) => key === "Enter" && !isComposing && target.matches("input");

/** The form also has `approve()` and `reject(reason)`, for deciding several at once. */
export function approvalForm(request, mayApprove, after) {
  const { form, act, choice } = decisionForm(after);
  const note = noteBox("Reason, if you reject");
  // An argument with a hidden part would be sent back with that part lost.
  const editable = Object.entries(argumentsOf(request)).filter(([, it]) => !JSON.stringify(it).includes("[redacted]"));
  let editor = null;

  function toggleEditor() {
    editor?.element.remove();
    const value = Object.fromEntries(editable);
    editor = editor ? null : field(schemaOf(value), { label: "Change the arguments", value });
    [edit.textContent, accept.textContent] = editor ? ["Undo changes", "Approve with changes"] : ["Edit", "Approve"];
    if (!editor) return;
    editor.first = editor.read();
    form.prepend(editor.element);
    editor.element.querySelector("input, select, textarea")?.focus();
  }
  const isChanged = ([name, value]) => JSON.stringify(value) !== JSON.stringify(editor.first[name]);
  const edits = () => (editor ? Object.fromEntries(Object.entries(editor.read()).filter(isChanged)) : undefined);
  form.approve = () => form.reportValidity() && act(() => chat.approve(request, edits()));
  form.reject = (reason = "") => act(() => chat.reject(request, note.value || reason));
  note.onkeydown = (event) => void (isEnter(event) && note.value && form.reject());

  const accept = mayApprove && choice("Approve", form.approve, ".primary");
  const edit = mayApprove && editable.length > 0 && choice("Edit", toggleEditor);
  const keep = mayApprove && request.replaces && choice("Keep the logged result", () => act(() => chat.keep(request)));
  form.append(el("div.choices", {}, note, edit, choice("Reject", () => form.reject()), keep, accept));
  return form;
}

export function answerForm(request, send, after) {
  const { form, act, choice } = decisionForm(after);
  const schema = request.kind === "question" && request.arguments.schema;
  const answer = field(schema || { type: "string" }, { label: "Your answer", required: Boolean(schema) });
  // An answer is logged as text, so anything else goes as its JSON.
  const text = () => (!schema || schema.type === "string" ? (answer.read() ?? "") : JSON.stringify(answer.read() ?? null));
  const accept = choice("Answer", () => form.reportValidity() && act(() => send(text())), ".primary");
  const decline = choice("Decline", () => act(() => chat.reject(request, schema ? "" : text())));
  form.onkeydown = (event) => void (isEnter(event) && event.target.value && accept.click());
  form.prepend(answer.element ?? "");
  form.append(el("div.choices", {}, decline, accept));
  return form;
}

export function outcomeForm(request, after) {
  const { form, act, choice } = decisionForm(after);
  const note = noteBox("Details, if any");
  const settle = (label, result) => choice(label, () => act(() => chat.resolve(request, result())));
  const choices = [settle("It had no effect", () => null), settle("It took effect", () => `It took effect. ${note.value}`.trim())];
  form.prepend(el("p", {}, el("strong", {}, "Did it take effect?"), " Check, and say what you found."));
  form.append(el("div.choices", {}, note, choices));
  return form;
}

function chatCard(request, mark, wants, formOf) {
  const leave = (error) => {
    const focused = document.activeElement;
    if (!error && (focused === document.body || card.contains(focused))) focusInput();
  };
  const heading = el("h3", {}, icon(mark), el("span", {}, el("strong", {}, titleOf(request)), " ", el("span.wants", {}, wants)));
  const label = { ariaLabel: `${titleOf(request)} ${wants}`, role: "group" };
  const card = el("div.request", label, heading, particulars(request, request.can_approve), formOf(leave));
  return card;
}

export function requestCard(request) {
  const { id, kind, can_approve } = request;
  if (kind !== "approval") {
    return chatCard(request, "shield", "needs your answer", (after) => answerForm(request, (text) => chat.answer(id, text), after));
  }
  const wants = can_approve ? "needs approval" : "waits for an approver";
  return chatCard(request, "shield", wants, (after) => approvalForm(request, can_approve, after));
}

export const unknownOutcomeCard = (request) =>
  chatCard(request, "alert", "has an unknown outcome", (after) => outcomeForm(request, after));

export function waitNotice({ kind, tool, reason, arguments: values, asked_at, expires_at }) {
  const what = { timer: "", signal: ` for the signal ${literal(values.name ?? "")}`, outcome: ` for the outcome of ${tool}` };
  const until = expires_at - asked_at < TEN_YEARS ? ` until ${moment(expires_at)}` : "";
  const why = reason && `. ${literal(reason)}`;
  return el("div.notice", { role: "status" }, el("span", {}, `Waiting${what[kind]}${until}${why}`));
}
