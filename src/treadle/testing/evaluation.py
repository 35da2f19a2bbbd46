"""What an evaluation found, as figures, text, JSON and a page."""

from html import escape
from math import comb, sqrt
from pathlib import Path

import msgspec

from treadle.testing.report import Report

_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>Evaluation</title><style>
:root { color-scheme: light dark; font: 16px/1.5 system-ui; max-width: 60em; margin: auto }
p, dd { white-space: pre-wrap; overflow-wrap: anywhere } dt { color: gray }</style>"""


class Outcome(msgspec.Struct):
    """One run. `checks` has each one's name and why it failed, and `error` why it had none."""

    case: str
    number: int
    checks: list[tuple[str, str]]
    error: str = ""
    steps: int = 0
    cost: float | None = 0
    judging_cost: float | None = 0
    """The part of `cost` that went to judges and simulated users."""
    transcript: list[tuple[str, str]] = []

    @property
    def problems(self) -> list[str]:
        return [f"{name}: {why}" for name, why in (*self.checks, ("Error", self.error)) if why]


def wilson(rate: float, samples: int, z: float = 1.96) -> tuple[float, float]:
    """Wilson's 95% interval, which stays sound for small samples and at 0 and 1."""
    centre = (rate * samples + z * z / 2) / (samples + z * z)
    reach = z * sqrt(rate * (1 - rate) * samples + z * z / 4) / (samples + z * z)
    return max(centre - reach, 0), min(centre + reach, 1)


class Evaluation:
    """The outcomes of a suite, and their figures. It is true if they reach the threshold."""

    def __init__(self, outcomes: list[Outcome], threshold: float, baseline: dict[str, float]):
        marks: dict[str, list[bool]] = {}
        for run in outcomes:
            marks.setdefault(run.case, []).append(not run.problems)
        self.threshold, self.pass_rate = threshold, sum(map(sum, marks.values())) / len(outcomes)
        # Repeats of a case are not independent, so each of several cases counts once.
        self.interval = wilson(self.pass_rate, len(marks if len(marks) > 1 else outcomes))
        self.pass_k = {
            k: sum(comb(sum(it), k) / comb(len(it), k) for it in marks.values()) / len(marks)
            for k in range(1, min(map(len, marks.values())) + 1)
        }
        self.cases = {name: sum(it) / len(it) for name, it in marks.items()}
        pairs = {name: (baseline.get(name), self.cases.get(name)) for name in baseline | self.cases}
        self.changes = {name: it for name, it in pairs.items() if baseline and it[0] != it[1]}
        costs = [run.cost for run in outcomes if run.cost is not None]
        self.cost = sum(costs) if len(costs) == len(outcomes) else None
        self.judging_cost = (
            None if self.cost is None else sum(it.judging_cost or 0 for it in outcomes)
        )
        self.steps, self.outcomes = sum(run.steps for run in outcomes), outcomes

    def __bool__(self) -> bool:
        return self.pass_rate >= self.threshold

    def __repr__(self) -> str:
        (low, high), cost = self.interval, "unknown" if self.cost is None else f"${self.cost:.4f}"
        cost += f", of which ${self.judging_cost:.4f} for judging" if self.judging_cost else ""
        lines = [
            f"Pass rate {self.pass_rate:.1%} (95% interval {low:.0%} to {high:.0%}), threshold "
            f"{self.threshold:.1%}. Runs: {len(self.outcomes)}. Steps: {self.steps}. Cost: {cost}.",
            ", ".join(f"pass^{k} {chance:.1%}" for k, chance in self.pass_k.items()),
        ]
        for name, rates in self.changes.items():
            was, now = ("absent" if rate is None else f"{rate:.0%}" for rate in rates)
            lines.append(f"Changed: {name}, from {was} to {now}")
        failures = [f"{run.case}: {why}" for run in self.outcomes for why in run.problems]
        return repr(Report("\n".join(lines), list(dict.fromkeys(failures)), []))

    def write(self, folder: Path) -> None:
        """Write report.html and report.json."""
        page = [_PAGE, f"<h1>Evaluation</h1><p>{escape(str(self))}</p>"]
        for run in sorted(self.outcomes, key=lambda run: (self.cases[run.case], run.case)):
            title = f"{run.case}, run {run.number}: {' '.join(run.problems) or 'passed'}"
            page.append(f"<details><summary>{'✗' if run.problems else '✓'} {escape(title)}")
            lines = "".join(f"<dt>{escape(who)}<dd>{escape(text)}" for who, text in run.transcript)
            page.append(f"</summary><dl>{lines}</dl></details>")
        (folder / "report.html").write_text("\n".join(page), "utf-8")
        (folder / "report.json").write_bytes(msgspec.json.encode(vars(self)))
