// One element for each kind of message.

import { attachments, sources } from "./attachments.js";
import { callCard } from "./calls.js";
import { chat } from "./chat.js";
import { button, copyButton, focusInput, iconButton } from "./controls.js";
import { el, fill } from "./dom.js";
import { bubble } from "./folding.js";
import { moment } from "./format.js";
import { icon } from "./icons.js";
import { blocks } from "./markdown.js";
import { readable, structureIn } from "./readable.js";
import { regenerate, revise, versionSwitch } from "./versions.js";

const VIEWS = {
  user: userMessage,
  assistant: reply,
  tool: (call, session) =>
    call.name === "ask_user" && call.arguments?.question ? question(call) : callCard(call, session, messageView),
  notice,
};

export const messageView = (message, session) => VIEWS[message.role](message, session);

export function reasoningView(text) {
  const summary = el("summary", {}, el("span", {}, "Reasoning"), icon("chevron"));
  return el("details.reasoning", {}, summary, el("div", { dir: "auto" }, text));
}

/** With `isAhead` its time has not come, so it can be cancelled. */
export function scheduledMessage({ id, text, at }, isAhead) {
  const label = el("p.quiet", {}, `Scheduled for ${moment(at)}`);
  const cancel = isAhead && button("Cancel", () => chat.cancel(id).then(focusInput));
  return el("article.scheduled", { ariaLabel: "Scheduled message" }, label, el("div", { dir: "auto" }, text), cancel);
}

/** A call of `ask_user`, or its request. The message box takes the answer. */
export function question(first) {
  const answer = el("div.answer");
  const asked = el("div.markdown", { dir: "auto" }, String(first.arguments.question));
  const element = el("article.question", { ariaLabel: "Question" }, asked, answer);
  element.update = ({ status, result }) => fill(answer, status === "ok" && result && bubble(result));
  element.update(first);
  element.dataset.id = first.id;
  return element;
}

function userMessage(first, session) {
  if (first.scheduled) return scheduledMessage(first);
  const element = el("article.user", { ariaLabel: "You" });
  let message;

  function draw() {
    const isOwn = message.turn >= 0;
    const edit = isOwn && iconButton("edit", "Edit", startEditing);
    const words = message.text && bubble(message.text);
    const versions = isOwn && versionSwitch(message, session);
    fill(element, attachments(message.attachments, session), words, actions(message, edit, versions));
    return edit;
  }

  function startEditing() {
    const box = el("textarea", { value: message.text, dir: "auto", rows: 3, ariaLabel: "New text" });
    const cancel = button("Cancel", () => draw().focus());
    const save = button("Save and send", () => revise(message, box.value), ".primary");
    box.oninput = () => (save.disabled = !box.value.trim() && !message.attachments.length);
    box.onkeydown = (event) => {
      const sends = event.key === "Enter" && !event.shiftKey && matchMedia("(pointer: fine)").matches;
      if (event.isComposing || !(sends || event.key === "Escape")) return;
      event.preventDefault();
      (sends ? save : cancel).click();
    };
    const editor = el("div.editor", {}, box, el("div.choices", {}, cancel, save));
    fill(element, attachments(message.attachments, session), editor);
    box.focus();
  }

  // A check may replace its text. A client that reconnects is sent equal messages again.
  element.update = (next) => {
    const isSame = JSON.stringify(next) === JSON.stringify(message);
    message = next;
    if (!isSame) draw();
  };
  element.update(first);
  return element;
}

function reply(message, session) {
  const { text, turn } = message;
  const again = turn >= 0 && iconButton("again", "Regenerate", () => regenerate(turn));
  const fork = turn >= 0 && iconButton("fork", "Go on in a new chat", () => chat.fork(turn + 1).then(focusInput));
  const value = structureIn(text);
  return el(
    "article.assistant",
    { ariaLabel: "Assistant" },
    message.reasoning && reasoningView(message.reasoning),
    el("div.markdown", { dir: "auto" }, value ? readable(value) : blocks(message.html)),
    attachments(message.attachments, session),
    sources(message.sources),
    text.trim() && actions(message, again, fork),
  );
}

function actions(message, ...more) {
  const copy = copyButton("Copy message", () => message.text);
  return el("div.actions", {}, copy, more, message.turn >= 0 && el("time", {}, moment(message.at)));
}

function notice({ kind, text }) {
  const isTrouble = ["error", "warning", "blocked"].includes(kind);
  return el(`div.notice.${kind}${isTrouble ? ".boxed" : ""}`, {}, isTrouble && icon("alert"), el("span", {}, text));
}
