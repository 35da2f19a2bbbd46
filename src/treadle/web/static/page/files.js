// The files that wait in the composer.

import { fileLabel, isImage, picture } from "./attachments.js";
import { focusInput, iconButton, toast } from "./controls.js";
import { byId, el, fill } from "./dom.js";

const MOST_FILES = 20;

/** `draftNow()` gives the open chat's draft, whose `files` it changes. Returns what draws them. */
export function fileTray(maxBytes, draftNow, onChange) {
  const draw = () => fill(byId("files"), draftNow().files.map(chip));

  function set(draft, files) {
    draft.files = files;
    draw();
    onChange();
  }

  function chip(file) {
    const remove = () => {
      set(draftNow(), draftNow().files.filter((other) => other !== file));
      focusInput();
    };
    const [mark, ...label] = fileLabel(file.name, file.size);
    const preview = isImage(file.type) ? picture(file, "") : mark;
    return el("span.chip", {}, preview, label, iconButton("close", `Remove ${file.name}`, remove));
  }

  async function add(chosen) {
    const [draft, problems] = [draftNow(), []];
    for (const file of [...chosen]) {
      try {
        checkRoom(draft.files, file);
        const usable = await readable(file);
        set(draft, [...draft.files, usable]);
      } catch (error) {
        problems.push(error.message);
      }
    }
    if (problems.length) toast(problems.join(" "));
  }

  function checkRoom(files, { name, size }) {
    if (files.length >= MOST_FILES) throw new Error(`${name} is left out. A message holds ${MOST_FILES} files.`);
    if (files.reduce((sum, other) => sum + other.size, size) > maxBytes) {
      throw new Error(`${name} is too large. A message holds ${Math.floor(maxBytes / 1e6)} MB.`);
    }
  }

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
  return draw;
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
