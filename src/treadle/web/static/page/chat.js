// The page's one chat, signed in with the token from the link, if there is one.

import { createChat } from "../treadle.js";
import { identity } from "./identity.js";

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
  ...identity,
});

export const isBusy = ({ phase }) => phase === "thinking" || phase === "tool-calling";
