"""Counting a user's side effects, and comparing them with those of a run that did not crash."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from numbers import Number
from typing import Any

from treadle.concurrency.callbacks import resolved
from treadle.errors import ConfigError
from treadle.tools.plain import jsonable

Tally = dict[str, Any]
"""How often each effect happened, or by how much each number moved."""

RESET = "Pass reset=, a function that puts the world back as it was."
_ALL = "the number of effects"


async def tally(effects: Callable[[], Any] | None) -> Tally:
    found = await resolved(effects()) if effects else ()
    if isinstance(found, Number):
        return {_ALL: found}
    if isinstance(found, Mapping):
        return dict(
            (str(key), value) if isinstance(value, Number) else (f"{key}: {_text(value)}", 1)
            for key, value in found.items()
        )
    if isinstance(found, str | bytes) or not isinstance(found, Iterable):
        raise ConfigError(
            f"`effects` must return a number, a list or a dict of numbers, not {found!r:.80}."
        )
    return Counter(map(_text, found))


def change(before: Tally, after: Tally) -> Tally:
    moved = {key: after.get(key, 0) - before.get(key, 0) for key in {**before, **after}}
    return {key: round(by, 9) for key, by in moved.items() if by}


class Expected:
    """The effects of a whole run, as two clean runs agree on them."""

    def __init__(self, first: Tally, second: Tally) -> None:
        self.only_counted = first != second
        """They hold something new each time, such as an id."""
        self.effects = _total(first) if self.only_counted else first
        if _total(first) != _total(second):
            raise ConfigError(
                f"Two runs with no crash had different effects: {first}, then {second}. {RESET}"
            )

    def problems(self, found: Tally, *, whole: bool) -> list[str]:
        """Unless the run was `whole`, it may have done less, or stopped at a state in between."""
        found, expected = _total(found) if self.only_counted else found, self.effects
        grown = _total(found)[_ALL] > _total(expected)[_ALL]
        problems = []
        for key in {**expected, **found}:
            got, due = found.get(key, 0), expected.get(key, 0)
            if abs(got) > abs(due) and (due or whole or grown):
                kind = "Repeated" if due else "Unexpected"
            elif whole and got != due:
                kind = "Lost"
            else:
                continue
            problems.append(f"{kind} effect: {key:.200} came to {got}, and to {due} with no crash.")
        return problems


def _total(effects: Tally) -> Tally:
    return {_ALL: sum(map(abs, effects.values()))}


def _text(effect: Any) -> str:
    return json.dumps(jsonable(effect), ensure_ascii=False, sort_keys=True)
