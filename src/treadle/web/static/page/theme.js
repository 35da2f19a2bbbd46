// Not a module, so that it runs before the first paint.
document.documentElement.dataset.theme = localStorage.getItem("treadle theme") ?? "";

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme")?.addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const { dataset } = document.documentElement;
    const next = (dataset.theme || system) === "dark" ? "light" : "dark";
    dataset.theme = next === system ? "" : next;
    localStorage.setItem("treadle theme", dataset.theme);
  });
});
