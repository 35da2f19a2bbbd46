// Runs the tools that the server leaves to the client.

/** Gives a function that takes the pending requests, and answers each that it has a tool for. */
export function toolRunner(tools, { claim, answer, abandon }) {
  const taken = new Set();

  async function run(request) {
    const key = `treadle running ${request.id}`;
    const beforeReload = remembered("getItem", key);
    // Every tab and device hears of the request, and the server grants it to one.
    if (!(await claim(request))) return beforeReload && abandon(request);
    remembered("setItem", key, "yes");
    let outcome;
    try {
      outcome = { result: await tools[request.tool](request.arguments, request) };
    } catch (error) {
      outcome = { error: String(error?.message ?? error) };
    }
    await answer(request, outcome).catch(console.error);
    remembered("removeItem", key);
  }

  return (pending) => {
    for (const request of pending) {
      const { id, kind, tool } = request;
      if (kind !== "answer" || !Object.hasOwn(tools, tool) || taken.has(id)) continue;
      taken.add(id);
      run(request).catch((error) => error.final || taken.delete(id)); // The tool has not run.
    }
  };
}

// A tab's own storage outlasts a reload. Outside a browser, or where it is blocked, there is none.
function remembered(method, ...given) {
  try {
    return globalThis.document && sessionStorage[method](...given);
  } catch {
    return null;
  }
}
