"""Turn a file of results into a table and a chart.

python -m benchmarks.strategies.report RESULTS.jsonl CHART.svg
"""

import json
import sys
from html import escape
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks.strategies import bfcl, everyday
from treadle.testing.evaluation import wilson

CATEGORIES = [*bfcl.CATEGORIES, *everyday.SETS]
COLUMNS = [*CATEGORIES, "scenarios"]


class Key(NamedTuple):
    model: str
    max_tokens: int
    strategy: str
    category: str
    item: str


class Record(NamedTuple):
    key: Key
    passed: list[bool]
    """One mark for an item, or one for each phase of a scenario."""
    input_tokens: int
    output_tokens: int
    seconds: float


class Score(NamedTuple):
    passed: int
    total: int

    def interval(self):
        return wilson(self.passed / self.total, self.total)

    def __str__(self):
        low, high = (round(end * 100) for end in self.interval())
        return f"{self.passed}/{self.total}, {self.passed / self.total:.0%} ({low}–{high})"


def load(file):
    rows = map(json.loads, file.read_bytes().splitlines() if file.exists() else ())
    return [
        Record(Key(*map(row.get, Key._fields)), *map(row.get, Record._fields[1:])) for row in rows
    ]


def publish(records, chart_file):
    print(table(records))
    chart_file.write_text(chart(records), encoding="utf-8")


def table(records):
    """Markdown. Tokens and seconds are means over the items, without the scenarios."""
    columns = _columns(records)
    head = ["Model", "Strategy", *map(str.title, columns), "Tokens in", "Tokens out", "Seconds"]
    lines = [head, ["---"] * len(head)]
    for (model, strategy), own in _rows(records).items():
        items = [record for record in own if record.key.category in CATEGORIES]
        costs = [
            f"{mean(getattr(item, field) for item in items):.{digits}f}" if items else ""
            for field, digits in (("input_tokens", 0), ("output_tokens", 0), ("seconds", 1))
        ]
        scores = [str(_score(own, column) or "") for column in columns]
        lines.append([model, f"`{strategy}`", *scores, *costs])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def chart(records):
    """SVG: a panel for each category, with a bar and its interval for each strategy."""
    rows, columns = _rows(records), _columns(records)
    names = [f"{model}: {strategy}" for model, strategy in rows]
    left, top, bar, panel, step = 20 + 7 * max(map(len, names), default=0), 30, 90, 135, 24
    width, height = left + panel * len(columns), top + step * len(rows) + 28
    marks = [f'<rect width="{width}" height="{height}" fill="white"/>']

    def write(x, y, text, style=""):
        marks.append(f'<text x="{x:.0f}" y="{y}" {style}>{escape(text)}</text>')

    for place, column in enumerate(columns):
        write(left + place * panel, top - 10, column, 'font-weight="bold"')
    for row, (name, own) in enumerate(zip(names, rows.values(), strict=True)):
        y = top + row * step
        write(left - 10, y + 12, name, 'text-anchor="end"')
        for place, column in enumerate(columns):
            if score := _score(own, column):
                x, share = left + place * panel, score.passed / score.total
                low, high = (x + bar * end for end in score.interval())
                marks.append(f'<path d="M{x} {y}h{bar}v16h-{bar}z" fill="#eee"/>')
                marks.append(f'<path d="M{x} {y}h{bar * share:.1f}v16H{x}z" fill="#7fb2dd"/>')
                marks.append(f'<path d="M{low:.1f} {y + 8}H{high:.1f}" stroke="#222"/>')
                write(x + bar + 4, y + 12, f"{share:.0%}")
    write(left, height - 10, "Share passed. Lines are 95% intervals.", 'fill="#555"')
    frame = f'width="{width}" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *marks, "</svg>\n"])


def _columns(records):
    measured = {record.key.category for record in records}
    return [column for column in COLUMNS if column in measured]


def _rows(records):
    rows = {}
    for record in records:
        rows.setdefault((record.key.model, record.key.strategy), []).append(record)
    return rows


def _score(records, category):
    marks = [mark for each in records if each.key.category == category for mark in each.passed]
    return Score(sum(marks), len(marks)) if marks else None


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    publish(load(Path(sys.argv[1])), Path(sys.argv[2]))
