"""Reading a reply as its text arrives, in linear time however it is cut.

A format's grammar is written as generators, which pause wherever they need more text.
"""

import re
from collections.abc import Generator, Mapping
from typing import Any, NamedTuple, TypeVar

from treadle.models.strategies.schemas import Schema
from treadle.types.ids import new_id
from treadle.types.messages import ToolCall

T = TypeVar("T")
Reading = Generator[None, None, T]

ID_PREFIX = "text_"
"""Marks the calls that were read from text."""
LABELS = frozenset(("id", "type"))
"""Fields that models add to a written call, and that hold none of its arguments."""
WINDOW = 400
"""No pattern that a scanner looks for matches more characters than this."""

_VISIBLE = re.compile(r"(?=\S)")


class Opened(NamedTuple):
    """A call has begun. Its `ToolCall` is the next piece."""

    name: str


Piece = str | Opened | ToolCall


class TextEnded(Exception):
    """The text ended before what was being looked for."""


class Scanner:
    """Reads one reply. A subclass gives the grammar."""

    def __init__(self, schemas: Mapping[str, Schema]) -> None:
        self.schemas = schemas
        self._text, self._at, self._ended = "", 0, False
        self._pieces: list[Piece] = []
        self._read: list[str] = []
        self._wakes_at: re.Pattern[str] | None = None
        """While this is set, text without it is prose, which the grammar need not see."""
        self._steps = self.reply()

    def reply(self) -> Reading[None]:
        """Read all that counts. Whatever follows is dropped."""
        raise NotImplementedError

    def feed(self, text: str) -> list[Piece]:
        """The pieces that are settled now that `text` has arrived."""
        if self._wakes_at and not self._wakes_at.search(text):
            return [text] if text else []
        self._text, self._at = self._text[self._at :] + text, 0
        try:
            next(self._steps)
        except (StopIteration, TextEnded):
            self._at = len(self._text)
        pieces, self._pieces = self._pieces, []
        return pieces

    def close(self) -> list[Piece]:
        self._ended, self._wakes_at = True, None
        return self.feed("")

    def until(self, pattern: re.Pattern[str]) -> Reading[tuple[str, re.Match[str]]]:
        """Read through the next match. Gives the text before it, and the match."""
        start = len(self._read)
        while not (match := pattern.search(self._text, self._at)):
            self._take(max(self._at, len(self._text) - WINDOW))
            yield from self._more()
        self._take(match.start())
        before = "".join(self._read[start:])
        self._take(match.end())
        return before, match

    def accept(self, word: str) -> Reading[bool]:
        """Read `word`, given in lower case, if it comes next."""
        while True:
            coming = self._text[self._at : self._at + len(word)].lower()
            if coming == word:
                self._take(self._at + len(word))
                return True
            if self._ended or not word.startswith(coming):
                return False
            yield

    def skip_space(self) -> Reading[str]:
        space, _ = yield from self.until(_VISIBLE)
        return space

    def _take(self, end: int) -> None:
        if end > self._at:
            self._read.append(self._text[self._at : end])
            self._at = end

    def _more(self) -> Reading[None]:
        if self._ended:
            self._take(len(self._text))
            raise TextEnded
        yield

    def _show(self, text: str) -> None:
        if text:
            self._pieces.append(text)

    def _add_call(
        self, name: str, arguments: dict[str, Any] | None, written: str, cut_off: bool = False
    ) -> None:
        raw = written if arguments is None else ""
        self._pieces.append(ToolCall(ID_PREFIX + new_id(), name, arguments, raw, cut_off))
