// A chat as a Markdown file. It holds what the page shows, and so nothing that the app hides.

import { saveFile } from "./attachments.js";
import { chat } from "./chat.js";
import { words } from "./readable.js";

export async function exportChat(session, title, assistant) {
  const speech = (who, { text, attachments, sources = [] }) => [
    `## ${who}`,
    text,
    ...attachments.map(({ name }) => `*Attached: ${name || "a file"}*`),
    ...sources.map(({ url }) => `Source: ${url}`),
  ];
  const forms = {
    user: (message) => speech(message.scheduled ? "Scheduled" : "You", message),
    assistant: (message) => (message.text || message.attachments.length ? speech(assistant, message) : []),
    tool: ({ name, arguments: given, status }) =>
      name === "ask_user" && given ? [`## ${assistant}`, given.question] : [`> ${words(name)}: ${status === "ok" ? "done" : words(status)}`],
    notice: ({ text }) => [`> ${text}`],
  };
  const parts = (await chat.history(session)).flatMap((message) => forms[message.role](message));
  const text = [`# ${title}`, ...parts].filter(Boolean).join("\n\n");
  saveFile(new Blob([text, "\n"], { type: "text/markdown" }), `${title.slice(0, 60)}.md`);
}
