// Buttons, and the ways in which the page speaks up.

import { viewer } from "./chat.js";
import { byId, el, fill } from "./dom.js";
import { icon } from "./icons.js";

let toastTimer;

export function toast(text) {
  const box = byId("toast");
  box.textContent = text;
  box.togglePopover(true);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => box.togglePopover(false), 6000);
}

/** Not on a touch screen, where it would bring the keyboard up. */
export function focusInput() {
  if (matchMedia("(pointer: fine)").matches) byId("input").focus({ preventScroll: true });
}

const PLAINLY = {
  403: "You are not allowed to do that.",
  404: "That no longer exists.",
  413: "That is too large to send.",
};

/** The server words some refusals for whoever runs it. */
export function explain({ status, message }) {
  if (viewer.isDeveloper) return message;
  return PLAINLY[status] ?? (status >= 500 ? "Something went wrong. Try again shortly." : message);
}

/** Wraps a handler, so that its failure is shown. */
export const reporting =
  (action) =>
  async (...given) => {
    try {
      await action(...given);
    } catch (error) {
      toast(explain(error));
    }
  };

/** It does nothing while its action runs. */
export function iconButton(name, label, action) {
  let running = false;
  const onclick = async () => {
    if (running) return;
    running = true;
    await reporting(action)();
    running = false;
  };
  const properties = { type: "button", title: label, ariaLabel: label, onclick };
  return el("button.icon", properties, icon(name));
}

/** It cannot be pressed again while its action runs. */
export function button(label, action, style = "") {
  const onclick = reporting(async () => {
    element.disabled = true;
    await Promise.resolve(action()).finally(() => (element.disabled = false));
  });
  const element = el(`button.button${style}`, { type: "button", onclick }, label);
  return element;
}

export function copyButton(label, text) {
  const element = iconButton("copy", label, async () => {
    if (!navigator.clipboard) throw new Error("The browser allows copying only over HTTPS.");
    await navigator.clipboard.writeText(text());
    fill(element, icon("check"));
    setTimeout(() => fill(element, icon("copy")), 1200);
  });
  return element;
}

export function showDialog(title, ...content) {
  const dialog = byId("dialog");
  const close = iconButton("close", "Close", () => dialog.close());
  fill(dialog, el("header", {}, el("h2", { id: "dialog-title" }, title), close), ...content);
  if (!dialog.open) dialog.showModal();
  return dialog;
}
