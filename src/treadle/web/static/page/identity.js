// Who the page acts for. It is one user's for as long as it lives, and stops when that changes.

import { ChatError } from "../treadle.js";

const TOKEN = `treadle token ${location.pathname}`;
const STOPPED = `treadle stopped ${location.pathname}`;

// A fragment reaches no server's log, and unlike a cookie, storage is not shared between ports.
function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return false;
  localStorage.setItem(TOKEN, token);
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

takeToken();
const token = localStorage.getItem(TOKEN);
let hasStopped = sessionStorage.getItem(STOPPED) !== null;
let user = null;
sessionStorage.removeItem(STOPPED);

/** Loading afresh ends every stream, and leaves nothing of that user on the screen or in memory. */
function stop() {
  if (hasStopped) return;
  hasStopped = true;
  if (user !== null) sessionStorage.setItem(STOPPED, "");
  location.reload();
}

/** Options for `createChat`. The server refuses a request that names anyone but its sender. */
export const identity = {
  headers() {
    if (hasStopped) throw Object.assign(new ChatError(401, "You were signed out, or someone else has signed in."), { stopped: true });
    return {
      ...(token && { authorization: `Bearer ${token}` }),
      ...(user !== null && { "x-treadle-user": encodeURIComponent(user) }),
    };
  },
  onSignedOut: () => user === null || stop(),
};

export function signedInAs(name) {
  user = name;
}

addEventListener("hashchange", () => takeToken() && location.reload());
addEventListener("storage", () => localStorage.getItem(TOKEN) === token || stop());
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
