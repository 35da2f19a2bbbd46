// The versions of a chat. Each is a session that left another at one turn, to edit or regenerate it.

import { chat } from "./chat.js";
import { focusInput, iconButton } from "./controls.js";
import { el, fill } from "./dom.js";

let marks = {};
let focusAfter = null;

const markOf = (session) => (Object.hasOwn(marks, session) ? marks[session] : {});
export const originalOf = (session) => markOf(session).chat ?? session;

/** By original: the newest title and pin that any version was given, and that version's `id`. */
export let labels = new Map();

/** Oldest first. */
export const versionsOf = (original) => [original, ...Object.keys(marks).filter((id) => marks[id].chat === original)];

export function setMarks(fetched) {
  marks = fetched;
  const labelled = Object.keys(marks).filter((id) => marks[id].title);
  labelled.sort((a, b) => marks[a].at - marks[b].at);
  labels = new Map(labelled.map((id) => [originalOf(id), { ...marks[id], id }]));
  for (const control of document.querySelectorAll(".versions")) control.draw();
}

/** The last session on the way back from `session` that has this turn as its own. */
const authorOf = (session, turn) => (markOf(session).turn > turn ? authorOf(markOf(session).of, turn) : session);

function alternatives(session, turn) {
  const first = authorOf(session, turn - 1);
  const leftHere = (id) => markOf(id).turn === turn && authorOf(id, turn - 1) === first;
  return [first, ...versionsOf(originalOf(session)).filter(leftHere)];
}

/** Runs a message's turn again, with `text` in its place if that is given. */
export async function revise(message, text) {
  const { session } = chat.getSnapshot();
  const version = await chat.revise(message.id, text);
  setMarks(await chat.marks());
  if (chat.getSnapshot().session !== session) return;
  chat.open(version);
  focusInput();
}

export function regenerate(turn) {
  const message = chat.getSnapshot().messages.find((it) => it.role === "user" && it.turn === turn);
  if (!message || message.scheduled) throw new Error("This reply answers no message of yours.");
  return revise(message);
}

export function versionSwitch({ id, turn }, session) {
  const control = el("span.versions", { role: "group", ariaLabel: "Versions" });
  let drawn;
  control.draw = () => {
    const isFirst = chat.getSnapshot().messages.find((it) => it.role === "user" && it.turn === turn)?.id === id;
    const all = isFirst ? alternatives(session, turn) : [];
    if (drawn === (drawn = all.join())) return;
    const place = all.indexOf(authorOf(session, turn));
    const step = (name, label, by) => {
      const go = () => {
        focusAfter = { session: all.at((place + by) % all.length), turn, label };
        chat.open(focusAfter.session);
      };
      const element = iconButton(name, label, go);
      if (focusAfter?.session === session && focusAfter.turn === turn && focusAfter.label === label) {
        focusAfter = null;
        queueMicrotask(() => element.focus());
      }
      return element;
    };
    control.hidden = all.length < 2;
    if (control.hidden) return;
    fill(control, step("back", "Previous version", -1), `${place + 1} / ${all.length}`, step("next", "Next version", 1));
  };
  control.draw();
  return control;
}
