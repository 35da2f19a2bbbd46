// The agent's plan, above the composer.

import { byId, el, fill } from "./dom.js";
import { icon } from "./icons.js";

const MARKS = { pending: "ring", in_progress: "clock", completed: "done" };

export function showTodos(todos) {
  const done = todos.filter((todo) => todo.status === "completed").length;
  const current = todos.find((todo) => todo.status === "in_progress");
  const item = ({ text, status }) =>
    el(
      "li",
      { className: status },
      icon(MARKS[status] ?? "ring"),
      text,
      el("span.unseen", {}, ` (${status.replace("_", " ")})`),
    );
  byId("todos").hidden = !todos.length;
  fill(
    byId("todos"),
    el(
      "summary",
      {},
      el("progress", { max: todos.length || 1, value: done, ariaHidden: "true" }),
      el("span.gist", {}, current?.text ?? (done === todos.length ? "All done" : "Plan")),
      el("span.meta", {}, `${done} of ${todos.length}`),
      icon("chevron"),
    ),
    el("ul", {}, todos.map(item)),
  );
}
