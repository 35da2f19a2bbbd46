"""Where two logs of one conversation differ.

A request is a function of its log, so this covers requests too. It shows a change once, and not
in every request that follows it.
"""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from difflib import unified_diff
from hashlib import sha256
from typing import Any

import msgspec

from treadle.errors import ConfigError
from treadle.sessions import SessionState, fold
from treadle.sessions.fold import SETTLED
from treadle.sessions.state import CallState
from treadle.types import CallId, File, Image, Part, SessionId, Text
from treadle.types import events as log
from treadle.types.settings import Setup
from treadle.workflows.replay import Replay, step_of

Logs = Mapping[SessionId, Sequence[log.Event]]

_MOST_LINES = 60
_UUID = r"[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}"
_IDS = rf"(?i)(?<![0-9a-z])(?:{_UUID}|[0-9a-f]{{24}})\b"
_CLOCK = r"\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?"


def was_cut_short(call: CallState) -> bool:
    """Its result came of the moment, such as a cancel or a crash, and not of the agent's code."""
    chance = ("not_run", "interrupted", "unknown", "expired", "rate_limited")
    return not call.finished or call.finished.outcome in chance or bool(call.resolved)


@dataclass
class Outline:
    """A log as lines of text, under headings that are the same in each run."""

    sections: dict[str, list[str]] = field(default_factory=dict)
    calls: dict[CallId, CallState] = field(default_factory=dict)
    headings: dict[CallId, str] = field(default_factory=dict)
    state: SessionState = field(default_factory=SessionState)
    answers: set[str | None] = field(default_factory=set)
    """The inputs that answered a question. Each is compared as its call's result."""


def outline(events: Iterable[log.Event]) -> Outline:
    made, news = Outline(), list[str]()
    state, setup = made.state, list[str]()
    for event in events:
        if type(event) is log.InputTaken and (message := state.queue[event.input_id].message):
            made.answers |= {it.answered_by for it in state.turns[-1].approvals.values()}
            if event.input_id not in made.answers:
                news += _labelled("user", _content(message.parts))
        fold([event], state)
        turn = f"turn {len(state.turns)}"
        step = f"{turn}, step {len(state.turn.replies)}" if state.turn else turn
        if type(event) is log.SettingsChanged:
            setup = list(_setup(event.setup))
        elif type(event) is log.Reminded and event.source not in (SETTLED, "check"):
            news += _labelled("reminder", event.text)
        elif type(event) is log.Replied:
            made.sections[f"{step}, request"], news = setup + news, []
        elif type(event) is log.TurnEnded:
            failed = f"failed at step {len(state.turns[-1].replies) + 1}"
            ending: list[str] = [failed] if event.status == "failed" else [*news, event.status]
            made.sections[f"{turn}, end"], news = ending, []
        if state.turn and type(event) in (log.Replied, log.InputTaken):
            for number, call in enumerate(state.turn.calls.values(), 1):
                made.calls[call.id] = call
                made.headings[call.id] = f"{step}, call {number} ({call.call.name})"
                made.sections[made.headings[call.id]] = []
    for id, call in made.calls.items():
        made.sections[made.headings[id]] = list(_call(call))
    return made


class Comparison:
    def __init__(self, saved: Logs, ignore: Sequence[str]) -> None:
        if isinstance(ignore, str):
            raise ConfigError(f"`ignore` takes a list of regular expressions, not {ignore!r}.")
        moments = {time.time(), *(event.at // 900 * 900 for it in saved.values() for event in it)}
        days = {f"{datetime.fromtimestamp(at, tz):%F}" for at in moments for tz in (None, UTC)}
        # Only times on the days of the two runs are "now". Any other is data, such as a due date.
        now = rf"(?:{'|'.join(days)})(?:[T ]{_CLOCK})?"
        try:
            self._masks = [re.compile(pattern) for pattern in (*ignore, _IDS, now)]
        except re.error as error:
            raise ConfigError(f"`ignore` has a bad pattern, {error.pattern!r}: {error}.") from None
        self._shown: set[tuple[str, ...]] = set()

    def differences(self, old: Outline, new: Outline, agent: str) -> Iterator[str]:
        before, after = dict(old.sections), dict(new.sections)
        for id, call in old.calls.items():
            if was_cut_short(call):  # All that still counts is that it needed approval.
                heading = old.headings[id]
                asked = [line for line in before[heading] if line == "needs approval"]
                before[heading] = asked
                after[heading] = [line for line in after.get(heading, ()) if line in asked]
        for number, (was, now) in enumerate(zip(old.state.turns, new.state.turns, strict=False), 1):
            end = f"turn {number}, end"
            stopped = not was.ended or was.ended.status == "cancelled"
            if stopped and len(now.replies) == len(was.replies):
                before[end] = after[end] = []  # It got as far as it was let.
            elif now.ended and now.ended.error_type and before.get(end) != after[end]:
                after[end] = [*after[end], f"{now.ended.error_type}: {now.ended.error}"]
        for heading in {**before, **after}:
            if heading not in after:
                continue  # The turn ended sooner, and its end says so.
            if lines := self._diff(before.get(heading, []), after[heading], heading):
                yield "\n".join([f"Agent {agent!r}, {heading}:", *lines])

    def of_run(self, now: Replay, end: Any) -> Iterator[str]:
        """The steps that only the log or only the code has or, with none, how the ends differ."""
        was, logged = now.progress.ended, now.progress.keyed
        gone = [it for key, it in logged.items() if key.endswith("~0")]
        lines = [f"- {_step(it.call)}" for it in gone if step_of(it) not in now.matched]
        for step in now.matched.values() if was else ():
            if not step.last and f"{step.key} dropped" not in now.turn.state.plugin_data:
                lines.append(f"+ {_step(step)}")
        yield from lines
        old = was and (was.value[1] if was.value else was.error_type)
        new = type(end).__name__ if isinstance(end, Exception) else end[1] if end else "waiting"
        if not lines and (old or isinstance(end, Exception)):
            yield from self._diff([f"end: {old or 'waiting'}"], [f"end: {new}"], "end")

    def _diff(self, old: list[str], new: list[str], heading: str) -> list[str]:
        if old == new:
            return []
        lines = list(unified_diff(self._masked(old), self._masked(new), n=2, lineterm=""))[3:]
        if heading.endswith("request"):  # A changed prompt is in every request.
            changes = tuple(line for line in lines if line[0] in "+-")
            if changes in self._shown:
                return []
            self._shown.add(changes)
        shown = ["  ..." if line[0] == "@" else f"{line[0]} {line[1:]}" for line in lines]
        more = len(shown) - _MOST_LINES
        return shown[:_MOST_LINES] + [f"  and {more} more lines"] * (more > 0)

    def _masked(self, lines: list[str]) -> list[str]:
        for mask in self._masks:
            lines = [mask.sub("<ignored>", line) for line in lines]
        return lines


def _setup(setup: Setup) -> Iterator[str]:
    yield f"model: {setup.model.name}"
    yield f"strategy: {setup.strategy or setup.model.strategy}"
    yield from _labelled("settings", _pretty(setup.model.settings | setup.settings))
    yield from _labelled("system", setup.system)
    for message in setup.preamble:
        yield from _labelled(f"{message.role} example", _content(message.parts))
    for tool in setup.tools:
        yield from _labelled(f"tool {tool.name}", f"{tool.description}\n{_pretty(tool.parameters)}")
    if setup.output_schema:
        yield from _labelled("output", _pretty(setup.output_schema))


def _step(step: Any) -> str:
    return f"{step.name}: {json.dumps(step.arguments, ensure_ascii=False):.300}"


def _call(call: CallState) -> Iterator[str]:
    if any(request.asked.binding for request in call.approvals):
        yield "needs approval"
    if call.started:
        yield from _labelled("arguments", _pretty(call.started.arguments))
    if done := call.finished:
        text = done.full_text or _content(done.content)
        with suppress(ValueError, RecursionError):  # JSON is easier to compare a field a line.
            text = _pretty(json.loads(text), sort=False) if text.startswith(("{", "[")) else text
        yield from _labelled(done.outcome, text)


def _content(parts: Sequence[Part]) -> str:
    def shown(part: Part) -> str:
        if isinstance(part, Image | File):
            return f"[{part.label}, sha256 {sha256(part.data).hexdigest()[:8]}]"
        return part.text if isinstance(part, Text) else repr(part)

    return "\n".join(map(shown, parts))


def _pretty(value: Any, *, sort: bool = True) -> str:
    """A formatter may have sorted the keys of a saved file, though not those within its texts."""
    plain = msgspec.to_builtins(value, str_keys=True)
    return json.dumps(plain, indent=2, ensure_ascii=False, sort_keys=sort)


def _labelled(label: str, text: str) -> list[str]:
    return [f"{label}: {line}" for line in text.split("\n")]
