"""Structured notes on the exchanges that were folded, and how they are made with no model."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec

from treadle.plugins.compaction.shortening import Entry, Shortener, described, one_line, spelled
from treadle.runtime import Turn
from treadle.types import CallFinished, CallId, Interrupted, Reminded, Replied, ToolCall

Notes = dict[str, list[str]]
"""Lines, oldest first, by the name of their section."""

_EFFECTS = "Calls already made, not to be repeated:\n"
_LEFT_OUT = "- {} more are left out. Check before you repeat anything.\n"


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


class Effect(NamedTuple):
    """A call that had, or may have had, an effect; or a person's word on such a call."""

    place: int
    """In the transcript."""
    id: str
    confirmed: bool
    """Whether a person approved the call, or settled its outcome."""
    asked: str
    got: str


def _calls(transcript: Sequence[Entry], place: int) -> Iterable[tuple[ToolCall, CallFinished]]:
    """The calls whose results are at `place`. The reply that made them comes just before."""
    reply, results = transcript[place - 1], transcript[place]
    if isinstance(results, tuple) and isinstance(reply, Replied):
        return zip(reply.reply.tool_calls, results, strict=True)
    return ()


def _is_read_only(turn: Turn, name: str) -> bool:
    """A tool that has been unloaded may have had effects."""
    return bool((tool := turn.find(name)) and tool.read_only)


def _is_effect(turn: Turn, finished: CallFinished) -> bool:
    ran = finished.outcome in ("ok", "unknown", "interrupted")
    return ran and not _is_read_only(turn, finished.name)


def effects_at(turn: Turn, places: Iterable[int]) -> Iterator[Effect]:
    transcript, inner = turn.state.transcript, _calls_of_scripts(turn)
    for place in places:
        if isinstance(entry := transcript[place], Reminded) and entry.source in (
            "settled",
            "decided",
        ):
            yield Effect(place, entry.id, True, one_line(entry.text, 300), "")
        for outer, end in _calls(transcript, place):
            is_script = (tool := turn.find(end.name)) and tool.composite
            for call, finished in (*(inner[end.call_id] if is_script else ()), (outer, end)):
                if _is_effect(turn, finished):
                    id, got = finished.call_id, described(finished.content)
                    yield Effect(place, id, id in turn.state.approved, _asked(call, finished), got)


def _calls_of_scripts(turn: Turn) -> dict[CallId | None, list[tuple[ToolCall, CallFinished]]]:
    found = defaultdict(list)
    for call in (call for each in turn.state.turns for call in each.keyed.values()):
        if call.asked and call.finished:
            found[call.asked.parent].append((call.call, call.finished))
    return found


def _asked(call: ToolCall, finished: CallFinished) -> str:
    """Short arguments come first, so that a long text cannot push an id off the line."""
    arguments = sorted((call.arguments or {}).items(), key=lambda item: len(str(item[1])))
    asked = one_line(spelled(msgspec.structs.replace(call, arguments=dict(arguments))), 160)
    return f"{asked}, outcome {finished.outcome}:" if finished.is_error else f"{asked} gave:"


def digest(turn: Turn, places: Iterable[int], shortener: Shortener, older: Notes) -> Notes:
    """The older notes, and what can be said of more exchanges without understanding them."""
    notes = {name: [*older.get(name, ())] for name in SECTIONS}
    transcript = turn.state.transcript
    for place in places:
        if isinstance(entry := transcript[place], Replied | Interrupted):
            text = entry.reply.text if isinstance(entry, Replied) else entry.text
            if text.strip():
                notes["steps"].append(f"I said: {one_line(text, 200)}")
        for call, finished in _calls(transcript, place):
            source = shortener.source(finished.call_id)
            if extract := shortener.extract(finished):
                notes["remembered"].append(f"{call.name}: {extract}{source}")
                continue
            notes["findings"] += [
                f"{one_line(it.title, 80)} ({it.url})" for it in finished.sources[:3]
            ]
            if not _is_effect(turn, finished):
                line = f"{_asked(call, finished)} {one_line(described(finished.content), 120)}"
                notes["failures" if finished.is_error else "steps"].append(line + source)
    return notes


def written_out(
    turn: Turn,
    notes: Notes,
    effects: Sequence[Effect],
    lost: int,
    budget: float,
    shortener: Shortener,
) -> tuple[str, Notes, list[Effect]]:
    """The text that fits `budget`, and the notes and effects that are in it.

    Up to a third is held for the essential notes: all but steps and read-only calls, which get
    room only while every effect has a line. `lost` effects got none at an earlier fold.
    """
    size = shortener.gauge.text
    essential = {
        name: [it for it in lines if not _is_read_only(turn, re.split("[(:]", it, maxsplit=1)[0])]
        for name, lines in notes.items()
        if name != "steps"
    }
    room = budget - size(_rendered(_trimmed(essential, budget / 3, size)) + _EFFECTS + _LEFT_OUT)
    ranked = sorted(effects, key=lambda effect: effect.confirmed)[::-1]  # Confirmed, then newest.
    for limit in (120, 40):  # A result is cut shorter before any effect is left out.
        lines = [
            _bullet(f"{it.asked} {one_line(it.got, limit)}{shortener.source(it.id)}")
            for it in ranked
        ]
        fitting = bisect(list(accumulate(size(line) + 1 for line in lines)), room)
        if fitting == len(ranked):
            break
    shown = dict(zip(ranked[:fitting], lines, strict=False))
    kept = [effect for effect in effects if effect in shown]
    lost += len(effects) - len(kept)
    text = _LEFT_OUT.format(lost) * bool(lost) + "".join(map(shown.__getitem__, kept))
    text = text and _EFFECTS + text
    notes = _trimmed(essential if lost else notes, budget - size(text), size)
    return _rendered(notes) + text, notes, kept


def _trimmed(notes: Notes, budget: float, size: Callable[[str], int]) -> Notes:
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


def _rendered(notes: Notes) -> str:
    return "".join(_heading(name) + "".join(map(_bullet, lines)) for name, lines in notes.items())


def _heading(name: str) -> str:
    return f"{SECTIONS[name].title}:\n"


def _bullet(line: str) -> str:
    # On one line and with no tag, a tool's text cannot leave the notes or pose as the user's.
    return f"- {line.replace('<', '&lt;')}\n"
