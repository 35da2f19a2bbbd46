// What can be done with a whole chat: rename, pin, export and delete.

import { chat } from "./chat.js";
import { button, reporting, showDialog } from "./controls.js";
import { byId, el } from "./dom.js";
import { exportChat } from "./export.js";
import { versionsOf } from "./versions.js";

/** `onChanged` and `onDeleted` are awaited once the dialog has closed. */
export function showChatMenu({ id, original, title, pinned }, { onChanged, onDeleted }) {
  const name = el("input", { value: title, maxLength: 200, required: true, ariaLabel: "Title" });
  const label = async (pin) => {
    await chat.label(id, { title: name.value.trim() || title, pinned: pin });
    dialog.close();
    await onChanged();
  };
  const rename = reporting((event) => (event.preventDefault(), label(pinned)));
  const save = () => exportChat(id, title, byId("name").textContent).then(() => dialog.close());
  const dialog = showDialog(
    "Chat",
    el("form.choices", { onsubmit: rename }, name, el("button.button.primary", {}, "Rename")),
    el(
      "div.choices.spread",
      {},
      button(pinned ? "Unpin" : "Pin", () => label(!pinned)),
      button("Export", save),
      button("Delete…", () => askToDelete(original, title, onDeleted)),
    ),
  );
  name.focus();
  name.select();
}

function askToDelete(original, title, onDeleted) {
  const remove = async () => {
    for (const version of versionsOf(original).reverse()) {
      await chat.delete(version).catch((error) => {
        if (error.status === 409) throw new Error("This chat is still answering. Stop it first.");
        if (error.status !== 404) throw error;
      });
    }
    dialog.close();
    await onDeleted();
  };
  const keep = button("Keep", () => dialog.close());
  const dialog = showDialog(
    "Delete this chat?",
    el("p", {}, `“${title}” will be gone for good, in all its versions.`),
    el("div.choices", {}, keep, button("Delete", remove, ".danger")),
  );
  keep.focus();
}
