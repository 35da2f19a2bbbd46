// Forms for JSON Schemas. A field is `{ element, read }`, and `read` gives `undefined` if it is empty.
// The browser checks what it can, and the server checks everything.

import { button, iconButton } from "./controls.js";
import { el } from "./dom.js";
import { literal } from "./format.js";

const worded = (name) => literal(name).replaceAll("_", " ").replace(/^./, (first) => first.toUpperCase());

/** A schema that fits a value, for editing what has none. */
export function schemaOf(value) {
  if (value === null) return {};
  if (Array.isArray(value)) return { type: "array", items: schemaOf(value[0] ?? ""), prefixItems: value.map(schemaOf) };
  if (typeof value !== "object") return { type: typeof value };
  const fields = Object.entries(value).map(([name, it]) => [name, { ...schemaOf(it), title: literal(name) }]);
  return { type: "object", properties: Object.fromEntries(fields) };
}

/** `place` has the field's `label`, whether it is `required`, its first `value`, and the `root` schema. */
export function field(given, place) {
  const root = place.root ?? given;
  const schema = resolved(given, root);
  const here = { ...place, root, value: place.value === undefined ? schema.default : place.value };
  const types = Array.isArray(schema.type) && schema.type.map((type) => ({ ...schema, type }));
  const variants = schema.anyOf ?? schema.oneOf ?? types;
  if (variants) return union(variants.map((it) => resolved(it, root)), schema, here);
  if ("const" in schema) return { element: null, read: () => schema.const };
  if (schema.enum) return choice(schema.enum.map((it) => [literal(it), it]), schema, here);
  if (schema.type === "boolean") return choice([["Yes", true], ["No", false]], schema, here);
  if (schema.type === "array") return list(schema, here);
  if (schema.type === "object") return Object.keys(schema.properties ?? {}).length ? record(schema, here) : table(schema, here);
  return schema.format === "duration" ? minutes(schema, here) : scalar(schema, here);
}

function minutes({ description }, { label, required }) {
  const { element, read } = scalar({ type: "number", minimum: 0, description }, { label: `${label}, in minutes`, required });
  return { element, read: () => (read() === undefined ? undefined : `PT${Math.round(read() * 60)}S`) };
}

function resolved({ $ref, ...schema }, root) {
  if (!$ref) return schema;
  const path = $ref.split("/").slice(1);
  return { title: path.at(-1), ...path.reduce((node, key) => node?.[key], root), ...schema };
}

function labelled(control, { description }, { label }) {
  return el("label.field", {}, el("span", {}, label), control, description && el("small", {}, description));
}

const group = (label, ...fields) => el("fieldset", {}, label && el("legend", {}, label), ...fields);

function scalar(schema, place) {
  const { type, format, minimum, maximum } = schema;
  const numeric = type === "integer" || type === "number";
  const long = typeof place.value === "string" && /\n|.{80}/.test(place.value);
  const kind = numeric ? "number" : ["date", "time", "email"].includes(format) ? format : format === "date-time" ? "datetime-local" : "text";
  const input = long ? el("textarea", { rows: 4 }) : el("input", { type: kind, step: type === "number" ? "any" : "" });
  Object.assign(input, { value: place.value ?? "", required: Boolean(place.required), min: minimum ?? "", max: maximum ?? "" });
  const first = input.value;
  const read = () => {
    const text = input.value;
    if (text === first) return place.value; // A box may change line ends, and cannot show null.
    if (!text) return type === "string" ? "" : undefined;
    if (kind === "datetime-local") return new Date(text).toISOString();
    if (kind === "time") return text.padEnd(8, ":00");
    // JavaScript would round a long number, so its digits go as they were typed.
    if (numeric) return /^-?[1-9]\d{15,}$/.test(text) ? (JSON.rawJSON?.(text) ?? text) : Number(text);
    return text;
  };
  return { element: labelled(input, schema, place), read };
}

function choice(options, schema, place) {
  const shown = options.map(([text, value]) => el("option", { selected: value === place.value }, text));
  const select = el("select", { required: Boolean(place.required) }, el("option", { value: "" }), shown);
  return { element: labelled(select, schema, place), read: () => options[select.selectedIndex - 1]?.[1] };
}

function record({ properties, required = [] }, { label, value, root }) {
  const fields = Object.entries(properties).map(([name, it]) => {
    const place = { label: it.title ?? worded(name), required: required.includes(name), value: value?.[name], root };
    const mayBeLeftOut = !place.required && !value && resolved(it, root).properties;
    return [name, field(mayBeLeftOut ? { anyOf: [it, { type: "null" }] } : it, place)];
  });
  const ifEmpty = (name) => (required.includes(name) || value?.[name] !== undefined ? null : undefined);
  const read = () => Object.fromEntries(fields.map(([name, it]) => [name, it.read() ?? ifEmpty(name)]));
  return { element: group(label, fields.map(([, it]) => it.element)), read };
}

function list({ items = {}, prefixItems = [], minItems = 0 }, { label, value, root }) {
  const rows = new Map();
  const add = (first, at = rows.size) => {
    const item = field(prefixItems[at] ?? items, { label: `${label || "Item"} ${at + 1}`, value: first, root });
    const remove = iconButton("close", "Remove", () => (rows.delete(row), row.remove(), more.focus()));
    const row = el("div.item", {}, item.element, remove);
    rows.set(row, item);
    more.before(row);
    return row;
  };
  const more = button("Add", () => add().querySelector("input, select")?.focus());
  const element = group(label, more);
  (value ?? Array.from({ length: Math.min(minItems, 20) })).forEach((it) => add(it));
  return { element, read: () => [...rows.values()].map((it) => it.read()).filter((it) => it !== undefined) };
}

/** An object whose names are free. */
function table({ additionalProperties: values = {} }, place) {
  const items = { type: "object", properties: { name: { type: "string" }, value: values }, required: ["name"] };
  const value = Object.entries(place.value ?? {}).map(([name, value]) => ({ name, value }));
  const { element, read } = list({ items }, { ...place, value });
  return { element, read: () => Object.fromEntries(read().map(({ name, value }) => [name, value ?? null])) };
}

function tagOf({ properties = {} }) {
  const fixed = Object.values(properties).find((it) => "const" in it || it.enum?.length === 1);
  return fixed && worded(fixed.const ?? fixed.enum[0]);
}

/** A variant is drawn only once it is picked, since a type may contain itself. */
function union(variants, { description }, place) {
  const real = variants.filter(({ type }) => type !== "null");
  const required = place.required && real.length === variants.length;
  if (real.length === 1 && real[0].type !== "object") return field({ description, ...real[0] }, { ...place, required });
  const names = { string: "Text", integer: "A whole number", number: "A number", boolean: "Yes or no", array: "A list" };
  const options = real.map((it) => [it.title ?? tagOf(it) ?? names[it.type] ?? "Details", it]);
  const kind = choice(options, { description }, { label: place.label || "Kind", required });
  const slot = el("div");
  let picked = null;
  kind.element.onchange = () => {
    const label = kind.read()?.type === "object" ? "" : "Value";
    picked = kind.read() && field(kind.read(), { label, required: true, root: place.root });
    slot.replaceChildren(picked?.element ?? "");
  };
  return { element: el("div.variant", {}, kind.element, slot), read: () => picked?.read() };
}
