// The page's one chat, signed in with the token from the link, if there is one.

import { createChat } from "../treadle.js";

const KEY = `treadle token ${location.pathname}`;

// A fragment reaches no server's log, and unlike a cookie, storage is not shared between ports.
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return false;
  localStorage.setItem(KEY, token);
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

takeToken();
addEventListener("hashchange", () => takeToken() && location.reload());

// A page is one user's for as long as it lives. Another user's link, in any tab, starts it afresh.
const token = localStorage.getItem(KEY);
addEventListener("storage", () => localStorage.getItem(KEY) === token || location.reload());
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

const DRAFTS = `treadle drafts ${location.pathname}`;

/** The unsent texts that this tab keeps for `user`, by session. Anyone else's are erased. */
export function draftsOf(user) {
  const kept = JSON.parse(sessionStorage.getItem(DRAFTS));
  const texts = new Map(kept?.user === user ? kept.texts : []);
  const save = () => sessionStorage.setItem(DRAFTS, JSON.stringify({ user, texts: [...texts] }));
  save();
  return {
    get: (session) => texts.get(session) ?? "",
    set(session, text) {
      if (text) texts.set(session, text.slice(0, 100_000));
      else texts.delete(session);
      save();
    },
  };
}

export const sessionInAddress = () => new URLSearchParams(location.search).get("session");

export const chat = createChat({
  session: sessionInAddress(),
  last: 60,
  headers: token ? { authorization: `Bearer ${token}` } : {},
});

export const isBusy = ({ phase }) => phase === "thinking" || phase === "tool-calling";
