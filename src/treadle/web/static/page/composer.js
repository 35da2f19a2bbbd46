// Writing a message: sending, steering, stopping and slash commands.

import { newId } from "../client/http.js";
import { chat, draftsOf, isBusy } from "./chat.js";
import { reporting, showDialog, toast } from "./controls.js";
import { byId, el, fill } from "./dom.js";
import { fileTray } from "./files.js";
import { literal } from "./format.js";

const [form, input, send, stop] = ["composer", "input", "send", "stop"].map(byId);
let about, drafts, files;
let unconfirmed = null;

export function setInput(text) {
  input.value = text;
  input.focus();
  onInput();
}

export function showComposer(now, before) {
  if (now.session !== before.session) {
    input.value = drafts.get(now.session);
  } else if (now.phase === before.phase) return;
  draw();
}

function onInput() {
  drafts.set(chat.getSnapshot().session, input.value);
  draw();
}

function draw() {
  const snapshot = chat.getSnapshot();
  const [busy, waiting] = [isBusy(snapshot), snapshot.phase === "waiting"];
  const written = Boolean(input.value.trim() || files.get().length);
  input.placeholder = busy ? "Type to steer…" : `Message ${about.title}…`;
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
  stop.hidden = !(busy || waiting);
  send.hidden = !stop.hidden && !written;
  send.disabled = !written;
  const effect = waiting ? "Sending withdraws the request" : busy ? "Joins at the next step" : "";
  byId("hint").textContent = written ? effect : "";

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
  const [text, attachments] = [input.value, files.get()];
  if (!text.trim() && !attachments.length) return;
  const [, command, rest] = text.match(/^\/(\S+)\s*([^]*)/) ?? [];
  setInput("");
  try {
    if (Object.hasOwn(about.commands, command)) return await runCommand(command, rest);
    files.set([]);
    onSent();
    await deliver(text, attachments);
  } catch (error) {
    setInput([text, input.value].filter(Boolean).join("\n"));
    files.set([...new Set([...attachments, ...files.get()])]);
    toast(error.message);
  }
}

// A message that seemed to fail may have arrived, so sending it again reuses its id.
async function deliver(text, attachments) {
  const content = JSON.stringify([text, attachments.map((file) => [file.name, file.size])]);
  const again = unconfirmed?.failed && unconfirmed.content === content;
  const id = again ? unconfirmed.id : newId();
  const attempt = (unconfirmed = { content, id, failed: false });
  const { session } = chat.getSnapshot();
  try {
    await (isBusy(chat.getSnapshot()) ? chat.steer : chat.run)(text, { attachments, id });
    if (unconfirmed === attempt) unconfirmed = null;
    if (drafts.get(session) === input.value) {
      drafts.set(session, ""); // What was typed meanwhile goes with a new chat to its id.
      onInput();
    }
  } catch (error) {
    attempt.failed = true;
    throw error;
  }
}

async function runCommand(name, rest) {
  const result = await chat.act(name, rest);
  if (result) showDialog(`/${name}`, el("pre", {}, literal(result)));
}

export function startComposer(info, onSent) {
  about = info;
  drafts = draftsOf(about.user);
  files = fileTray(about.max_body * 0.74, draw); // Base64 adds a third.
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
