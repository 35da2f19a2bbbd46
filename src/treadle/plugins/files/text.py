"""Showing and changing text. Changes work on bytes, so what is not touched stays as it was."""

import re
from codecs import BOM_UTF8
from io import BytesIO
from itertools import islice

from treadle.errors import ToolError
from treadle.plugins.files.workspace import require_size

PAGE_CHARS = 25_000  # Under the agent's default cap on a result, which would cut out the middle.
_LINE_CHARS = 2000


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8000]  # As git judges it.


def require_text(data: bytes) -> bytes:
    if is_binary(data):
        raise ToolError(f"It is binary or UTF-16 ({len(data):,} bytes), not UTF-8 text.")
    return data


def shown(line: bytes, limit: int) -> str:
    text = line.decode("utf-8-sig", "replace").removesuffix("\n").removesuffix("\r")
    return text if len(text) <= limit else f"{text[:limit]} [{len(text) - limit:,} more characters]"


def page(data: bytes, first: int, count: int) -> str:
    """Numbered lines, and where to go on if there are more."""
    if not data:
        return "The file is empty."
    total = data.count(b"\n") + (not data.endswith(b"\n"))
    if not 1 <= first <= total or count < 1:
        raise ToolError(f"It has lines 1 to {total}. Start at one of them, and read at least one.")
    last = min(first + count - 1, total)
    lines, room = [], PAGE_CHARS
    for number, line in enumerate(islice(BytesIO(data), first - 1, last), first):
        lines.append(f"{number}\t{shown(line, _LINE_CHARS if count > 1 else PAGE_CHARS)}")
        room -= len(lines[-1]) + 1
        if room < 0:
            break
    if (following := first + len(lines)) <= total:
        lines.append(f"[{total:,} lines in all. Go on with offset={following}.]")
    return "\n".join(lines)


def rewritten(old: bytes, text: str) -> bytes:
    """New content, with the line ends and byte order mark of the old."""
    if is_binary(old) or not old:
        return _encoded(text)
    mark = BOM_UTF8 if old.startswith(BOM_UTF8) else b""
    new = _flat(_encoded(text)).replace(b"\n", _usual_end(old)) if b"\n" in old else _encoded(text)
    return mark + new.removeprefix(mark)


def edited(data: bytes, old_text: str, new_text: str, everywhere: bool) -> tuple[bytes, int]:
    """The new content, and how many places changed. LF and CRLF match each other."""
    flat, old, new = _flat(data), _flat(_encoded(old_text)), _flat(_encoded(new_text))
    if not old or old == new:
        raise ToolError("old_text must not be empty, and new_text must differ from it.")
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


def _encoded(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ToolError("The text holds half a character (a lone surrogate).") from None


def _flat(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def _usual_end(data: bytes) -> bytes:
    return b"\r\n" if 2 * data.count(b"\r\n") > data.count(b"\n") else b"\n"
