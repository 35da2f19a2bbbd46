// The list of chats: pinned ones, pages of the others, and what a search finds.

import { showChatMenu } from "./chat-menu.js";
import { chat } from "./chat.js";
import { button, focusInput, iconButton, reporting } from "./controls.js";
import { setTitle } from "./desk.js";
import { byId, el, fill } from "./dom.js";
import { age, joined } from "./format.js";
import { labels, originalOf, setMarks } from "./versions.js";

const PAGE = 40;
const [list, search] = ["sessions", "search"].map(byId);
let sessions = [];
let hasMore = false;
let found = null;
let [refreshes, newestShown, drawn, searchTimer] = [0, 0, "", 0];
let goTo;

export function startSessions(open) {
  goTo = open;
}

/** Fetches the first page again, and keeps the older ones that have been loaded. */
export async function refreshSessions() {
  const own = ++refreshes;
  const fetched = await Promise.all([chat.sessions({ limit: PAGE }), chat.marks()]).catch(() => null);
  if (!fetched || own < newestShown) return; // The conversation reports a lost connection.
  newestShown = own;
  const [page, marks] = fetched;
  const older = page.length < PAGE ? [] : sessions.filter((info) => info.updated_at < page.at(-1).updated_at);
  // Old rows join the page only if it reaches them. Otherwise there may be a gap in between.
  const joins = older.length > 0 && sessions.some((info) => info.cursor === page.at(-1).cursor);
  if (!joins) hasMore = page.length === PAGE;
  sessions = joins ? [...page, ...older] : page;
  setMarks(marks);
  drawSessions();
}

async function loadMore() {
  const page = await chat.sessions({ limit: PAGE, after: sessions.at(-1).cursor });
  const links = list.querySelectorAll("a").length;
  [sessions, hasMore] = [[...sessions, ...page], page.length === PAGE];
  drawSessions();
  [...list.querySelectorAll("a")].slice(0, links + 1).at(-1)?.focus();
}

const runSearch = reporting(async () => {
  const query = search.value.trim();
  const hits = await chat.sessions({ query, limit: 50 });
  if (query !== search.value.trim()) return;
  found = hits;
  drawSessions();
});

/** One for each chat, in the first of its versions that is listed. */
function rowsOf(infos) {
  return [...Map.groupBy(infos, ({ id }) => originalOf(id))].map(([original, versions]) => {
    const { title, pinned = false } = labels.get(original) ?? {};
    const passage = versions.find((info) => info.passage)?.passage;
    return { ...versions[0], original, title: title || versions[0].title || "Untitled", pinned, passage };
  });
}

export function drawSessions() {
  const { session, messages } = chat.getSnapshot();
  const query = search.value.trim().toLowerCase();
  const labelled = [...labels.values()].filter(({ pinned }) => pinned || query); // They may be on no loaded page.
  const rows = rowsOf([...sessions, ...labelled]);
  const current = session && originalOf(session);
  const opening = messages.find(({ role }) => role === "user")?.text.slice(0, 80);
  const title = labels.get(current)?.title || sessions.find(({ id }) => id === session)?.title || opening;
  showTitle(title ?? "");

  const named = rows.filter((row) => row.title.toLowerCase().includes(query));
  const shown = query ? rowsOf([...(found ?? []), ...named]) : rows;
  const content = JSON.stringify([current, query, shown, hasMore, !found]);
  if (content === drawn) return;
  drawn = content;
  const heading = (row) => (query ? "Found" : row.pinned ? "Pinned" : age(row.updated_at));
  const ordered = query ? shown : shown.toSorted((a, b) => b.pinned - a.pinned);
  const groups = [...Map.groupBy(ordered, heading)].flatMap(([name, some]) => [
    el("h2", {}, name),
    el("ul", {}, some.map((row) => rowView(row, row.original === current, query))),
  ]);
  const note = !shown.length && (!query ? "No chats yet." : found ? "Nothing was found." : "Searching…");
  const focused = list.contains(document.activeElement) && document.activeElement;
  fill(list, groups, note && el("p.quiet", { role: "status" }, note), hasMore && !query && button("Show older chats", loadMore));
  const same = focused && rowOf(focused.closest("li")?.dataset.chat);
  makeTabStop(same || rowOf(current) || list.querySelector("li"));
  if (focused) (same ? same.querySelector(focused.tagName) : (list.querySelector(":scope > button") ?? search)).focus();
}

function showTitle(title) {
  byId("title").textContent = title;
  setTitle(joined(title, byId("name").textContent));
}

const rowOf = (original) => original && list.querySelector(`li[data-chat="${CSS.escape(original)}"]`);

/** The list is one stop for Tab, however long it is. The arrow keys move within it. */
function makeTabStop(row) {
  for (const control of list.querySelectorAll("li > *")) control.tabIndex = control.parentNode === row ? 0 : -1;
}

function rowView(row, isCurrent, query) {
  const { id, original, title, waiting, passage } = row;
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    goTo(id);
  };
  const onDeleted = async () => {
    const others = (info) => originalOf(info.id) !== original;
    [sessions, found] = [sessions.filter(others), found?.filter(others)];
    if (originalOf(chat.getSnapshot().session) === original) goTo(null);
    await refreshSessions();
    focusInput();
  };
  const dot = waiting && el("i.dot", { role: "img", ariaLabel: "Waiting for a decision" });
  const properties = { href: `?session=${encodeURIComponent(id)}`, onclick, ariaCurrent: isCurrent ? "page" : null };
  const link = el("a.row", properties, el("span", {}, title), dot, passage && excerpt(passage, query));
  const menu = () => showChatMenu(row, { onChanged: refreshSessions, onDeleted });
  const item = el("li", {}, link, iconButton("more", `Options for ${title}`, menu));
  item.dataset.chat = original;
  return item;
}

/** The part of a passage around the longest word of the query that it has. */
function excerpt(passage, query) {
  const text = passage.replace(/[\s*`#|]+/g, " ");
  const place = (word) => text.toLowerCase().indexOf(word);
  const word = query.split(/\s+/).sort((a, b) => b.length - a.length).find((it) => place(it) >= 0);
  if (!word) return el("small", {}, text);
  const [start, end] = [place(word), place(word) + word.length];
  const before = start > 24 ? `…${text.slice(start - 20, start)}` : text.slice(0, start);
  return el("small", {}, before, el("mark", {}, text.slice(start, end)), text.slice(end, end + 80));
}

search.oninput = () => {
  found = null;
  clearTimeout(searchTimer);
  if (search.value.trim()) searchTimer = setTimeout(runSearch, 250);
  drawSessions();
};
list.addEventListener("focusin", ({ target }) => target.closest("li") && makeTabStop(target.closest("li")));
list.onkeydown = search.onkeydown = (event) => {
  const links = [...list.querySelectorAll("a")];
  const at = links.indexOf(event.target.closest("li")?.firstChild);
  const to = { ArrowDown: links[at + 1], ArrowUp: at > 0 ? links[at - 1] : search }[event.key];
  if (!to) return;
  event.preventDefault();
  to.focus();
};
