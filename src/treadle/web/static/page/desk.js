// The approvers' view: all that waits for this user in any chat, and what came of it.

import { chat } from "./chat.js";
import { button } from "./controls.js";
import { byId, el, fill, keyedList } from "./dom.js";
import { entryCard, ownerOf, verdictOf } from "./entries.js";
import { icon } from "./icons.js";
import { argumentsOf, titleOf } from "./requests.js";

const PAGE = 50;
const KINDS = { approval: "Approvals", question: "Questions", unsettled: "Unknown outcomes" };
const GROUPS = { "": () => "", person: ({ request }) => `For ${ownerOf(request)}`, tool: ({ request }) => request.tool };
const keyOf = ({ request }) => `${request.session} ${request.id}`;
const waits = ({ state }) => state !== "closed";
const kindOf = ({ request, state, settled_by }) => (state === "unsettled" || settled_by ? "unsettled" : request.kind);
const isOpen = () => document.body.classList.contains("at-desk");

let entries = null; // By key, as last fetched.
let queue = new Map(); // Those that have waited while the desk was open, decided ones too.
let [view, depth, isApprover, chatTitle] = ["waiting", PAGE, false, document.title];
let [asked, answered, timer] = [0, 0, 0];

const select = (label, options) =>
  el("select", { ariaLabel: label, onchange: draw }, Object.entries(options).map(([value, text]) => el("option", { value }, text)));
const tab = (name, label) => button(label, () => ((view = name), draw()), ".tab");
const tabs = { waiting: tab("waiting", "Waiting"), history: tab("history", "History") };
const filter = el("input", { type: "text", placeholder: "Filter", ariaLabel: "Filter the requests", oninput: draw });
const kind = select("Kind", { "": "All kinds", ...KINDS });
const grouping = select("Group", { "": "No groups", person: "By person", tool: "By tool" });
const notify = button("Notify me", () => Notification.requestPermission().then(draw));
const clear = button("Clear decided", () => (forgetDecided(), draw(), tabs.waiting.focus()));
const all = el("input", { type: "checkbox", onchange: () => selectable().forEach(({ box }) => (box.checked = all.checked)) });
const selectAll = el("label.all", {}, all, "Select all");
const reason = el("input", { placeholder: "Reason, if you reject", ariaLabel: "Reason for all that you reject" });
const rejectAll = button("", () => decideSelected((form) => form.reject(reason.value)));
const approveAll = button("", () => decideSelected((form) => form.approve()), ".primary");
const bulk = el("div.bulk.choices", { hidden: true }, reason, rejectAll, approveAll);
const [list, empty, trouble] = [el("div"), el("p.empty"), el("p.problem", { role: "alert" })];
const older = button("Show older", () => ((depth += PAGE), refresh()));
const desk = el(
  "section",
  { id: "desk", ariaLabel: "Approvals", onchange: showSelection },
  el(
    "div.sheet",
    {},
    el("div.bar", {}, tabs.waiting, tabs.history, notify),
    el("div.bar.filters", {}, filter, kind, grouping),
    el("div.bar.tools", {}, selectAll, clear),
    trouble,
    el("h2.unseen", {}, "Requests"),
    list,
    empty,
    older,
    bulk,
  ),
);
const badgeCount = el("span.count");
const badge = el("button", { id: "desk-badge", hidden: true, onclick: () => showDesk(true) }, icon("shield"), badgeCount);
const heading = el("h1", { id: "desk-title", tabIndex: -1 }, "Approvals");
const showList = keyedList(list, (it) => it.group ?? keyOf(it), (it) => (it.group ? el("h2", {}, it.group) : entryCard(it, refresh)));

// What a filter hides is never decided with the rest.
const selectable = () => [...list.children].filter((card) => card.box && !card.hidden);
const selected = () => selectable().filter(({ box }) => box.checked);

async function decideSelected(decide) {
  for (const card of selected()) if (card.box) await decide(card.form);
  reason.value = "";
  if (document.activeElement === document.body) tabs.waiting.focus({ preventScroll: true });
}

function showSelection() {
  const [some, every] = [selected().length, selectable().length];
  [all.checked, all.indeterminate] = [some > 0 && some === every, some > 0 && some < every];
  [all.disabled, bulk.hidden] = [!every, !some];
  [rejectAll.textContent, approveAll.textContent] = [`Reject ${some}`, `Approve ${some}`];
}

function isWanted(entry) {
  const { request } = entry;
  if (view === "history" ? waits(entry) : !queue.has(keyOf(entry))) return false;
  if (kind.value && kindOf(entry) !== kind.value) return false;
  if (!filter.value) return true;
  const said = [titleOf(request), request.tool, ownerOf(request), request.task, JSON.stringify(argumentsOf(request)), waits(entry) ? "" : verdictOf(entry)[1]];
  const text = said.join(" ").toLowerCase();
  return filter.value.toLowerCase().split(/\s+/).every((word) => text.includes(word));
}

// Cards that are out of view are only hidden, so that what was typed in them stays.
function draw() {
  if (!isOpen() || !entries) return;
  const past = view === "history" ? [...entries.values()].filter((it) => !waits(it)) : [];
  const known = new Map([...past, ...queue.values()].map((it) => [keyOf(it), it]));
  const groups = Map.groupBy(known.values(), GROUPS[grouping.value]);
  const rows = [...groups].flatMap(([group, members]) => (group && members.some(isWanted) ? [{ group }, ...members] : members));
  list.className = view;
  showList(rows);
  rows.forEach((row, place) => (list.children[place].hidden = !row.group && !isWanted(row)));

  for (const [name, it] of Object.entries(tabs)) it.ariaPressed = String(name === view);
  const none = filter.value || kind.value ? "Nothing matches." : view === "history" ? "Nothing has been decided yet." : "Nothing is waiting.";
  empty.textContent = list.querySelector(":scope > :not([hidden])") ? "" : none;
  selectAll.parentElement.hidden = view === "history";
  clear.disabled = [...queue.values()].every(waits);
  older.hidden = past.length < depth;
  notify.hidden = globalThis.Notification?.permission !== "default";
  showSelection();
}

function forgetDecided() {
  queue = new Map([...queue].filter(([, entry]) => waits(entry)));
}

function take(fetched) {
  const before = entries;
  entries = new Map(fetched.map((it) => [keyOf(it), it]));
  for (const [key, old] of queue) {
    const isLost = waits(old) || (old.decision === "approved" && !old.outcome); // Its chat was deleted.
    queue.set(key, entries.get(key) ?? (isLost ? { ...old, state: "closed", outcome: "gone" } : old));
  }
  const waiting = fetched.filter(waits).reverse();
  for (const entry of waiting) queue.set(keyOf(entry), entry);
  if (!isOpen()) forgetDecided();
  if (before) announce(waiting.filter((it) => before.get(keyOf(it))?.state !== it.state));

  isApprover ||= fetched.length > 0;
  byId("inbox-button").hidden = !isApprover;
  byId("inbox-count").textContent = badgeCount.textContent = waiting.length || "";
  [badge.hidden, badge.ariaLabel] = [!waiting.length, `${waiting.length} waiting for you`];
  fill(tabs.waiting, "Waiting", waiting.length > 0 && el("span.count", {}, String(waiting.length)));
  setTitle(chatTitle);
  draw();
}

function announce(news) {
  if (!news.length || globalThis.Notification?.permission !== "granted" || (isOpen() && document.hasFocus())) return;
  const body = news.length > 1 ? `${news.length} new requests` : titleOf(news[0].request);
  try {
    new Notification("Waiting for you", { body, tag: "desk" }).onclick = () => (focus(), showDesk(true));
  } catch {
    // Android allows them only to a service worker. The title still has the count.
  }
}

// The desk asks, and holds no stream, since it must go on in a hidden tab and a browser has six
// connections to a host. Asking also tells any user's page when they have been signed out.
async function refresh() {
  const own = ++asked;
  const history = isOpen() ? depth + queue.size : entries ? 0 : 1;
  const fetched = document.hidden && entries && !isApprover ? [] : await chat.desk(history).catch(() => null);
  if (own < answered) return;
  answered = own;
  trouble.textContent = fetched ? "" : "The server cannot be reached, so this list may be out of date.";
  if (fetched) take(fetched);
  clearTimeout(timer);
  const isRunning = [...queue.values()].some(({ decision, outcome }) => decision === "approved" && !outcome);
  timer = setTimeout(refresh, !isOpen() || document.hidden ? 5000 : isRunning ? 700 : 1500);
}

/** The tab's title, after the number of requests that wait. */
export function setTitle(title) {
  chatTitle = title;
  const count = badgeCount.textContent;
  document.title = (count && `(${count}) `) + (isOpen() ? `Approvals · ${byId("name").textContent}` : title);
}

export function showDesk(open) {
  if (open !== (location.hash === "#desk")) history.pushState(null, "", location.pathname + location.search + (open ? "#desk" : ""));
  if (open === isOpen()) return;
  document.body.classList.toggle("at-desk", open);
  byId("inbox-button").ariaCurrent = open ? "page" : null;
  setTitle(chatTitle);
  if (!open) return;
  draw();
  heading.focus();
  refresh();
}

export function startDesk() {
  const header = document.querySelector("main > header");
  byId("menu").after(heading);
  header.append(badge);
  header.after(desk);
  const follow = () => showDesk(location.hash === "#desk");
  addEventListener("popstate", follow);
  addEventListener("focus", refresh);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  follow();
  if (!isOpen()) refresh();
}
