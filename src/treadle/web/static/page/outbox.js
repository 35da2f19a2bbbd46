// Messages show as soon as they are sent, and stay with their chat until the server has them.

import { newId } from "../client/http.js";
import { fileLabel } from "./attachments.js";
import { chat, isBusy } from "./chat.js";
import { button, explain, focusInput } from "./controls.js";
import { byId, el, fill, keyedList } from "./dom.js";
import { bubble } from "./folding.js";
import { save } from "./unsent.js";

const showList = keyedList(byId("outbox"), ({ id, error }) => `${id} ${error}`, view);
const underWay = new Set();
let kept, events;

/** The session's id or, for a chat that has none yet, a stand-in. */
export const chatKey = () => chat.getSnapshot().session ?? kept.blank;

const here = () => kept.outbox.filter((message) => (message.session ?? message.blank) === chatKey());
export const hasUnsent = () => here().length > 0;

/** `onChange` follows each change, `onAccepted` a delivery, and `onTakenBack` gets a message. */
export function startOutbox(restored, listeners) {
  [kept, events] = [restored, listeners];
  deliverAll();
}

/** So that a new chat is empty, even while the first message of another is on its way. */
export function leaveBlankChat() {
  if (kept.outbox.some(({ session, blank }) => !session && blank === kept.blank)) kept.blank = newId();
  changed();
}

export function post(text, files) {
  const snapshot = chat.getSnapshot();
  const { session } = snapshot;
  kept.outbox.push({ id: newId(), session, blank: kept.blank, text, files, steer: isBusy(snapshot) });
  deliverAll();
}

export function showOutbox({ messages, queued }) {
  const logged = ({ id }) => [queued, messages].some((list) => list.findLast((it) => it.id === id));
  const arrived = here().filter(logged);
  if (arrived.length) remove(...arrived);
  showList(here());
}

function changed() {
  save();
  events.onChange();
}

function remove(...messages) {
  kept.outbox = kept.outbox.filter((message) => !messages.includes(message));
  changed();
}

// One at a time in each chat, so that they keep their order. A message that arrives twice runs once.
function deliverAll() {
  const waiting = kept.outbox.filter((message) => !message.sent && !message.error);
  for (const [first] of Map.groupBy(waiting, (it) => it.session ?? it.blank).values()) {
    if (!underWay.has(first)) deliver(first);
  }
  changed();
}

async function deliver(message) {
  const { id, text, steer, files: attachments, blank } = message;
  underWay.add(message);
  try {
    const session = await chat.send(message.session, text, { id, steer, attachments });
    if (!message.session) moveBlankChat(blank, session);
    message.sent = true;
    setTimeout(remove, 5000, message); // The stream brings it sooner, unless the app hides it.
    events.onAccepted();
  } catch (error) {
    message.error = explain(error);
  }
  underWay.delete(message);
  deliverAll();
}

function moveBlankChat(blank, session) {
  for (const message of kept.outbox) if (message.blank === blank) message.session ??= session;
  if (kept.drafts.has(blank)) kept.drafts.set(session, kept.drafts.get(blank));
  kept.drafts.delete(blank);
  if (chatKey() === blank) chat.open(session);
}

function view(message) {
  const { text, files, error } = message;
  const again = () => {
    message.error = undefined;
    deliverAll();
    focusInput();
  };
  const takeBack = () => {
    events.onTakenBack(message);
    remove(message);
  };
  const state = el("div.state", { role: error ? "alert" : null });
  if (error) fill(state, el("span", {}, `Not sent. ${error}`), button("Send again", again), button("Edit", takeBack));
  else fill(state, "Sending…");
  const chips = files.map((file) => el("span.chip", {}, fileLabel(file.name, file.size)));
  return el("div.sending", {}, chips.length > 0 && el("div.chips", {}, chips), text && bubble(text), state);
}
