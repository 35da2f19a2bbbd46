// The files that wait in the composer.

import { fileLabel, isImage, picture } from "./attachments.js";
import { iconButton, reporting } from "./controls.js";
import { byId, el, fill } from "./dom.js";

export function fileTray(maxBytes, onChange) {
  let files = [];

  function set(next) {
    files = next;
    fill(byId("files"), files.map(chip));
    onChange();
  }

  function chip(file) {
    const remove = () => set(files.filter((other) => other !== file));
    const [mark, ...label] = fileLabel(file.name, file.size);
    const preview = isImage(file.type) ? picture(file, "") : mark;
    return el("span.chip", {}, preview, label, iconButton("close", `Remove ${file.name}`, remove));
  }

  const add = reporting(async (chosen) => {
    for (const file of [...chosen]) {
      const size = files.reduce((sum, other) => sum + other.size, file.size);
      if (size > maxBytes) {
        throw new Error(`${file.name} is too large. A message holds ${Math.floor(maxBytes / 1e6)} MB.`);
      }
      const usable = await readable(file);
      set([...files, usable]);
    }
  });

  const picker = byId("picker");
  byId("attach").onclick = () => picker.click();
  picker.onchange = () => add(picker.files).then(() => (picker.value = ""));
  const take = (event, { files }) => files.length && (event.preventDefault(), add(files));
  byId("input").onpaste = (event) => {
    // Office programs offer a picture of what was copied, beside its text.
    if (!event.clipboardData.getData("text/plain")) take(event, event.clipboardData);
  };
  document.ondrop = (event) => take(event, event.dataTransfer);
  document.ondragover = (event) => event.preventDefault();
  return { get: () => files, set };
}

// Browsers name types by extension, and call a .ts file a video, so the content decides.
async function readable(file) {
  if (!file.size) throw new Error(`${file.name} is empty.`);
  if (isImage(file.type) || file.type === "application/pdf") return file;
  try {
    new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer());
  } catch {
    throw new Error(`${file.name} is not an image, a PDF or text in UTF-8.`);
  }
  return new File([file], file.name, { type: "text/plain" });
}
