"""Markup that a user or a tool wrote is marked, so that it cannot pass for a call or a result."""

import re
from collections.abc import Callable
from typing import Any

MARK = "\N{MIDDLE DOT}"


class Quoting:
    """Puts a mark after each `bracket` that `rest` follows, and takes it out of arguments again.

    Marked text gets one more mark, so whatever a model copies into a call arrives as it was.
    """

    def __init__(self, bracket: str, rest: str) -> None:
        opening, ahead = re.escape(bracket), f"(?={MARK}*+(?:{rest}))"
        self._bracket = bracket
        self._any = re.compile(opening + ahead, re.I)
        self._marked = re.compile(opening + MARK + ahead, re.I)

    def mark(self, value: Any) -> Any:
        return _in_strings(value, lambda text: self._any.sub(self._bracket + MARK, text))

    def unmark(self, value: Any) -> Any:
        return _in_strings(value, lambda text: self._marked.sub(self._bracket, text))


def _in_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON data with each string changed. A loop, since a model chooses the depth."""
    holder = [value]
    waiting: list[tuple[Any, Any]] = [(holder, 0)]
    while waiting:
        parent, key = waiting.pop()
        node = parent[key]
        if isinstance(node, str):
            parent[key] = change(node)
        elif isinstance(node, list):
            parent[key] = copy = list(node)
            waiting += [(copy, place) for place in range(len(copy))]
        elif isinstance(node, dict):
            parent[key] = fields = {change(name): item for name, item in node.items()}
            waiting += [(fields, name) for name in fields]
    return holder[0]
