const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const count = (number) => compact.format(number).replace("K", "k");

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(Math.round(seconds * 1000), 1)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
}

export const elapsed = (seconds) => (seconds < 60 ? `${Math.floor(seconds)} s` : duration(seconds));

/** Nothing where the price is unknown. */
export function cost(dollars) {
  if (!dollars) return "";
  return dollars < 0.0001 ? "<$0.0001" : `$${dollars.toFixed(dollars < 0.1 ? 4 : 2)}`;
}

export function age(seconds) {
  const days = Math.ceil((new Date().setHours(0, 0, 0, 0) - seconds * 1000) / 86_400_000);
  return days <= 0 ? "Today" : days === 1 ? "Yesterday" : days < 8 ? "Past week" : "Earlier";
}

export const moment = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export const joined = (...parts) => parts.filter(Boolean).join(" · ");

/** A value as text, with the characters spelled out that could hide or reorder part of it. */
export function literal(value, indent = 2) {
  const text = value && typeof value === "string" ? value : JSON.stringify(value, null, indent);
  const spelled = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  const counted = (gap) => (gap.split("\n").length > 4 || gap.length > 200 ? `\n⟨${gap.length} blanks⟩\n` : gap);
  return text
    .replace(/(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{DI}\u2800]/gu, spelled)
    .replace(/\s{4,}/g, counted); // A long gap could push what matters out of sight.
}
