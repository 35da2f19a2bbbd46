"""A block of Markdown, drawn for a terminal."""

from typing import Any, ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement, TableElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table

from treadle.cli.text import inert

# rich would drop what looks like HTML (the `<T>` of `List<T>`), a `[1]: source` and an image's URL.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["reference", "image"])


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"  # rich would cut a long word short.
            yield table


class MarkdownBlock(Markdown):
    """Markdown in the terminal's own colours, with the address of each link in sight."""

    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        # `Markdown.__init__` is skipped, since it builds a parser for each block.
        self.style, self.justify, self.hyperlinks = "none", "default", False
        self.code_theme = self.inline_code_theme = "ansi_dark"
        self.inline_code_lexer = None
        self.parsed = _PARSER.parse(inert(text))
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # A model means the line breaks that it writes.
                    child.type = "hardbreak"
                child.content = inert(child.content)  # The parser decodes `%1b` and `&#x202e;`.

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """Drop the padding that rich adds, which would be copied, and wrap on a resize."""
        padded: Any = super().__rich_console__(console, options)  # It yields only segments.
        lines = [_trimmed(line) for line in Segment.split_lines(padded)]
        filled = [place for place, line in enumerate(lines) if line] or [0]
        for line in lines[filled[0] : filled[-1] + 1]:
            yield from (*line, Segment.line())


def _trimmed(line: list[Segment]) -> list[Segment]:
    while line and not line[-1].text.strip():
        line.pop()
    return [*line[:-1], Segment(line[-1].text.rstrip(), line[-1].style)] if line else line
