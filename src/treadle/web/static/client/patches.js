// Applies the server's patches. What a patch does not touch keeps its identity.

const NO_HTML = { settled: [], open: "", rest: "" };
const UNFINISHED = ["queued", "waiting", "running"];

export const EMPTY = Object.freeze({
  session: null,
  seq: 0,
  phase: "idle",
  messages: [],
  earlier: 0,
  queued: [],
  scheduled: [],
  text: "",
  html: NO_HTML,
  reasoning: "",
  retry: 0,
  retry_in: 0,
  calls: [],
  output: {},
  todos: [],
  pending: [],
  waits: [],
  unknown: [],
  usage: { input_tokens: 0, output_tokens: 0, cost: 0 },
  error: null,
  resumable: false,
  connection: "none",
});

const changed = (text, change) => (change ? (change.set ?? text + change.add) : text);

export function applyPatch(old, patch) {
  const { messages, length, text, html, reasoning, output, ...replaced } = patch;
  const next = { ...old, ...replaced };
  next.text = changed(old.text, text);
  next.reasoning = changed(old.reasoning, reasoning);
  if (text) next.html = patchedHtml(old.html, text, html);
  if (output) {
    const entries = Object.entries(output);
    next.output = Object.fromEntries(entries.map(([id, by]) => [id, changed(old.output[id], by)]));
  }
  if (messages) {
    next.messages = old.messages.slice(0, "earlier" in patch ? 0 : length - next.earlier);
    for (const [place, message] of messages) {
      if (place >= next.earlier) next.messages[place - next.earlier] = message;
    }
    next.calls = next.messages.filter((message) => UNFINISHED.includes(message.status));
  }
  return next;
}

function patchedHtml(old, text, html) {
  const from = "set" in text ? NO_HTML : old;
  if (!html) return { ...from, rest: changed(from.rest, text) };
  return {
    settled: html.settled ? [...from.settled, html.settled] : from.settled,
    open: from.open.slice(0, html.keep) + html.open,
    rest: html.rest,
  };
}
