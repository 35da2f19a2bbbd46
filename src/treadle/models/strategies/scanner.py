"""Parting prose from call markup as text arrives, in linear time however it is cut.

A format's grammar is written as generators, which pause wherever they need more text.
"""

import re
from collections.abc import Generator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar

from treadle.models.strategies.schemas import Schema
from treadle.types.ids import new_id
from treadle.types.messages import ToolCall

T = TypeVar("T")
Reading = Generator[None, None, T]

ID_PREFIX = "text_"
"""Marks the calls that were read from text."""
WINDOW = 400
"""No pattern that a scanner looks for matches more characters than this."""

_LEAD = r"(?P<lead>```\w{0,12}\s{0,16}|`{1,2})"
_VISIBLE = re.compile(r"(?=\S)")
_TELLING = len("<tool")
"""A reply that ends in this much of an opening was cut off. Less is likely to be prose."""


class Opened(NamedTuple):
    """A call has begun. Its `ToolCall` is the next piece."""

    name: str


Piece = str | Opened | ToolCall


class TextEnded(Exception):
    """The text ended before what was being looked for."""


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


class Scanner:
    """Reads one reply. A subclass gives the `openings` and the grammar of a call."""

    openings: ClassVar[Openings]

    def __init__(self, schemas: Mapping[str, Schema]) -> None:
        self.schemas = schemas
        self.name = ""
        """The tool of the call that is being read."""
        self._text, self._at, self._ended = "", 0, False
        self._pieces: list[Piece] = []
        self._read: list[str] = []
        self._backticks = 0
        self._in_prose = False
        self._steps = self._reply()

    def name_in(self, opening: re.Match[str]) -> str:
        raise NotImplementedError

    def arguments(self, opening: re.Match[str]) -> Reading[dict[str, Any] | None]:
        """Read to the end of the call. `None` means that it cannot be read with certainty."""
        raise NotImplementedError

    def feed(self, text: str) -> list[Piece]:
        """The pieces that are settled now that `text` has arrived."""
        if self._in_prose and not self.openings.first.search(text):
            return [text] if text else []
        self._text, self._at = self._text[self._at :] + text, 0
        next(self._steps, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def close(self) -> list[Piece]:
        self._ended, self._in_prose = True, False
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

    def _reply(self) -> Reading[None]:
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
            try:
                yield from self._call(opening)
                yield from self.skip_space()
                if fenced and (yield from self.accept("```")):
                    fenced = False
                    yield from self.skip_space()
            except TextEnded:
                break
        while True:
            self._at = len(self._text)
            yield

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
                    self._pieces += Opened(""), _call("", None, self._text[end:], cut_off=True)
                return None
            self._in_prose = not held
            yield
            self._in_prose = False
        self._show(self._text[self._at : opening.start()])
        self._at = opening.end()
        return opening

    def _show(self, text: str) -> None:
        if text:
            self._backticks += text.count("`")
            self._pieces.append(text)

    def _call(self, opening: re.Match[str]) -> Reading[None]:
        self.name, self._read = self.name_in(opening), []
        self._pieces.append(Opened(self.name))
        try:
            arguments = yield from self.arguments(opening)
        except TextEnded:
            self._pieces.append(_call(self.name, None, "".join(self._read), cut_off=True))
            raise
        written = "".join(self._read) if arguments is None else ""
        self._pieces.append(_call(self.name, arguments, written))


def _call(
    name: str, arguments: dict[str, Any] | None, written: str, cut_off: bool = False
) -> ToolCall:
    return ToolCall(ID_PREFIX + new_id(), name, arguments, written, cut_off)
