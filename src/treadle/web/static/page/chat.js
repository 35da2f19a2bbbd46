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

export const sessionInAddress = () => new URLSearchParams(location.search).get("session");

export const chat = createChat({
  session: sessionInAddress(),
  last: 60,
  headers() {
    const token = localStorage.getItem(KEY);
    return token ? { authorization: `Bearer ${token}` } : {};
  },
});

export const isBusy = ({ phase }) => phase === "thinking" || phase === "tool-calling";
