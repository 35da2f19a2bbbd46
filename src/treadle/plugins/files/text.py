"""Showing and changing text. Changes work on bytes, so what is not touched stays as it was."""

import re
from codecs import BOM_UTF8
from itertools import islice
from typing import BinaryIO

from treadle.errors import ToolError
from treadle.plugins.files.view import MAX_BYTES, require_size
from treadle.plugins.workspace import HEAD_BYTES

PAGE_CHARS = 25_000  # Under the agent's default cap on a result, which would cut out the middle.
_LINE_CHARS = 2000
_BLOCK = 1 << 20


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:HEAD_BYTES]  # As git judges it.


def require_text(head: bytes, size: int) -> None:
    if is_binary(head):
        raise ToolError(f"It is binary or UTF-16 ({size:,} bytes), not UTF-8 text.")


def shown(line: bytes, limit: int) -> str:
    text = line.decode("utf-8-sig", "replace").removesuffix("\n").removesuffix("\r")
    return text if len(text) <= limit else f"{text[:limit]} [{len(text) - limit:,} more characters]"


def page(file: BinaryIO, size: int, first: int, count: int) -> str:
    """Numbered lines, and where to go on if there are more. Any file takes little memory."""
    if not size:
        return "The file is empty."
    if first < 1 or count < 1:
        raise ToolError("Start at line 1 or later, and read at least one.")
    number = _skip(file, first - 1)
    lines: list[str] = []
    room = PAGE_CHARS
    while len(lines) < count and room >= 0 and (line := file.readline(_BLOCK)):
        number += 1
        lines.append(f"{number}\t{shown(line, _LINE_CHARS if count > 1 else PAGE_CHARS)}")
        if len(line) == _BLOCK and not line.endswith(b"\n") and _skip(file, 1):
            lines[-1] = f"{lines[-1].rpartition(' [')[0]} [The line is over 1 MB.]"
        room -= len(lines[-1]) + 1
    if not lines:
        raise ToolError(f"It has lines 1 to {number}. Start at one of them.")
    if file.tell() < size:
        whole = f"{size:,} bytes" if size > MAX_BYTES else f"{number + _skip(file, size):,} lines"
        lines.append(f"[{whole} in all. Go on with offset={number + 1}.]")
    return "\n".join(lines)


def _skip(file: BinaryIO, wanted: int) -> int:
    """Move past that many lines, or to the end. Returns how many there were."""
    passed, open_line = 0, False
    while passed < wanted and (block := file.read(_BLOCK)):
        if (ends := block.count(b"\n")) >= wanted - passed:
            file.seek(-len(block.split(b"\n", wanted - passed)[-1]), 1)
            return wanted
        passed, open_line = passed + ends, not block.endswith(b"\n")
    return passed + open_line


def rewritten(old: bytes, text: str) -> bytes:
    """New content, with the line ends and byte order mark of the old."""
    if is_binary(old) or not old:
        return _encoded(text)
    if "\ufffd" in text:  # What `shown` puts for a byte that it cannot read.
        _require_utf8(old)
    mark = BOM_UTF8 if old.startswith(BOM_UTF8) else b""
    new = _flat(_encoded(text)).replace(b"\n", _usual_end(old)) if b"\n" in old else _encoded(text)
    return mark + new.removeprefix(mark)


def edited(data: bytes, old_text: str, new_text: str, everywhere: bool) -> tuple[bytes, int]:
    """The new content, and how many places changed. LF and CRLF match each other."""
    flat, old, new = _flat(data), _flat(_encoded(old_text)), _flat(_encoded(new_text))
    if not old or old == new:
        raise ToolError("old_text must not be empty, and new_text must differ from it.")
    if not (old_text + new_text).isascii():
        _require_utf8(data)
    if (first := flat.find(old)) < 0:
        raise ToolError(
            "old_text is not in the file. Read it again, and copy the text exactly, with its "
            "indentation and without line numbers."
        )
    if not everywhere and (second := flat.find(old, first + 1)) >= 0:
        lines = [flat.count(b"\n", 0, place) + 1 for place in (first, second)]
        raise ToolError(
            f"old_text is there more than once, first at lines {lines[0]} and {lines[1]}. "
            "Add text from around it, or set replace_all."
        )
    count, usual = flat.count(old), _usual_end(data)
    require_size(len(flat) + count * (len(new) - len(old)))
    if flat.replace(b"\n", usual) == data:
        return flat.replace(old, new).replace(b"\n", usual), count
    ends = (end[0] for end in re.finditer(rb"\r?\n", data))  # Mixed: each line keeps its own.
    kept = []
    for piece in flat.split(old):
        kept.append(re.sub(b"\n", lambda _: next(ends), piece))
        list(islice(ends, old.count(b"\n")))
    return new.replace(b"\n", usual).join(kept), count


def _require_utf8(data: bytes) -> None:
    try:
        data.decode()
    except UnicodeDecodeError:
        raise ToolError(
            "It is not UTF-8, so this would garble it. Edit only its ASCII, or convert it first."
        ) from None


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ToolError("The text holds half a character (a lone surrogate).") from None


def _flat(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def _usual_end(data: bytes) -> bytes:
    return b"\r\n" if 2 * data.count(b"\r\n") > data.count(b"\n") else b"\n"
