// Runs the tools that the server leaves to the client.

import { pause } from "./http.js";

/** Gives a function that takes the pending requests, and answers each that it has a tool for. */
export function toolRunner(tools, answer) {
  const taken = new Set();

  async function run(request) {
    let outcome;
    try {
      outcome = { result: await tools[request.tool](request.arguments, request) };
    } catch (error) {
      outcome = { error: String(error?.message ?? error) };
    }
    await answer(request, outcome).catch(console.error);
  }

  // Every tab hears of the request. The lock outlasts the call, for tabs that hear late.
  function runInOneTab(request) {
    const locks = globalThis.document && navigator.locks;
    if (!locks) return run(request);
    const holding = (lock) => lock && run(request).then(() => pause(60_000));
    return locks.request(`treadle ${request.id}`, { ifAvailable: true }, holding);
  }

  return (pending) => {
    for (const request of pending) {
      if (request.kind !== "answer" || !Object.hasOwn(tools, request.tool)) continue;
      if (!taken.has(request.id)) runInOneTab(request);
      taken.add(request.id);
    }
  };
}
