// Images, files and sources that come with a message.

import { chat } from "./chat.js";
import { reporting, showDialog } from "./controls.js";
import { el } from "./dom.js";
import { count } from "./format.js";
import { icon } from "./icons.js";

export const isImage = (type) => /^image\/(png|jpeg|gif|webp)$/.test(type);

export function picture(blob, alt) {
  const image = el("img", { alt });
  Promise.resolve(blob).then(
    (loaded) => (image.src = URL.createObjectURL(loaded)),
    () => image.classList.add("broken"),
  );
  image.onload = image.onerror = () => URL.revokeObjectURL(image.src);
  return image;
}

export const fileLabel = (name, size) => [
  icon("file"),
  el("span", {}, name || "File"),
  el("small", {}, `${count(size)}B`),
];

export function saveFile(blob, name) {
  const href = URL.createObjectURL(blob);
  el("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export function attachments(list, session) {
  return list.length > 0 && el("div.chips", {}, list.map((file) => attachment(file, session)));
}

function attachment({ id, name, media_type, size }, session) {
  if (isImage(media_type)) {
    const [blob, alt] = [chat.attachment(id, session), name || "Image"];
    const onclick = () => showDialog(alt, picture(blob, alt));
    return el("button.thumbnail", { onclick }, picture(blob, alt));
  }
  const onclick = reporting(async () => saveFile(await chat.attachment(id, session), name || "file"));
  return el("button.chip", { onclick }, fileLabel(name, size));
}

export function sources(list) {
  const links = [...new Map(list.map((source) => [source.url, source])).values()].map(sourceLink);
  return links.length > 0 && el("div.chips.sources", { role: "group", ariaLabel: "Sources" }, links);
}

function sourceLink({ url, title }) {
  const address = URL.canParse(url) && new URL(url);
  if (!/^https?:$/.test(address.protocol)) return el("span.chip", {}, el("span", {}, title || url));
  const link = { href: address.href, title: url, target: "_blank", rel: "noopener noreferrer" };
  const host = el("small", {}, address.hostname.replace(/^www\./, ""));
  return el("a.chip", link, title && el("span", {}, title), host, icon("link"));
}
