// A mirror of the server's chat store. It fits React's useSyncExternalStore, and needs no build.

import { ChatError, createHttp, newId, pause } from "./client/http.js";
import { EMPTY, applyPatch } from "./client/patches.js";
import { toolRunner } from "./client/tools.js";

export { ChatError };

const pathTo = (...parts) => ["sessions", ...parts].map(encodeURIComponent).join("/");
const unopened = (id) => (id ? { ...EMPTY, session: id, connection: "connecting" } : EMPTY);

export function createChat(options = {}) {
  const { last = 100, tools = {} } = options;
  const http = createHttp(options);
  const listeners = new Set();
  const initial = unopened(options.session);
  const client = newId();
  const pending = () => (stream ? snapshot.pending : []);
  const runTools = toolRunner(tools, { pending, claim, answer });
  let snapshot = initial;
  let stream = null;
  let opened = 0;
  let sending = Promise.resolve();

  function update(next) {
    snapshot = Object.freeze(next);
    for (const listener of [...listeners]) listener();
  }

  function attach() {
    stream?.abort();
    stream = listeners.size && snapshot.session ? new AbortController() : null;
    if (stream) follow(stream.signal);
  }

  async function follow(signal) {
    for (let failures = 0; !signal.aborted; failures++) {
      const path = `${pathTo(snapshot.session, "events")}?after=${snapshot.seq}&last=${last}`;
      const error = await http
        .events(path, signal, (patch) => {
          if (signal.aborted) return; // It is of a session that has been left.
          failures = 0;
          update({ ...applyPatch(snapshot, patch), connection: "live" });
          runTools();
        })
        .catch((error) => error);
      if (signal.aborted) return;
      if (error?.final) {
        return update({ ...snapshot, connection: "refused", phase: "error", error: error.message });
      }
      update({ ...snapshot, connection: "reconnecting" });
      await pause(Math.min(250 * 2 ** failures, 4000) * (0.5 + Math.random() / 2));
    }
  }

  function open(id) {
    opened++;
    stream?.abort();
    update(unopened(id));
    attach();
  }

  // For requests that do no harm when they arrive twice.
  async function insist(path, body, more) {
    for (let attempt = 0; ; attempt++) {
      try {
        return await http.post(path, body, more);
      } catch (error) {
        if (!(error instanceof ChatError) || error.final || attempt === 4) throw error;
        await pause(250 * 2 ** attempt);
      }
    }
  }

  async function sendTo(session, text, { attachments = [], id = newId(), steer = false } = {}) {
    const body = { text, id, steer, attachments: await Promise.all(attachments.map(upload)) };
    return (await insist(session ? pathTo(session, "messages") : "sessions", body)).session;
  }

  // One at a time, so that messages keep their order and share the session that the first makes.
  function send(steer, text, { attachments = [], id = newId() } = {}) {
    const [from, session] = [opened, snapshot.session];
    const sent = sending.then(async (earlier) => {
      const to = session ?? (earlier?.from === from ? earlier.session : null);
      const accepted = await sendTo(to, text, { id, steer, attachments });
      if (from === opened && !snapshot.session) {
        update(unopened(accepted));
        attach();
      }
      return { from, session: accepted };
    });
    const before = sending;
    sending = sent.catch(() => before);
    return sent.then(() => id);
  }

  async function claim({ session, id }, seconds) {
    const keepalive = !seconds; // The last one is sent as the page closes.
    return (await insist(pathTo(session, "claims", id), { client, seconds }, { keepalive })).granted;
  }

  function answer(request, outcome) {
    return insist(pathTo(request.session, "answers", request.id), outcome);
  }

  function own(...parts) {
    if (!snapshot.session) throw new ChatError(404, "Send a message first.");
    return pathTo(snapshot.session, ...parts);
  }

  function decide(request, decision) {
    const { id, session } = request.id ? request : { id: request, session: snapshot.session };
    return http.post(pathTo(session, "approvals", id), decision);
  }

  async function loadEarlier() {
    const { earlier, session } = snapshot;
    if (!earlier) return;
    const page = await http.get(`${own("messages")}?before=${earlier}&last=${last}`);
    if (snapshot.earlier !== earlier || snapshot.session !== session) return;
    update({ ...snapshot, ...page, messages: [...page.messages, ...snapshot.messages] });
  }

  async function abort() {
    const { session } = snapshot;
    if (session) await http.post(pathTo(session, "stop"));
  }

  return {
    subscribe(listener) {
      listeners.add(listener);
      if (!stream) attach();
      return () => {
        listeners.delete(listener);
        if (!listeners.size) attach();
      };
    },
    getSnapshot: () => snapshot,
    getServerSnapshot: () => initial,

    run: (text, more) => send(false, text, more),
    steer: (text, more) => send(true, text, more),
    send: sendTo,
    revise: async (message, text) => (await insist(own("versions"), { message, text, id: newId() })).session,
    abort,
    cancel: async (message) => http.post(`${own("stop")}?${new URLSearchParams({ message })}`),
    async reset() {
      const stopping = abort();
      open(null);
      await stopping;
    },
    approve: (request, changed) => decide(request, { approved: true, arguments: changed }),
    reject: (request, reason = "") => decide(request, { approved: false, reason }),
    keep: (request) => decide(request, { approved: false, keep: true }),
    answer: (to, result) =>
      to.id ? decide(to, { approved: true, answer: result }) : answer({ id: to, session: snapshot.session }, { result }),
    resolve: async (call, result) =>
      http.post(call.id ? pathTo(call.session, "outcomes", call.call_id) : own("outcomes", call), { result }),
    resume: async () => http.post(own("resume")),
    act: async (name, input) => (await http.post(own("actions", name), { input })).result,
    fork: async (turns) => open((await http.post(own("fork"), { turns })).session),
    open,
    loadEarlier,

    about: () => http.get("about"),
    sessions: (which = {}) => http.get(`sessions?${new URLSearchParams(which)}`),
    marks: () => http.get("marks"),
    label: (id, label) => http.post(pathTo(id), label),
    approvals: () => http.get("approvals"),
    desk: (history = 0) => http.get(`desk?history=${history}`),
    delete: (id) => http.delete(pathTo(id)),
    history: async (id) => (await http.get(pathTo(id, "messages"))).messages,
    attachment: (id, session = snapshot.session) => http.blob(pathTo(session, "attachments", id)),
    steps: async () => http.get(own("steps")),
    request: async (step) => http.get(own("steps", step)),
  };
}

async function upload(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  let binary = "";
  for (let at = 0; at < bytes.length; at += 8192) {
    binary += String.fromCharCode(...bytes.subarray(at, at + 8192));
  }
  const media_type = file.type.split(";")[0] || "application/octet-stream";
  return { name: file.name ?? "", media_type, data: btoa(binary) };
}
