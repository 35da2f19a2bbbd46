// A timeline of the session's steps, each with its exact request.

import { chat } from "./chat.js";
import { copyButton, reporting } from "./controls.js";
import { byId, el, fill, keyedList } from "./dom.js";
import { cost, count, duration, joined } from "./format.js";
import { icon } from "./icons.js";

const panel = byId("inspector");
const key = ({ step, at }) => `${chat.getSnapshot().session} ${step} ${at}`;
const showSteps = keyedList(byId("steps"), key, stepView);
const ENDINGS = { stopped: "Stopped", failed: "Failed" };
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
      if (session !== chat.getSnapshot().session) continue;
      showSteps(timed(steps));
      showTotal(steps.filter(({ finish_reason }) => !ENDINGS[finish_reason]));
    }
  } finally {
    loading = false;
  }
});

function showTotal(steps) {
  const sum = (name) => steps.reduce((total, step) => total + step[name], 0);
  const tokens = `${count(sum("input_tokens") + sum("output_tokens"))} tokens`;
  const dollars = steps.every((step) => step.cost !== null) && cost(sum("cost"));
  byId("total").textContent = steps.length ? joined(tokens, dollars) : "";
}

/** Places the requests and calls of each turn on its clock, less the time in which nothing ran. */
function timed(steps) {
  return [...Map.groupBy(steps, (step) => step.turn).values()].flatMap((turn) => {
    const spans = turn.flatMap((step) => [step, ...step.calls]).sort((a, b) => a.at - b.at);
    let [idle, end] = [0, 0];
    for (const span of spans) {
      idle += Math.max(span.at - end, 0);
      span.start = span.at - idle;
      end = Math.max(end, span.at + span.duration);
    }
    const total = end - idle || 1;
    for (const span of spans) Object.assign(span, { start: span.start / total, share: span.duration / total });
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
  // Only the session's own steps can be rebuilt from its log.
  const [summary, request] = [el(first.step ? "summary.lanes" : "div.lanes"), el("div.request-body")];
  const ontoggle = reporting(async () => {
    if (details.open && !request.firstChild) fill(request, requestView(await chat.request(first.step)));
  });
  const details = el(first.step ? "details.card" : "div.card", { ontoggle }, summary, request);
  const element = el("div.step", {}, first.heading && el("h3", {}, first.heading), details);
  element.update = (step) => {
    const cached = step.cache_read_tokens ? ` (${count(step.cache_read_tokens)} cached)` : "";
    const tokens = `${count(step.input_tokens)} in${cached} · ${count(step.output_tokens)} out`;
    const ending = ENDINGS[step.finish_reason];
    const facts = el("span.meta", {}, ending ? "No usage reported" : joined(tokens, cost(step.cost)));
    const name = step.step ? `Step ${step.step}` : (ending ?? step.source);
    fill(
      summary,
      el("span.head", {}, el("b", {}, name), facts, step.step && icon("chevron")),
      lane(step.model || "model", step, ending ? "failed" : "model"),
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
