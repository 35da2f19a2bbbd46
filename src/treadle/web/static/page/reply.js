// The reply that is streaming, or a sign that one is on its way.

import { button } from "./controls.js";
import { byId, el, setText } from "./dom.js";
import { elapsed } from "./format.js";
import { streamedMarkdown } from "./markdown.js";
import { reasoningView } from "./messages.js";
import { regenerate } from "./versions.js";

const [SHOW_TIME_AFTER, OFFER_RETRY_AFTER] = [5, 20];
const reasoning = reasoningView("");
const markdown = Object.assign(streamedMarkdown(), { dir: "auto" });
const [label, clock] = [el("span.working"), el("span.meta", { role: "timer" })];
const again = button("Try again", () => regenerate(shown.messages.at(-1)?.turn));
const progress = el("p.progress", { hidden: true }, label, clock, again);
let thinking = false;
let [shown, lastNews, ticking] = [{}, 0, 0];

reasoning.hidden = true;
byId("draft").append(reasoning, markdown, progress);

export function showReply(snapshot) {
  const { text, messages } = snapshot;
  reasoning.hidden = !snapshot.reasoning;
  setText(reasoning.lastChild, snapshot.reasoning);
  // It folds itself once, when the answer begins. In between it stays as the reader leaves it.
  if (thinking !== Boolean(snapshot.reasoning && !text)) {
    reasoning.open = thinking = !thinking;
    reasoning.querySelector("span").classList.toggle("working", thinking);
  }
  markdown.hidden = !text;
  markdown.show(snapshot.html);

  const isNews = ["phase", "text", "reasoning", "messages"].some((name) => snapshot[name] !== shown[name]);
  // A chat that has just been opened may have been waiting since its last message.
  const since = !shown.seq && !text && !snapshot.reasoning && messages.at(-1)?.role === "user" && messages.at(-1).at;
  if (isNews) lastNews = Math.min(Date.now(), since ? since * 1000 : Infinity);
  shown = snapshot;
  showProgress();
}

function showProgress() {
  const { phase, text, retry, retry_in } = shown;
  const quiet = (Date.now() - lastNews) / 1000;
  const hasBegun = Boolean(text || shown.reasoning);
  clearTimeout(ticking);
  progress.hidden = phase !== "thinking" || (hasBegun && !retry && quiet < SHOW_TIME_AFTER);
  if (phase !== "thinking") return;
  const when = retry_in >= 2 ? ` within ${elapsed(retry_in)}` : "";
  setText(label, retry ? `The assistant is busy. Trying again${when}…` : hasBegun ? "Still working…" : "Thinking…");
  clock.textContent = quiet < SHOW_TIME_AFTER ? "" : elapsed(quiet);
  again.hidden = quiet < OFFER_RETRY_AFTER;
  ticking = setTimeout(showProgress, 1000);
}
