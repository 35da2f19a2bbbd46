// What this tab keeps through a reload: drafts, their files, and messages that are on their way.

import { newId } from "../client/http.js";

const KEY = `treadle drafts ${location.pathname}`;
const WEEK_MS = 7 * 86_400_000;
const keys = new WeakMap();
let kept, database;

const done = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const shelf = async () => (await database).transaction("files", "readwrite").objectStore("files");

/** Gives the `drafts` by chat and the `outbox` that `user` left. Anyone else's are erased. */
export async function restore(user) {
  const opening = indexedDB.open(KEY);
  opening.onupgradeneeded = () => opening.result.createObjectStore("files", { keyPath: "key" });
  database = done(opening);
  const files = new Map();
  // Where a browser allows no database, files last only as long as the page.
  for (const row of await shelf().then((it) => done(it.getAll())).catch(() => [])) {
    if (row.user !== user || row.at < Date.now() - WEEK_MS) drop(row.key);
    else files.set(row.key, row.file), keys.set(row.file, row.key);
  }
  const found = JSON.parse(sessionStorage.getItem(KEY));
  const own = found?.user === user && found.outbox ? found : { drafts: [], outbox: [] };
  const withFiles = (it) => {
    const whole = it.files.map((key) => files.get(key)).filter(Boolean);
    return { ...it, files: whole, ...(whole.length < it.files.length && { error: "Its files were lost." }) };
  };
  const drafts = new Map(own.drafts.map(([chat, draft]) => [chat, withFiles(draft)]));
  kept = { user, blank: own.blank ?? newId(), drafts, outbox: own.outbox.map(withFiles), stored: new Set() };
  save();
  return kept;
}

export function save() {
  const { user, blank, drafts, outbox, stored } = kept;
  kept.stored = new Set();
  const keyOf = (file) => {
    if (!keys.has(file)) {
      const key = newId();
      keys.set(file, key);
      shelf().then((it) => it.put({ key, user, file, at: Date.now() })).catch(() => {});
    }
    kept.stored.add(keys.get(file));
    return keys.get(file);
  };
  const plain = (it) => ({ ...it, files: it.files.map(keyOf) });
  const written = [...drafts].filter(([, { text, files }]) => text || files.length);
  const record = {
    user,
    blank,
    drafts: written.map(([chat, draft]) => [chat, plain(draft)]),
    outbox: outbox.filter((message) => !message.sent).map(plain),
  };
  for (const key of stored) if (!kept.stored.has(key)) drop(key);
  try {
    sessionStorage.setItem(KEY, JSON.stringify(record));
  } catch {
    sessionStorage.removeItem(KEY); // It is full, and an older record might send a message again.
  }
}

const drop = (key) => shelf().then((it) => it.delete(key)).catch(() => {});
