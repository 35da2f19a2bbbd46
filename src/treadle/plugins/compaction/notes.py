"""Structured notes on the exchanges that were folded, and how they are made with no model."""

from collections.abc import Callable, Iterable

import msgspec

from treadle.plugins.compaction.shortening import Entry, Shortener, described, one_line, spelled
from treadle.types import CallFinished, Interrupted, Replied, ToolCall

Notes = dict[str, list[str]]
"""Lines, oldest first, by the name of their section."""


class Section(msgspec.Struct):
    title: str
    weight: int
    """How many of its lines are kept for each line of the least important section."""
    keeps_newest: bool = True


SECTIONS = {
    "task": Section("Task", 12, keeps_newest=False),
    "constraints": Section("Constraints", 8, keeps_newest=False),
    "decisions": Section("Decisions", 3),
    "remembered": Section("Kept from tool results", 6),
    "findings": Section("Findings, with their sources", 3),
    "failures": Section("Failed attempts", 2),
    "steps": Section("Latest steps", 1),
    "open": Section("Open work", 4, keeps_newest=False),
    "todos": Section("Open todos", 8, keeps_newest=False),
}


def digest(entries: Iterable[Entry], shortener: Shortener) -> Notes:
    """What can be said of some exchanges without understanding them."""
    notes: Notes = {"remembered": [], "findings": [], "failures": [], "steps": []}
    calls: list[ToolCall] = []
    for entry in entries:
        if isinstance(entry, tuple):
            for call, finished in zip(calls, entry, strict=False):
                _note_call(notes, call, finished, shortener)
        elif isinstance(entry, Replied | Interrupted):
            calls = entry.reply.tool_calls if isinstance(entry, Replied) else []
            text = entry.reply.text if isinstance(entry, Replied) else entry.text
            if text.strip():
                notes["steps"].append(f"I said: {one_line(text, 200)}")
    return notes


def _note_call(notes: Notes, call: ToolCall, finished: CallFinished, shortener: Shortener) -> None:
    source = f" [{finished.call_id}]" if shortener.can_recall else ""
    asked, got = one_line(spelled(call), 100), one_line(described(finished.content), 120)
    if finished.is_error:
        notes["failures"].append(f"{asked}, outcome {finished.outcome}: {got}")
    elif extract := shortener.extract(finished):
        notes["remembered"].append(f"{call.name}: {extract}{source}")
    else:
        notes["steps"].append(f"{asked} gave: {got}{source}")
        notes["findings"] += [f"{one_line(it.title, 80)} ({it.url})" for it in finished.sources[:3]]


def merged(older: Notes, newer: Notes) -> Notes:
    return {name: [*older.get(name, ()), *newer.get(name, ())] for name in SECTIONS}


def trimmed(notes: Notes, budget: float, size: Callable[[str], int]) -> Notes:
    """The lines that fit. Sections take turns, each as often as its weight says."""
    longest = min(max(int(budget), 240), 1200)
    ranked: list[tuple[float, str, int, str]] = []
    for name, section in SECTIONS.items():
        step = -1 if section.keeps_newest else 1
        lines = dict.fromkeys(one_line(line, longest) for line in notes.get(name, [])[::step])
        ranked += [
            ((rank + 1) / section.weight, name, rank * step, line)
            for rank, line in enumerate(filter(None, lines))
        ]
    kept: dict[str, list[tuple[int, str]]] = {}
    for _, name, place, line in sorted(ranked):
        cost = size(_bullet(line)) + 1 + (0 if name in kept else size(_heading(name)) + 1)
        if cost <= budget:
            budget -= cost
            kept.setdefault(name, []).append((place, line))
    return {name: [line for _, line in sorted(kept[name])] for name in SECTIONS if name in kept}


def rendered(notes: Notes) -> str:
    return "".join(_heading(name) + "".join(map(_bullet, lines)) for name, lines in notes.items())


def _heading(name: str) -> str:
    return f"{SECTIONS[name].title}:\n"


def _bullet(line: str) -> str:
    # On one line and with no tag, a tool's text cannot leave the notes or pose as the user's.
    return f"- {line.replace('<', '&lt;')}\n"
