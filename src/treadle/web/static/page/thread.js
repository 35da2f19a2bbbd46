// The conversation, and keeping its end in view.

import { chat } from "./chat.js";
import { button, focusInput, reporting } from "./controls.js";
import { byId, el, fill, keyedList } from "./dom.js";
import { showReply } from "./reply.js";
import { messageView, question, scheduledMessage } from "./messages.js";
import { hold } from "./presses.js";
import { requestCard, unknownOutcomeCard, waitNotice } from "./requests.js";

const [scroller, messages, earlier, latest] = ["scroller", "messages", "earlier", "latest"].map(byId);
const session = () => chat.getSnapshot().session;
const key = ({ role, id }) => `${session()} ${role} ${id}`;
const view = (message) => messageView(message, session());
const cardOf = (id) => messages.querySelector(`[data-id="${CSS.escape(id)}"]`);
const showMessages = keyedList(messages, key, view);
const showQueued = keyedList(byId("queued"), key, view);
const showScheduled = keyedList(byId("scheduled"), key, (message) => scheduledMessage(message, true));
const showWaits = keyedList(byId("waits"), key, waitNotice);
const isQuestion = ({ tool, on_message }) => tool === "ask_user" && on_message === "answer";
const showRequests = keyedList(byId("requests"), key, (it) => (isQuestion(it) ? question(it) : requestCard(it)));
const showUnknown = keyedList(byId("unknown"), key, unknownOutcomeCard);
let following = true;
let scrolledTo = 0;

export function showThread(now, before) {
  const first = now.earlier < before.earlier && messages.firstChild;
  const offset = first && first.offsetTop - scroller.scrollTop;
  earlier.hidden = !now.earlier;
  if (now.messages !== before.messages) showMessages(underTheirParents(now.messages));
  showReply(now);
  showQueued(now.queued);
  showScheduled(now.scheduled);
  showWaits(now.waits);
  showUnknown(now.unknown);
  showRequests(now.pending);
  // A finger gives no sign of where it is about to land, so all cards that may have moved are held.
  const changed = ["pending", "unknown"].some((name) => now[name] !== before[name]);
  if (changed && (before.pending?.length || before.unknown?.length)) {
    scroller.querySelectorAll(".request button").forEach(hold);
  }
  for (const [id, text] of Object.entries(now.output)) {
    if (text !== before.output[id]) cardOf(id)?.showOutput?.(text);
  }
  if (now.pending !== before.pending || now.calls !== before.calls) {
    // A request's card stands in for that of its call.
    for (const { id } of [...(before.calls ?? []), ...now.calls]) {
      const card = cardOf(id);
      if (card) card.hidden = now.pending.some((request) => request.call_id === id);
    }
  }
  if (["connection", "resumable", "phase"].some((name) => now[name] !== before[name])) {
    showBanner(now);
  }
  if (now.session !== before.session) followEnd();
  else if (first) scroller.scrollTop = first.offsetTop - offset;
}

/** A call that a script or a tool made follows that one, whatever else ran meanwhile. */
function underTheirParents(all) {
  const ids = new Set(all.map(({ id }) => id));
  const byParent = Map.groupBy(all, ({ parent }) => (ids.has(parent) ? parent : null));
  const under = (id) => (byParent.get(id) ?? []).flatMap((it) => (it.role === "tool" ? [it, ...under(it.id)] : it));
  return under(null);
}

function showBanner({ connection, resumable, phase, error }) {
  const banner = byId("banner");
  const say = (text, action) => fill(banner, text && el("span", {}, text), action);
  const resume = () => chat.resume().then(focusInput);
  if (connection === "refused") say(error.includes(session()) ? "This chat does not exist, or is not yours." : error);
  else if (connection === "reconnecting") say("The connection was lost. Reconnecting…");
  else if (!resumable) say();
  else if (phase === "error") say("This turn did not finish.", button("Try again", resume));
  else say("This turn was interrupted.", button("Resume", resume, ".primary"));
  banner.hidden = !banner.firstChild;
}

export function followEnd() {
  following = latest.hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
  scrolledTo = scroller.scrollTop;
}

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  const gap = scrollHeight - scrollTop - clientHeight;
  if (scrollTop < scrolledTo && gap > 4) following = false;
  else if (gap < 40) following = true;
  scrolledTo = scrollTop;
  latest.hidden = following || gap < 160;
};
// What the reader unfolds should stay where it is.
scroller.onclick = ({ target }) => {
  if (target.closest("details:not([open]) > summary, .more[aria-expanded=true]")) following = false;
};
latest.onclick = () => (followEnd(), focusInput());
earlier.onclick = reporting(chat.loadEarlier);

const resized = new ResizeObserver(() => following && followEnd());
resized.observe(byId("thread"));
resized.observe(scroller);
const nearTop = ([seen]) => seen.isIntersecting && !following && earlier.click();
new IntersectionObserver(nearTop, { root: scroller, rootMargin: "600px" }).observe(earlier);
