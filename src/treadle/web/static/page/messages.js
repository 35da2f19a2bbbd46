// One element for each kind of message.

import { attachments, sources } from "./attachments.js";
import { callCard } from "./calls.js";
import { chat } from "./chat.js";
import { setInput } from "./composer.js";
import { copyButton, iconButton } from "./controls.js";
import { el } from "./dom.js";
import { moment } from "./format.js";
import { icon } from "./icons.js";
import { blocks } from "./markdown.js";

const VIEWS = {
  user: userMessage,
  assistant: reply,
  tool: (call, session) => callCard(call, session, messageView),
  notice,
};

export const messageView = (message, session) => VIEWS[message.role](message, session);

export function reasoningView(text) {
  const summary = el("summary", {}, el("span", {}, "Reasoning"), icon("chevron"));
  return el("details.reasoning", {}, summary, el("div", { dir: "auto" }, text));
}

function scheduledMessage({ text, at }) {
  const label = el("p.quiet", {}, `Scheduled by the program for ${moment(at)}`);
  return el("article.scheduled", { ariaLabel: "Scheduled message" }, label, el("div", { dir: "auto" }, text));
}

function userMessage(message, session) {
  if (message.scheduled) return scheduledMessage(message);
  const edit = async () => {
    await chat.fork(message.turn);
    setInput(message.text);
  };
  return el(
    "article.user",
    { ariaLabel: "You" },
    attachments(message.attachments, session),
    message.text && el("div.bubble", { dir: "auto" }, message.text),
    actions(message, iconButton("fork", "Edit in a fork", edit)),
  );
}

function reply(message, session) {
  const fork = iconButton("fork", "Fork from here", () => chat.fork(message.turn + 1));
  return el(
    "article.assistant",
    { ariaLabel: "Assistant" },
    message.reasoning && reasoningView(message.reasoning),
    el("div.markdown", { dir: "auto" }, blocks(message.html)),
    attachments(message.attachments, session),
    sources(message.sources),
    message.text.trim() && actions(message, fork),
  );
}

function actions(message, fork) {
  const copy = copyButton("Copy message", () => message.text);
  return el("div.actions", {}, copy, fork, el("time", {}, moment(message.at)));
}

function notice({ kind, text }) {
  return el(`div.notice.${kind}`, {}, kind === "error" && icon("alert"), el("span", {}, text));
}
