// Building elements. Strings only ever become text.

export const byId = (id) => document.getElementById(id);

/** `el("button.icon", { onclick }, "text")`. Children that are false, null or "" are left out. */
export function el(selector, properties = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes);
  fill(element, ...children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat().filter(Boolean));
}

/** Changes text without losing a selection in it. */
export function setText(element, text) {
  const node = element.firstChild;
  if (node && text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else element.textContent = text;
}

/**
 * Gives a function that shows a list in `parent`. An item keeps its element for as long as its
 * key is there; if the item itself changes, the element's `update` is called.
 */
export function keyedList(parent, key, create) {
  let shown = new Map();
  let last = null;
  return (items) => {
    if (items === last) return;
    const next = new Map();
    for (const item of (last = items)) {
      const old = shown.get(key(item));
      if (old && old.item !== item) old.element.update?.(item);
      next.set(key(item), { item, element: old?.element ?? create(item) });
    }
    for (const [id, { element }] of shown) if (!next.has(id)) element.remove();
    let cursor = parent.firstChild;
    for (const { element } of next.values()) {
      if (element === cursor) cursor = cursor.nextSibling;
      else parent.insertBefore(element, cursor);
    }
    shown = next;
  };
}
