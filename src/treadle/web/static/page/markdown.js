// The only place where a string becomes HTML. The server has rendered it, and escaped all text.

import { copyButton } from "./controls.js";
import { el } from "./dom.js";

const rules = { createHTML: (html) => html };
const policy = globalThis.trustedTypes?.createPolicy("markdown", rules) ?? rules;

export function blocks(html) {
  const { content } = el("template", { innerHTML: policy.createHTML(html) });
  for (const pre of content.querySelectorAll("pre")) {
    const copy = copyButton("Copy code", () => pre.textContent);
    const figure = el("figure.code", {}, el("figcaption", {}, pre.dataset.language || "text", copy));
    pre.replaceWith(figure);
    figure.append(Object.assign(pre, { tabIndex: 0 }));
  }
  for (const table of content.querySelectorAll("table")) {
    const frame = el("div.table", { tabIndex: 0 });
    table.replaceWith(frame);
    frame.append(table);
  }
  for (const box of content.querySelectorAll("input")) box.ariaLabel = box.checked ? "Done" : "To do";
  for (const formula of content.querySelectorAll(".math.block")) formula.tabIndex = 0; // It may scroll.
  return [...content.children];
}

/** An element whose `show` takes a snapshot's `html`, and redraws only the last block. */
export function streamedMarkdown() {
  const element = el("div.markdown");
  const rest = new Text();
  let shown = { settled: [], open: null };
  let open = [];

  element.show = (html) => {
    if (html.settled !== shown.settled || html.open !== shown.open) {
      const grew = shown.settled.every((block, place) => block === html.settled[place]);
      if (!grew) element.replaceChildren();
      for (const block of open) block.remove();
      open = blocks(html.open || "<p></p>");
      const settled = html.settled.slice(grew ? shown.settled.length : 0);
      element.append(...settled.flatMap(blocks), ...open);
      const last = open.at(-1);
      const ends = last.querySelectorAll("p, li, th, td, pre code, h1, h2, h3, h4");
      (ends[ends.length - 1] ?? last).append(rest);
    }
    rest.data = html.rest;
    shown = html;
  };
  return element;
}
