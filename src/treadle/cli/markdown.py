"""Markdown that arrives in pieces, and is printed a whole block at a time."""

import re
from typing import Any, ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement
from rich.segment import Segment
from rich.syntax import Syntax

from treadle.cli.text import inert

_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})")
# rich would drop anything that looks like HTML, such as the `<T>` of `List<T>`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class Block(Markdown):
    """In the terminal's own colours, with the address of each link in sight."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _PARSER.parse(inert(text))
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # A model means the line breaks that it writes.
                    child.type = "hardbreak"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Without the padding that rich adds, which would be copied, and wrap on a resize."""
        padded: Any = super().__rich_console__(console, options)  # It yields only segments.
        lines = [_trimmed(line) for line in Segment.split_lines(padded)]
        filled = [place for place, line in enumerate(lines) if line] or [0]
        for line in lines[filled[0] : filled[-1] + 1]:
            yield from (*line, Segment.line())


def _trimmed(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip():
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else line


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
