// A timeline of the session's steps, each with its exact request.

import { chat } from "./chat.js";
import { copyButton, reporting } from "./controls.js";
import { byId, el, fill, keyedList } from "./dom.js";
import { cost, count, duration, joined } from "./format.js";
import { icon } from "./icons.js";

const panel = byId("inspector");
const key = (step) => `${chat.getSnapshot().session} ${step.step}`;
const showSteps = keyedList(byId("steps"), key, stepView);
let loading = false;
let outdated = false;

export function toggleInspector(open) {
  const hadFocus = panel.contains(document.activeElement);
  panel.hidden = !open;
  byId("inspect").ariaExpanded = String(open);
  if (open || hadFocus) byId(open ? "close-inspector" : "inspect").focus();
  refreshInspector();
}

export const refreshInspector = reporting(async () => {
  outdated = !panel.hidden;
  if (loading) return;
  loading = true;
  try {
    while (outdated) {
      outdated = false;
      const { session, seq } = chat.getSnapshot();
      const steps = seq ? await chat.steps() : [];
      if (session === chat.getSnapshot().session) showSteps(timed(steps));
    }
  } finally {
    loading = false;
  }
});

/** Lays the requests and calls of each turn end to end, as shares of its working time. */
function timed(steps) {
  return [...Map.groupBy(steps, (step) => step.turn).values()].flatMap((turn) => {
    const spans = turn.flatMap((step) => [step, ...step.calls]);
    const total = spans.reduce((sum, span) => sum + span.duration, 0) || 1;
    let start = 0;
    for (const span of spans) {
      Object.assign(span, { start, share: span.duration / total });
      start += span.share;
    }
    turn[0].heading = `Turn ${turn[0].turn + 1}`;
    return turn;
  });
}

function lane(name, span, kind) {
  const bar = el("i", { className: kind });
  bar.style.marginLeft = `${Math.min(span.start * 100, 98)}%`;
  bar.style.width = `${span.share * 100}%`;
  const time = el("span.meta", {}, duration(span.duration));
  return el("span.lane", {}, el("span.gist", {}, name), el("span.track", {}, bar), time);
}

function stepView(first) {
  const [summary, request] = [el("summary"), el("div.request-body")];
  const ontoggle = reporting(async () => {
    if (details.open && !request.firstChild) fill(request, requestView(await chat.request(first.step)));
  });
  const details = el("details.card", { ontoggle }, summary, request);
  const element = el("div.step", {}, first.heading && el("h3", {}, first.heading), details);
  element.update = (step) => {
    const cached = step.cache_read_tokens ? ` (${count(step.cache_read_tokens)} cached)` : "";
    const tokens = `${count(step.input_tokens)} in${cached} · ${count(step.output_tokens)} out`;
    const facts = el("span.meta", {}, joined(tokens, cost(step.cost)));
    fill(
      summary,
      el("span.head", {}, el("b", {}, `Step ${step.step}`), facts, icon("chevron")),
      lane(step.model || "model", step, "model"),
      step.calls.map((call) => lane(call.name, call, call.outcome === "ok" ? "tool" : "failed")),
    );
  };
  element.update(first);
  return element;
}

function requestView({ url, headers, body }) {
  const lines = Object.entries(headers).map(([name, value]) => `${name}: ${value}\n`);
  const json = JSON.stringify(body, null, 2);
  const target = el("span.gist", {}, url ? `POST ${url}` : "Request");
  const caption = el("figcaption", {}, target, copyButton("Copy the request's body", () => json));
  return el("figure.code", {}, caption, el("pre", { tabIndex: 0 }, `${lines.join("")}\n${json}`.trim()));
}

byId("inspect").onclick = () => toggleInspector(panel.hidden);
byId("close-inspector").onclick = () => toggleInspector(false);
