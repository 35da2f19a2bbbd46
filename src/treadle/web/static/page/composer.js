// Writing a message: sending, steering, stopping and slash commands.

import { chat, isBusy } from "./chat.js";
import { explain, focusInput, reporting, showDialog, toast } from "./controls.js";
import { byId, el, fill } from "./dom.js";
import { fileTray } from "./files.js";
import { literal } from "./format.js";
import { chatKey, post } from "./outbox.js";
import { save } from "./unsent.js";

const [form, input, send, stop] = ["composer", "input", "send", "stop"].map(byId);
let about, drafts, drawFiles, shownDraft;

function draft() {
  if (!drafts.has(chatKey())) drafts.set(chatKey(), { text: "", files: [] });
  return drafts.get(chatKey());
}

export function setInput(text) {
  input.value = text;
  input.focus();
  onInput();
}

/** Puts a message that was not sent back, ahead of whatever has been written since. */
export function takeBack({ text, files }) {
  draft().files = [...files, ...draft().files];
  drawFiles();
  setInput([text, input.value].filter(Boolean).join("\n"));
}

export function showComposer(now, before) {
  if (draft() !== shownDraft) {
    shownDraft = draft();
    if (input.value !== shownDraft.text) input.value = shownDraft.text;
    drawFiles();
  } else if (now.phase === before.phase && now.pending === before.pending) return;
  draw();
}

function onInput() {
  draft().text = input.value;
  save();
  draw();
}

/** What a message would do to the turn that is open. */
function effectOfSending(snapshot) {
  const ways = snapshot.pending.map((request) => request.on_message);
  if (isBusy(snapshot)) return "Joins at the next step";
  const isHarmless = ways.length > 0 && ways.every((way) => way === ways[0] && way !== "withdraw");
  return snapshot.phase === "waiting" && !isHarmless ? "Sending withdraws the request" : "";
}

function draw() {
  const snapshot = chat.getSnapshot();
  const [busy, waiting] = [isBusy(snapshot), snapshot.phase === "waiting"];
  const written = Boolean(input.value.trim() || draft().files.length);
  const isAsked = snapshot.pending.some((request) => request.on_message === "answer");
  const focused = document.activeElement;
  input.placeholder = busy ? "Type to steer…" : isAsked ? "Type your answer…" : `Message ${about.title}…`;
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
  stop.hidden = !(busy || waiting);
  send.hidden = !stop.hidden && !written;
  send.disabled = !written;
  if ([stop, send].includes(focused) && (focused.hidden || focused.disabled)) focusInput();
  byId("hint").textContent = written ? effectOfSending(snapshot) : "";

  const matches = matchingCommands();
  const choice = (name) => {
    const onclick = () => setInput(`/${name} `);
    return el("button.row", { onclick }, el("code", {}, `/${name}`), about.commands[name]);
  };
  fill(byId("commands"), matches.map(choice));
  byId("commands").hidden = !matches.length;
}

function matchingCommands() {
  const names = /^\/\S*$/.test(input.value) ? Object.keys(about.commands) : [];
  return names.filter((name) => name.startsWith(input.value.slice(1)));
}

async function submit(onSent) {
  const { text, files } = draft();
  if (!text.trim() && !files.length) return;
  const [, command, rest] = text.match(/^\/(\S+)\s*([^]*)/) ?? [];
  if (Object.hasOwn(about.commands, command)) {
    const from = draft();
    setInput("");
    return runCommand(command, rest).catch((error) => {
      if (from === draft()) takeBack({ text, files: [] });
      toast(explain(error));
    });
  }
  post(text, files);
  draft().files = [];
  drawFiles();
  setInput("");
  onSent();
}

async function runCommand(name, rest) {
  const result = await chat.act(name, rest);
  if (result) showDialog(`/${name}`, el("pre", {}, literal(result)));
}

export function startComposer(info, kept, onSent) {
  [about, drafts] = [info, kept.drafts];
  drawFiles = fileTray(about.max_body * 0.74, draft, onInput); // Base64 adds a third.
  form.onsubmit = (event) => {
    event.preventDefault();
    submit(onSent);
  };
  stop.onclick = reporting(chat.abort);
  input.oninput = onInput;
  input.onkeydown = (event) => {
    const [completion] = matchingCommands();
    const touch = matchMedia("(pointer: coarse)").matches;
    if (event.isComposing || event.shiftKey) return;
    if (event.key === "Enter" && !touch) form.requestSubmit();
    else if (event.key === "Tab" && completion) setInput(`/${completion} `);
    else if (event.key === "Escape" && isBusy(chat.getSnapshot())) stop.click();
    else return;
    event.preventDefault();
  };
}
