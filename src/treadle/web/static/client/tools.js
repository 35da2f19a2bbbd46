// Runs the tools that the server leaves to the client.

import { ChatError, pause } from "./http.js";

// A browser may let the timers of a hidden tab fire only once a minute.
const LEASE_SECONDS = 90;
const ASK_AGAIN_MS = 15_000;

/** Gives a function that answers each of the `pending()` requests that it has a tool for. */
export function toolRunner(tools, { pending, claim, answer }) {
  const taken = new Set();

  function look() {
    for (const request of pending()) {
      const { id, kind, tool } = request;
      if (kind !== "answer" || !Object.hasOwn(tools, tool) || taken.has(id)) continue;
      taken.add(id);
      // Every tab and device hears of the request, and the server grants it to one. The others
      // keep asking, which is how the server learns that someone waits for a tab that has gone.
      const later = () => setTimeout(() => taken.delete(id) && look(), ASK_AGAIN_MS).unref?.();
      claim(request, LEASE_SECONDS).then((granted) => (granted ? run(request) : later()), later);
    }
  }

  async function run(request) {
    const renew = (seconds) => claim(request, seconds).catch(() => {});
    const renewing = setInterval(renew, ASK_AGAIN_MS, LEASE_SECONDS);
    const onHide = ({ persisted }) => persisted || renew(0);
    globalThis.addEventListener?.("pagehide", onHide);
    let outcome;
    try {
      outcome = { result: await tools[request.tool](request.arguments, request) };
    } catch (error) {
      outcome = { error: String(error?.message ?? error).slice(0, 10_000) };
    }
    // An error in place of the result would invite a repeat.
    const unsent = ({ message }) => ({ result: `The tool ran, but its result was lost: ${message}` });
    await deliver(request, outcome)
      .catch((error) => error.status === 409 || deliver(request, unsent(error)))
      .catch(console.error);
    clearInterval(renewing);
    globalThis.removeEventListener?.("pagehide", onHide);
  }

  // Nobody else can have the outcome, so it outwaits a restart of the server.
  async function deliver(request, outcome) {
    for (;;) {
      try {
        return await answer(request, outcome);
      } catch (error) {
        if (!(error instanceof ChatError) || error.final) throw error;
        await pause(4000);
      }
    }
  }

  return look;
}
