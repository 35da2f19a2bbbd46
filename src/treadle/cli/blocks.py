"""Markdown that arrives in pieces, cut into blocks that can each be printed once."""

import re

_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")


class Blocks:
    """Splits text where a blank line, outside code, is followed by a line that is not indented."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._partial: list[str] = []
        self._fence = ""
        self._opening = 0

    def feed(self, text: str) -> list[str]:
        """Add text, and get the blocks that it has completed."""
        finished = []
        for place, piece in enumerate(text.split("\n")):
            if place:
                self._end_line()
            if piece and not self._partial and not piece[0].isspace() and self._after_gap():
                finished.append(self.flush())
            if piece:
                self._partial.append(piece)
        return finished

    def flush(self) -> str:
        text = "\n".join([*self._lines, "".join(self._partial)])
        self._lines, self._partial, self._fence = [], [], ""
        return text.strip("\n")

    def tail(self, lines: int) -> str:
        """The end of the unfinished block."""
        start = max(len(self._lines) - lines, 0)
        opening = [self._lines[self._opening]] if self._fence and self._opening < start else []
        return "\n".join([*opening, *self._lines[start:], "".join(self._partial)])[-8000:]

    def _after_gap(self) -> bool:
        return bool(self._lines) and not self._fence and not self._lines[-1].strip()

    def _end_line(self) -> None:
        line, self._partial = "".join(self._partial), []
        if not self._fence and (opened := _FENCE.match(line)):
            self._fence, self._opening = opened[1], len(self._lines)
        elif self._fence and self._fence in line and not line.strip().strip(self._fence[0]):
            self._fence = ""
        self._lines.append(line)
