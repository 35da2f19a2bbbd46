// The list of sessions.

import { chat } from "./chat.js";
import { button, focusInput, iconButton, showDialog } from "./controls.js";
import { setTitle, showDesk } from "./desk.js";
import { byId, el, fill } from "./dom.js";
import { age } from "./format.js";

const MOST_SHOWN = 300;
const narrow = matchMedia("(max-width: 800px)");
let sessions = [];
let newestShown = 0;
let drawn = "";
let refreshes = 0;

export function toggleDrawer(open) {
  const wasOpen = document.body.classList.contains("drawer");
  document.body.classList.toggle("drawer", open);
  byId("menu").ariaExpanded = String(open);
  document.querySelector("main").inert = open;
  if (open !== wasOpen) byId(open ? "new" : "menu").focus();
}

export function startSearch() {
  toggleDrawer(narrow.matches);
  byId("search").focus();
}

export function goTo(session) {
  showDesk(false);
  chat.open(session);
  toggleDrawer(false);
  focusInput();
}

export async function refreshSidebar() {
  const own = ++refreshes;
  const fetched = await chat.sessions().catch(() => null);
  if (!fetched || own < newestShown) return; // The conversation reports a lost connection.
  newestShown = own;
  sessions = fetched;
  draw();
}

function draw() {
  const { session } = chat.getSnapshot();
  const query = byId("search").value.trim().toLowerCase();
  const found = sessions.filter(({ title }) => title.toLowerCase().includes(query));
  const title = sessions.find(({ id }) => id === session)?.title;
  byId("title").textContent = title ?? "";
  setTitle([title, byId("name").textContent].filter(Boolean).join(" · "));

  const content = JSON.stringify([session, query, found]);
  if (content === drawn) return; // Drawing it again would lose the keyboard's place.
  drawn = content;
  const groups = Map.groupBy(found.slice(0, MOST_SHOWN), (info) => age(info.updated_at));
  const rows = [...groups].flatMap(([name, infos]) => [
    el("h2", {}, name),
    el("ul", {}, infos.map((info) => row(info, info.id === session))),
  ]);
  const more = found.length > MOST_SHOWN && "Search to find older chats.";
  const note = found.length ? more : query ? "No chat has that title." : "No chats yet.";
  fill(byId("sessions"), rows, note && el("p.quiet", {}, note));
}

function row({ id, title, waiting }, current) {
  const name = title || "Untitled";
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    goTo(id);
  };
  const href = `?session=${encodeURIComponent(id)}`;
  const dot = waiting && el("i.dot", { role: "img", ariaLabel: "Waiting for a decision" });
  const properties = { href, onclick, ariaCurrent: current ? "page" : null };
  const link = el("a.row", properties, el("span", {}, name), dot);
  return el("li", {}, link, iconButton("trash", `Delete ${name}`, () => askToDelete(id, name)));
}

function askToDelete(id, name) {
  const remove = async () => {
    await chat.delete(id);
    dialog.close();
    if (chat.getSnapshot().session === id) goTo(null);
    await refreshSidebar();
  };
  const keep = button("Keep", () => dialog.close());
  const dialog = showDialog(
    "Delete this chat?",
    el("p", {}, `“${name}” will be gone for good.`),
    el("div.choices", {}, keep, button("Delete", remove, ".danger")),
  );
}

byId("new").onclick = () => goTo(null);
byId("search").oninput = draw;
byId("inbox-button").onclick = () => (toggleDrawer(false), showDesk(true));
byId("menu").onclick = () => toggleDrawer(true);
byId("scrim").onclick = () => toggleDrawer(false);
narrow.onchange = () => toggleDrawer(false);
setInterval(() => document.hidden || refreshSidebar(), 15_000);
