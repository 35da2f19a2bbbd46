// The reply that is streaming, or a sign that one is on its way.

import { byId, el, setText } from "./dom.js";
import { streamedMarkdown } from "./markdown.js";
import { reasoningView } from "./messages.js";

const reasoning = reasoningView("");
const markdown = Object.assign(streamedMarkdown(), { dir: "auto" });
const working = el("p.working", { hidden: true });
let thinking = false;

reasoning.hidden = true;
byId("draft").append(reasoning, markdown, working);

export function showReply(snapshot) {
  const { phase, text, retry } = snapshot;
  reasoning.hidden = !snapshot.reasoning;
  setText(reasoning.lastChild, snapshot.reasoning);
  // It folds itself once, when the answer begins. In between it stays as the reader leaves it.
  if (thinking !== Boolean(snapshot.reasoning && !text)) {
    reasoning.open = thinking = !thinking;
    reasoning.querySelector("span").classList.toggle("working", thinking);
  }
  markdown.hidden = !text;
  markdown.show(snapshot.html);
  working.hidden = phase !== "thinking" || Boolean(text || snapshot.reasoning);
  setText(working, retry ? "The model did not answer. Trying again…" : "Thinking…");
}
