// A user's words, folded where they are long.

import { el } from "./dom.js";

const [MOST_LINES, MOST_CHARACTERS] = [12, 1200];

export function bubble(text) {
  const start = text.slice(0, MOST_CHARACTERS).split("\n", MOST_LINES).join("\n").toWellFormed();
  if (text.length - start.length < 100) return el("div.bubble", { dir: "auto" }, text);
  const words = el("div");
  const toggle = el("button.more", { type: "button", onclick: () => show(toggle.ariaExpanded !== "true") });
  function show(all) {
    words.textContent = all ? text : `${start}…`;
    toggle.textContent = all ? "Show less" : "Show all";
    toggle.ariaExpanded = String(all);
  }
  show(false);
  return el("div.bubble", { dir: "auto" }, words, toggle);
}
