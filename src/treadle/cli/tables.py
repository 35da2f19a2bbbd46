"""Listings: columns for a terminal, tab-separated lines for a pipe, or JSON."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, BinaryIO

import msgspec
from cyclopts import Parameter

from treadle.cli.text import inert, inert_json

AsJson = Annotated[bool, Parameter(help="Print a line of JSON for each.", show_default=False)]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is never broken, so that it can be copied."""
    cells = [[inert(cell).replace("\t", " ").replace("\n", " ") for cell in row] for row in rows]
    if not sys.stdout.isatty():
        sys.stdout.writelines("\t".join(row) + "\n" for row in cells)
        return
    from rich.console import Console  # Slow to import, and a pipe has no use for it.
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="dim")
    for place, heading in enumerate(headings):
        table.add_column(heading, no_wrap=not place, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)


def print_json(value: object, file: BinaryIO | None = None) -> None:
    write_json(msgspec.json.encode(value) + b"\n", file)


def write_json(document: bytes, file: BinaryIO | None = None) -> None:
    file = file or sys.stdout.buffer
    file.write(inert_json(document.decode()).encode())
    file.flush()


def when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
