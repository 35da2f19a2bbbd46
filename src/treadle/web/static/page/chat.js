// The page's one chat, signed in with the token from the link, if there is one.

import { createChat } from "../treadle.js";
import { identity } from "./identity.js";

export const sessionInAddress = () => new URLSearchParams(location.search).get("session");

export const chat = createChat({
  session: sessionInAddress(),
  last: 60,
  ...identity,
});

export const isBusy = ({ phase }) => phase === "thinking" || phase === "tool-calling";

/** Those who may inspect are shown what is meant for developers: code, JSON, errors and costs. */
export const viewer = { isDeveloper: false };
