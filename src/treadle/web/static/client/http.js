// Requests to a Treadle app, and the reading of its event streams.

export class ChatError extends Error {
  constructor(status, message) {
    super(message);
    this.name = "ChatError";
    this.status = status;
  }

  /** Trying again will not help. */
  get final() {
    return this.status >= 400 && this.status < 500 && this.status !== 408 && this.status !== 429;
  }
}

export const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

// A number that JavaScript would round, such as a long id in a call's arguments, stays as its digits.
const exact = (_, value, { source } = {}) =>
  /^-?\d+$/.test(source) && !Number.isSafeInteger(value) ? source : value;
const parse = (text) => JSON.parse(text, /[^.\d]\d{16}/.test(text) ? exact : undefined);

export function createHttp({ url = ".", headers = {}, credentials, onSignedOut } = {}) {
  async function send(method, path, { body, ...more } = {}) {
    const own = typeof headers === "function" ? await headers() : headers;
    const text = body && JSON.stringify(body, wellFormed);
    let response;
    try {
      response = await fetch(`${String(url).replace(/\/$/, "")}/api/${path}`, {
        method,
        ...more,
        credentials,
        headers: body ? { ...own, "content-type": "application/json" } : own,
        body: text,
      });
    } catch {
      throw new ChatError(0, "The server cannot be reached.");
    }
    if (response.ok) return response;
    if (response.status === 401) onSignedOut?.();
    const said = await response.json().catch(() => null);
    throw new ChatError(response.status, said?.error ?? `The server answered ${response.status}.`);
  }

  const json = (response) => (response.status === 204 ? undefined : response.text().then(parse));

  return {
    get: (path) => send("GET", path).then(json),
    post: (path, body = {}, more) => send("POST", path, { body, ...more }).then(json),
    delete: (path) => send("DELETE", path).then(json),
    blob: (path) => send("GET", path).then((response) => response.blob()),
    events: async (path, signal, onEvent) => read(await send("GET", path, { signal }), onEvent),
  };
}

// EventSource cannot send an Authorization header, so the stream is read by hand.
async function read(response, onEvent) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  const close = () => reader.cancel().catch(() => {});
  try {
    for (;;) {
      // The server speaks every 15 s, so a longer silence is a connection that died unnoticed.
      const silence = setTimeout(close, 45_000);
      const { value, done } = await reader.read().finally(() => clearTimeout(silence));
      if (done) return;
      const lines = value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop();
      for (const line of lines) if (line.startsWith("data: ")) onEvent(parse(line.slice(6)));
    }
  } finally {
    close();
  }
}
