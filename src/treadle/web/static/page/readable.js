// Names and values from a program, laid out for someone who does not read JSON.

import { el } from "./dom.js";

export const words = (name) => name.replace(/[_-]+/g, " ").replace(/([a-z])([A-Z])/g, "$1 $2").trim() || name;

/** The object or list that a text spells, if it is nothing else. Numbers keep their digits. */
export function structureIn(text) {
  if (!/^\s*[[{]/.test(text) || text.length > 100_000) return null;
  try {
    return JSON.parse(text, (_, value, { source } = {}) => (typeof value === "number" && source) || value);
  } catch {
    return null;
  }
}

export function readable(value) {
  if (typeof value === "boolean") return value ? "Yes" : "No";
  if (value !== null && typeof value !== "object") return String(value);
  if (!Object.keys(value ?? {}).length) return "None";
  if (Array.isArray(value)) return el("ul.values", {}, value.map((item) => el("li", {}, readable(item))));
  const row = ([name, item]) => [el("dt", {}, words(name)), el("dd", {}, readable(item))];
  return el("dl.values", {}, Object.entries(value).flatMap(row));
}
