const RING = "M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18";
const PATHS = {
  again: "M19 12a7 7 0 1 1-2.4-5.3L19 9m0-4.5V9h-4.5",
  agent: "M6 4v9a4 4 0 0 0 4 4h9m-4-4 4 4-4 4",
  alert: `${RING}M12 8v5m0 3v.01`,
  back: "m14.5 6-6 6 6 6",
  check: "m5 12.5 4.5 4.5L19 7.5",
  chevron: "m9.5 6 6 6-6 6",
  clip: "m19 11.5-7 7a4.6 4.6 0 0 1-6.5-6.5l7.5-7.5a3 3 0 0 1 4.3 4.3L10 16a1.4 1.4 0 0 1-2-2l6.5-6.5",
  clock: `${RING}M12 7.5V12l3 2`,
  close: "M6.5 6.5l11 11m0-11-11 11",
  contrast: `${RING}v18M12 8h5m-5 4h6m-6 4h5`,
  copy: "M11 9h7a2 2 0 0 1 2 2v7a2 2 0 0 1-2 2h-7a2 2 0 0 1-2-2v-7a2 2 0 0 1 2-2M15 6a2 2 0 0 0-2-2H6a2 2 0 0 0-2 2v7a2 2 0 0 0 2 2",
  done: `${RING}M8.5 12.2l2.5 2.5 4.5-5`,
  down: "M12 5v14m-6-6 6 6 6-6",
  edit: "M5 19l1-4L16 5l3 3L9 18zM14 7l3 3",
  file: "M13 3H7a2 2 0 0 0-2 2v14a2 2 0 0 0 2 2h10a2 2 0 0 0 2-2V9zv6h6",
  fork: "M12 21v-7c0-3-6-4-6-10m6 10c0-3 6-4 6-10M3.5 6.5 6 4l2.5 2.5m7 0L18 4l2.5 2.5",
  link: "M8 16 16 8M9.5 8H16v6.5",
  menu: "M4 7h16M4 12h16M4 17h10",
  more: "M5.5 12h1m5 0h1m5 0h1",
  next: "m9.5 6 6 6-6 6",
  plus: "M12 5v14M5 12h14",
  ring: RING,
  search: "M11 4.5a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M16 16l4 4",
  shield: "M12 3 5 6v6c0 4 3 7.5 7 9 4-1.5 7-5 7-9V6zM9.2 12l2 2 3.6-4",
  spinner: "M12 4a8 8 0 1 1-8 8",
  stop: "M8 8h8v8H8z",
  timeline: "M3 12h4l3-7 4 14 3-7h4",
  up: "M12 19V5m-6 6 6-6 6 6",
};

export function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("viewBox", "0 0 24 24");
  svg.setAttribute("aria-hidden", "true");
  svg.classList.add(`i-${name}`);
  path.setAttribute("d", PATHS[name]);
  svg.append(path);
  return svg;
}
