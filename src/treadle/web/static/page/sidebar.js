// The sidebar, which on a narrow screen is a drawer.

import { chat } from "./chat.js";
import { focusInput } from "./controls.js";
import { showDesk } from "./desk.js";
import { byId } from "./dom.js";
import { leaveBlankChat } from "./outbox.js";
import { refreshSessions, startSessions } from "./sessions.js";

const narrow = matchMedia("(max-width: 800px)");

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
  if (!session) leaveBlankChat();
  toggleDrawer(false);
  focusInput();
}

startSessions(goTo);
byId("new").onclick = () => goTo(null);
byId("skip").onclick = () => (toggleDrawer(false), showDesk(false), byId("input").focus());
byId("inbox-button").onclick = () => (toggleDrawer(false), showDesk(true));
byId("menu").onclick = () => toggleDrawer(true);
byId("scrim").onclick = () => toggleDrawer(false);
narrow.onchange = () => toggleDrawer(false);
setInterval(() => document.hidden || refreshSessions(), 15_000);
