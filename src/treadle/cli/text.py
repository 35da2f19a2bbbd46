"""Text from models, tools and logs, made fit for a terminal, and listings of it."""

import json
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO

import msgspec
from cyclopts import Parameter

from treadle.types import Content, Pending, Text
from treadle.types.events import NO_TIME_OUT

if TYPE_CHECKING:
    from treadle.tools import Tool

# Control characters, lone surrogates, and the marks that reorder or hide what is around them.
_UNSAFE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\U000e0000-\U000e001f]"
)
# Fillers and variation selectors, which Python counts as printable.
_BLANK = re.compile("[\u034f\u115f\u1160\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


def inert(text: str) -> str:
    """The text, with an escape for each character that could command a terminal."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def visible(line: str) -> str:
    """The line, with an escape for each character that is invisible or passes for a space."""
    if line.isprintable() and not _BLANK.search(line):
        return line
    return "".join(c if c.isprintable() and not _BLANK.match(c) else ascii(c)[1:-1] for c in line)


def one_line(text: str, width: int) -> str:
    line = inert(" ".join(text[: width * 4].split()))
    return line if len(line) <= width and len(text) <= width * 4 else f"{line[: width - 1]}…"


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def call_line(name: str, arguments: dict[str, Any] | None) -> str:
    if arguments is None:
        return f"{name}(…)"
    return f"{name}({', '.join(f'{key}={as_json(value)}' for key, value in arguments.items())})"


def content_text(content: Iterable[Content]) -> str:
    return "\n".join(it.text if isinstance(it, Text) else f"[{it.label}]" for it in content)


def tool_list(tools: "Iterable[Tool]") -> str:
    lines = []
    for tool in tools:
        schema = tool.spec.parameters
        required = schema.get("required", ())
        names = [name if name in required else f"[{name}]" for name in schema.get("properties", ())]
        asks = "  needs approval" if tool.approval is True else "  may need approval"
        lines.append(f"{tool.name}({', '.join(names)}){asks if tool.approval else ''}")
        if summary := tool.description.strip().partition("\n")[0]:
            lines.append(f"    {one_line(summary, 160)}")
    return "\n".join(lines) or "There are no tools."


def quoted(*words: str) -> str:
    """The words as they would be typed into this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


AsJson = Annotated[bool, Parameter(help="Print a line of JSON for each.", show_default=False)]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Columns for a terminal, tabs for a pipe. The first is never broken, so it can be copied."""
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
    """It is made inert, since an encoder escapes only the first 32 control characters."""
    file = file or sys.stdout.buffer
    file.write(_UNSAFE.sub(lambda it: json.dumps(it[0]).strip('"'), document.decode()).encode())
    file.flush()


def waiting_line(request: Pending, store_flag: str) -> str:
    """What a turn waits for, and the command that gives it that."""
    limited = request.expires_at - request.asked_at < NO_TIME_OUT
    until = f" until {when(request.expires_at)}" if limited else ""
    match request.kind:
        case "timer":
            return f"Waiting{until}. {request.reason}".strip()
        case "signal":
            words = quoted(request.session, request.arguments["name"])
            # With no payload the command sends null, which is right for a signal with no type.
            schema = request.arguments["schema"]
            words += " PAYLOAD" * bool(schema)
            shape = f"\nPAYLOAD has the schema {as_json(schema)}" * bool(schema)
            command = f"treadle sessions signal {words}{store_flag}{shape}"
            return f"{request.reason}\nWaiting for a signal{until}: {command}".lstrip()
        case "outcome":
            words = quoted(request.session, request.call_id)
            return f"Waiting for an outcome: treadle sessions resolve {words} RESULT{store_flag}"
        case "approval":
            keep = f"\nOr: treadle approvals keep {request.id}{store_flag}" * bool(request.replaces)
            return f"Waiting: treadle approvals approve {request.id}{store_flag}{keep}"
    return f"Waiting: treadle approvals answer {request.id} ANSWER{store_flag}"


def when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
