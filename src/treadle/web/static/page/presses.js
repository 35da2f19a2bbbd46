// A press counts only for the control that it was aimed at. The page redraws as it is used, so the
// second half of a double click could otherwise approve the request that moved into its place.

const HOLD_MS = 700;
const holds = new WeakMap();
let pointer = null;
let aimedAt = null;
let lastKey = null;

const controlOf = (element) => element?.closest("button, a[href]") ?? null;

/** Makes a control that has just moved ignore the pointer, until a person can have seen it. */
export function hold(control) {
  clearTimeout(holds.get(control));
  control.ariaDisabled = "true";
  holds.set(control, setTimeout(() => (control.ariaDisabled = null), HOLD_MS));
}

function onPointer({ clientX: x, clientY: y, target }) {
  if (pointer?.x === x && pointer.y === y) return;
  [pointer, aimedAt] = [{ x, y }, controlOf(target)];
}

function holdWhatCameUnderThePointer() {
  const control = pointer && controlOf(document.elementFromPoint(pointer.x, pointer.y));
  if (control && control !== aimedAt) hold(control);
  aimedAt = control;
}

function onClick(event) {
  if (!event.detail) return; // The keyboard or a script made this click.
  holdWhatCameUnderThePointer();
  if (controlOf(event.target)?.ariaDisabled) ignore(event);
}

// A second Enter or Space, or one that is held down, must not reach where the focus has gone since.
function onKey(event) {
  const { key, target, repeat, timeStamp } = event;
  const again = lastKey?.key === key && (repeat || timeStamp - lastKey.timeStamp < HOLD_MS);
  if (again && target !== lastKey.target) ignore(event);
  else lastKey = key === "Enter" || key === " " ? { key, target, timeStamp } : null;
}

function ignore(event) {
  event.preventDefault();
  event.stopPropagation();
}

const listeners = {
  pointermove: onPointer,
  pointerdown: onPointer,
  scroll: holdWhatCameUnderThePointer,
  click: onClick,
  keydown: onKey,
  input: () => (lastKey = null),
};
for (const [type, listener] of Object.entries(listeners)) addEventListener(type, listener, true);
const redraws = { subtree: true, childList: true, characterData: true, attributeFilter: ["hidden", "open"] };
new MutationObserver(holdWhatCameUnderThePointer).observe(document.body, redraws);
