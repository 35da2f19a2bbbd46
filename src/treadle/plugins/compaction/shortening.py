"""Smaller stand-ins for messages. Each says what it leaves out, and where to find that."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from math import isqrt
from typing import Any, TypeVar

from msgspec.structs import replace

from treadle.plugins.compaction.plugin import Gauge
from treadle.plugins.kit import RECALL, clip, storable
from treadle.runtime import Turn
from treadle.types import (
    CallFinished,
    Content,
    Event,
    File,
    Image,
    InputQueued,
    Message,
    Part,
    Text,
    ToolCall,
    ToolResult,
)

logger = logging.getLogger("treadle")
T = TypeVar("T")
Entry = Event | tuple[CallFinished, ...]
"""What lies behind a message, as `SessionState.transcript` has it."""

MIN_CHARS = 200
_MAX_EXTRACT_CHARS = 1000


def fitted(
    make: Callable[[int], T], size: Callable[[T], int], budget: float, floor: int = MIN_CHARS
) -> T:
    """`make(limit)`, for about the largest limit in characters that keeps it within `budget`."""
    low, high = floor, max(int(budget * 6), floor)
    if size(made := make(high)) <= budget:
        return made
    while high > low * 1.1:
        middle = isqrt(low * high)
        low, high = (middle, high) if size(make(middle)) <= budget else (low, middle)
    return make(low)


def one_line(text: str, limit: int) -> str:
    line = " ".join(storable(text[: limit * 4]).split())
    return line if len(line) <= limit and len(text) <= limit * 4 else f"{line[: limit - 1]}…"


def described(parts: Iterable[Part]) -> str:
    """The text of the parts, with a few words in place of each image or file."""
    return "\n".join(
        part.text if isinstance(part, Text) else f"[Attachment: {part.label}]"
        for part in parts
        if isinstance(part, Text | Image | File)
    )


def spelled(call: ToolCall) -> str:
    return f"{call.name}({json.dumps(call.arguments or {}, ensure_ascii=False)})"


class Shortener:
    """Shortens a turn's messages, and points to `recall` if the turn may use that tool."""

    def __init__(self, turn: Turn, gauge: Gauge) -> None:
        self._turn = turn
        self.gauge = gauge
        recall = turn.find(RECALL)
        self.can_recall = bool(recall and recall.deferred and turn.may_use(recall))

    def pointer(self, id: str) -> str:
        return f'Read all of it with {RECALL}(id="{id}").' if self.can_recall else ""

    def source(self, id: str) -> str:
        return f" [{id}]" if self.can_recall else ""

    def extract(self, finished: CallFinished) -> str:
        """What the call's tool wants remembered of its result."""
        tool = self._turn.find(finished.name)
        if not (tool and tool.remember) or finished.is_error:
            return ""
        try:
            kept = tool.remember(_text(finished))
            return one_line(str(kept or ""), _MAX_EXTRACT_CHARS)
        except Exception:
            logger.exception("The remember function of tool %r failed", finished.name)
            return ""

    def pruned(self, message: Message, entry: Entry) -> Message:
        """A message of results, with a line in place of each result that is worth removing."""
        parts = list(message.parts)
        for place, (result, finished) in enumerate(_results(message, entry)):
            gist = self.extract(finished) or one_line(described(finished.content), 120)
            stub = Text(f"{gist}\n[Old output, shortened. {self.pointer(finished.call_id)}]")
            if self.gauge.part(stub) * 1.5 < self.gauge.part(result):
                parts[place] = replace(result, content=(stub,))
        return replace(message, content=tuple(parts))

    def squeezed(self, message: Message, entry: Entry, limit: int) -> Message:
        """A message with none of its texts much over `limit` characters."""
        if isinstance(entry, tuple):
            results = [
                replace(it, content=self._content(it.content, _text(call), call.call_id, limit))
                for it, call in _results(message, entry)
            ]
            return replace(message, content=tuple(results))
        said = tuple(part for part in message.parts if isinstance(part, Text | Image | File))
        whole = entry.message.text if isinstance(entry, InputQueued) and entry.message else ""
        content = self._content(said, whole or message.text, entry.id, limit)
        if content is said and (message.role == "user" or self.gauge.message(message) * 4 < limit):
            return message
        calls = [
            replace(part, arguments=_clipped(part.arguments, limit), raw_arguments="", state=None)
            for part in message.parts
            if type(part) is ToolCall
        ]
        # A reply that was altered has no origin, so none of its signatures is sent back.
        return Message(message.role, (*content, *calls) or "[Left out to save room.]")

    def _content(
        self, content: tuple[Content, ...], whole: str, id: str, limit: int
    ) -> tuple[Content, ...]:
        """`whole` is the text as it first was, so that the count of what is left out is true."""
        texts = [block for block in content if isinstance(block, Text)]
        media = [block for block in content if not isinstance(block, Text)]
        too_long = sum(len(block.text) for block in texts) > limit + MIN_CHARS
        too_heavy = sum(map(self.gauge.part, media)) * 4 > limit
        if not (too_long or too_heavy):
            return content
        if too_long:
            texts = [Text(clip(whole, limit, self.pointer(id)))]
        if too_heavy:
            labels = one_line("; ".join(block.label for block in media), MIN_CHARS)
            return (*texts, Text(f"[Too large for the model's window: {labels}]"))
        return (*texts, *media)


def _text(finished: CallFinished) -> str:
    return finished.full_text or finished.text


def _results(message: Message, entry: Entry) -> Iterator[tuple[ToolResult, CallFinished]]:
    results = [part for part in message.parts if type(part) is ToolResult]
    return zip(results, entry if isinstance(entry, tuple) else (), strict=False)


def _clipped(arguments: dict[str, Any] | None, limit: int) -> dict[str, Any] | None:
    def value(given: Any) -> Any:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return given if len(text) <= limit else clip(text, limit)

    return arguments and {name: value(given) for name, given in arguments.items()}
