"""Turn the JSON of run.py into the table and the chart of docs/performance.md.

Usage: compare.py RESULTS.json [CHART.svg]
"""

import json
import sys
from pathlib import Path
from statistics import median

from run import show

FRAMEWORKS = {
    "agno_agent": "agno",
    "openai_agents": "openai-agents",
    "strands_agent": "strands",
    "langchain_agent": "LangChain",
    "pydantic_ai_slim": "pydantic-ai",
}
IN_RUST = {"ferrant_agent": "ferrant", "liter_llm_loop": "liter-llm"}
OWN = {"floor": "Floor", "treadle_agent": "Treadle", "treadle_sqlite": "On SQLite"}
NAMES = OWN | IN_RUST | FRAMEWORKS
ROWS = [
    ("steps", "cpu_us_per_step", "A step of a tool loop, µs"),
    ("short", "cpu_us_per_step", "A step of a short run, µs"),
    ("stream", "cpu_us_per_delta", "A delta in a burst, µs"),
    ("paced", "cpu_us_per_delta", "A delta, 1 ms apart, µs"),
    ("long", "cpu_ms", "300 steps, ms"),
    ("concurrent", "cpu_ms_per_run", "A run, 500 at once, ms"),
    ("bigargs", "cpu_ms", "200 KB of arguments, ms"),
    ("cold", "cpu_ms", "Start to first answer, ms"),
    ("construct", "cpu_us", "Building an agent, µs"),
    ("concurrent", "rss_mb", "Peak memory, 500 at once, MB"),
]


def medians(samples_by_driver, key):
    """Leaves out a driver that failed or lost runs, whose figure would mean nothing."""
    return {
        driver: median(sample[key] for sample in samples)
        for driver, samples in samples_by_driver.items()
        if all("failure" not in sample and not sample.get("errors") for sample in samples)
    }


def table(rows):
    head = ["", *NAMES.values(), "Best Python framework / Treadle", "/ On SQLite"]
    lines = [head, ["---"] * len(head)]
    for title, figures in rows:
        cells = [show(figures[driver]) if driver in figures else "none" for driver in NAMES]
        best = min((figures[driver] for driver in FRAMEWORKS if driver in figures), default=0)
        own = map(figures.get, ("treadle_agent", "treadle_sqlite"))
        ratios = [f"**{best / cost:.1f}x**" if best and cost else "" for cost in own]
        lines.append([title, *cells, *ratios])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def chart(rows):
    """A small bar chart for each row, each on its own linear scale."""
    width, height, marks = 420, 230, []
    for place, (title, figures) in enumerate(rows):
        x, y = 16 + width * (place % 2), 26 + height * (place // 2)
        marks.append(f'<text x="{x}" y="{y}" font-weight="600">{title}</text>')
        bars = sorted((figures[driver], NAMES[driver]) for driver in NAMES if driver in figures)
        for line, (value, name) in enumerate(bars):
            top, length = y + 10 + 19 * line, max(240 * value / bars[-1][0], 1)
            colour = "#0f766e" if name in ("Treadle", "On SQLite") else "#a8a29e"
            marks += [
                f'<text x="{x + 96}" y="{top + 11}" text-anchor="end">{name}</text>',
                f'<rect x="{x + 104}" y="{top}" width="{length:.1f}" height="14" fill="{colour}"/>',
                f'<text x="{x + 109 + length:.1f}" y="{top + 11}">{show(value)}</text>',
            ]
    size = f'width="{2 * width + 16}" height="{height * ((len(rows) + 1) // 2) + 10}"'
    style = 'font-family="system-ui, sans-serif" font-size="12" fill="#1c1917"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>'
    return "\n".join(
        [opening, '<rect width="100%" height="100%" fill="#fff"/>', *marks, "</svg>\n"]
    )


def main():
    results = json.loads(Path(sys.argv[1]).read_text())["results"]
    rows = [(title, medians(results[name], key)) for name, key, title in ROWS if name in results]
    rows = [(title, figures) for title, figures in rows if "treadle_agent" in figures]
    print(table(rows))
    if len(sys.argv) > 2:
        charted = [row for row in rows if not row[0].startswith("Building")]
        Path(sys.argv[2]).write_text(chart(charted), encoding="utf-8")


if __name__ == "__main__":
    main()
