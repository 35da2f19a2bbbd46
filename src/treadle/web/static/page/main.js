// Starts the page, and hands each new snapshot to its parts.

import { chat, isBusy, sessionInAddress, viewer } from "./chat.js";
import { setInput, showComposer, startComposer, takeBack } from "./composer.js";
import { button, focusInput } from "./controls.js";
import { startDesk } from "./desk.js";
import { byId, el, fill } from "./dom.js";
import { cost, count, joined } from "./format.js";
import { icon } from "./icons.js";
import { signedInAs } from "./identity.js";
import { refreshInspector, toggleInspector } from "./inspector.js";
import { hasUnsent, showOutbox, startOutbox } from "./outbox.js";
import { drawSessions, refreshSessions } from "./sessions.js";
import { goTo, startSearch, toggleDrawer } from "./sidebar.js";
import { followEnd, showThread } from "./thread.js";
import { showTodos } from "./todos.js";
import { restore } from "./unsent.js";

const SPOKEN = { thinking: "Thinking", waiting: "Waiting for a decision", error: "The reply was not finished" };
let shown = { output: {} };
let frame = 0;
let unsubscribe = null;

function draw() {
  const [now, before] = [chat.getSnapshot(), shown];
  const changed = (...names) => names.some((name) => now[name] !== before[name]);
  [shown, frame] = [now, 0];
  const isBlank = now.connection === "live" && !now.messages.length && !now.scheduled.length && !isBusy(now);
  const empty = (!now.session || isBlank) && !hasUnsent();
  document.body.dataset.phase = now.phase;
  byId("welcome").hidden = byId("suggestions").hidden = !empty;
  showThread(now, before);
  showOutbox(now);
  showComposer(now, before);
  if (changed("todos")) showTodos(now.todos);
  if (changed("usage") && viewer.isDeveloper) showUsage(now.usage);
  if (changed("session", "seq")) refreshInspector();
  if (changed("session", "pending") || isBusy(now) !== isBusy(before)) refreshSessions();
  if (changed("connection")) drawSessions();
  if (changed("phase")) {
    const answer = now.phase === "complete" && isBusy(before) && now.messages.at(-1)?.text;
    byId("status").textContent = answer || (SPOKEN[now.phase] ?? "");
  }
}

function showUsage({ input_tokens, output_tokens, cost: dollars }) {
  const total = input_tokens + output_tokens;
  byId("usage").textContent = total ? joined(`${count(total)} tokens`, cost(dollars)) : "";
  byId("usage").title = `${input_tokens.toLocaleString()} in, ${output_tokens.toLocaleString()} out`;
}

function onChange() {
  const { session } = chat.getSnapshot();
  if (session !== sessionInAddress()) {
    history.pushState(null, "", session ? `?session=${encodeURIComponent(session)}` : location.pathname);
  }
  frame ||= requestAnimationFrame(draw);
}

// A browser has six connections to a host, so tabs that are out of sight give theirs up.
function onVisibility() {
  unsubscribe?.();
  unsubscribe = document.hidden ? null : chat.subscribe(onChange);
  if (unsubscribe) refreshSessions().then(onChange);
}

function onKey(event) {
  const [key, command] = [event.key?.toLowerCase(), event.ctrlKey || event.metaKey];
  if (key === "escape" && !event.defaultPrevented && !byId("dialog").open) {
    toggleDrawer(false);
    toggleInspector(false);
    return;
  }
  if (command && event.shiftKey && key === "o") goTo(null);
  else if (command && key === "k") startSearch();
  else return;
  event.preventDefault();
}

async function start(about) {
  signedInAs(about.user);
  const kept = await restore(about.user);
  viewer.isDeveloper = about.can_inspect;
  byId("name").textContent = about.title;
  byId("user").textContent = about.user;
  byId("description").textContent = about.description;
  byId("inspect").hidden = !about.can_inspect;
  fill(byId("suggestions"), about.suggestions.map((text) => button(text, () => setInput(text))));
  startComposer(about, kept, followEnd);
  startOutbox(kept, { onChange, onAccepted: refreshSessions, onTakenBack: takeBack });
  addEventListener("popstate", () => chat.open(sessionInAddress()));
  addEventListener("keydown", onKey);
  document.addEventListener("visibilitychange", onVisibility);
  onVisibility();
  draw();
  document.body.classList.add("ready");
  focusInput();
  startDesk();
}

function refuse(error) {
  const heading = error.stopped ? "This page has stopped" : error.status === 401 ? "Sign in to chat" : "The chat is not available";
  const again = error.stopped && button("Continue", () => location.assign(location.pathname), ".primary");
  const content = [icon("shield"), el("h1", {}, heading), el("p", {}, error.message), again];
  fill(document.body, el("main.refused", {}, content));
  document.body.classList.add("ready");
}

for (const element of document.querySelectorAll("[data-icon]")) {
  element.prepend(icon(element.dataset.icon));
}
chat.about().then(start, refuse);
