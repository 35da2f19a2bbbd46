"""Reading a reply as its text arrives, in linear time however it is cut.

A format's grammar is written as generators, which pause wherever they need more text.
"""

import re
from collections.abc import Generator, Mapping
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple, TypeVar

from treadle.types.data import new_id
from treadle.types.messages import ToolCall
from treadle.types.schemas import Schema

T = TypeVar("T")
Reading = Generator[None, None, T]

ID_PREFIX = "text_"
"""Marks the calls that were read from text."""
LABELS = frozenset(("id", "type"))
"""Fields that models add to a written call, and that hold none of its arguments."""
WINDOW = 400
"""No pattern that a scanner looks for matches more characters than this."""

_VISIBLE = re.compile(r"(?=\S)")
_LEAD = r"(?P<lead>```\w{0,12}\s{0,16}|`{1,2})"
_TELLING = len("<tool")
"""A reply that ends in this much of an opening was cut off. Less is likely to be prose."""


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


class Openings:
    """How a format's calls and results begin.

    Args:
        call: Matches the opening of a call, which starts with the first of `words`.
        words: The first characters of a call, and of a result.
        rest: Matches whatever may follow one of `words` in an unfinished opening.
    """

    def __init__(self, call: str, words: tuple[str, str], rest: str) -> None:
        self.whole = re.compile(rf"{_LEAD}?(?:{call}|(?P<result>{re.escape(words[1])}))", re.I)
        prefixes = {re.escape(word[:n]) for word in words for n in range(1, len(word))}
        begun = "|".join([re.escape(words[0]) + rest, *sorted(prefixes)])
        self.unfinished = re.compile(rf"(?=[\s\S]){_LEAD}?(?P<begun>{begun})?\Z", re.I)
        self.first = re.compile(f"[`{re.escape(words[0][0] + words[1][0])}]")


class MixedScanner(Scanner):
    """Parts prose from calls. A subclass gives the `openings` and the grammar of a call."""

    openings: ClassVar[Openings]
    name = ""
    """The tool of the call that is being read."""
    _backticks = 0

    def name_in(self, opening: re.Match[str]) -> str:
        raise NotImplementedError

    def arguments(self, opening: re.Match[str]) -> Reading[dict[str, Any] | None]:
        """Read to the end of the call. `None` means that it cannot be read with certainty."""
        raise NotImplementedError

    def argument_starts(self, given: dict[str, Any]) -> list[str]:
        """How one more argument would begin, in lower case."""
        raise NotImplementedError

    def reply(self) -> Reading[None]:
        called = fenced = False
        while opening := (yield from self._prose()):
            lead = opening["lead"] or ""
            opens_code = lead and self._backticks % 2 == 0
            if (opens_code and len(lead) < 3) or (opening["result"] and not called):
                self._show(opening[0])  # Quoted, or merely mentioned.
                continue
            if opening["result"]:
                break  # The model is making a result up, and all that follows rests on that.
            if opens_code:
                fenced = True
            else:
                self._show(lead)
            called = True
            yield from self._call(opening)
            yield from self.skip_space()
            if fenced and (yield from self.accept("```")):
                fenced = False
                yield from self.skip_space()

    def _prose(self) -> Reading[re.Match[str] | None]:
        """Show text up to the next opening, holding back only what may turn out to be one."""
        whole, unfinished = self.openings.whole, self.openings.unfinished
        while not (opening := whole.search(self._text, self._at)):
            size = len(self._text)
            held = unfinished.search(self._text, max(self._at, size - WINDOW))
            is_call = held and len(held["begun"] or "") >= _TELLING
            end = held.start() if held and (is_call or not self._ended) else size
            self._show(self._text[self._at : end])
            self._at = end
            if self._ended:
                if is_call:
                    self._add_call("", None, self._text[end:], cut_off=True)
                return None
            self._wakes_at = None if held else self.openings.first
            yield
            self._wakes_at = None
        self._show(self._text[self._at : opening.start()])
        self._at = opening.end()
        return opening

    def _show(self, text: str) -> None:
        self._backticks += text.count("`")
        super()._show(text)

    def _call(self, opening: re.Match[str]) -> Reading[None]:
        self.name, self._read = self.name_in(opening), []
        self._pieces.append(Opened(self.name))
        try:
            arguments = yield from self.arguments(opening)
        except TextEnded:
            self._add_call(self.name, None, "".join(self._read), cut_off=True)
            raise
        with suppress(TextEnded):  # The model may have closed the call before its last argument.
            yield from self.skip_space()
            for start in self.argument_starts(arguments or {}):
                if (yield from self.accept(start)):
                    arguments = None
        self._add_call(self.name, arguments, "".join(self._read).rstrip())
