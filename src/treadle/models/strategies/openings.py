"""Parting prose from the markup of calls, where the two are mixed."""

import re
from contextlib import suppress
from typing import Any, ClassVar

from treadle.models.strategies.scanner import WINDOW, Opened, Reading, Scanner, TextEnded

_LEAD = r"(?P<lead>```\w{0,12}\s{0,16}|`{1,2})"
_TELLING = len("<tool")
"""A reply that ends in this much of an opening was cut off. Less is likely to be prose."""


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
    """A subclass gives the `openings` and the grammar of a call."""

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
