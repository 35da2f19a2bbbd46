"""Listing and searching.

Patterns come from the model and from the workspace, so they run on RE2, in linear time. One that
backtracked in `re` would hold the interpreter's lock, and stop every session in the process.
"""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Generator, Iterable, Iterator
from typing import Any, BinaryIO

import re2  # type: ignore[import-untyped]

from treadle.errors import ToolError
from treadle.plugins.files.text import PAGE_CHARS, is_binary, shown
from treadle.plugins.files.view import MAX_BYTES, View
from treadle.plugins.files.walk import MAX_PATTERN_CHARS, Deadline, Found, Incomplete, walk
from treadle.plugins.workspace import HEAD_BYTES

_MAX_RESULTS = 500
_MATCH_CHARS = 300
_BLOCK = 1 << 22


def listing(view: View, path: str, glob: str) -> str:
    def line(found: Found) -> str:
        about = f"{found.size:,} bytes" if found.kind == "file" else found.kind
        return found.path if found.kind == "folder" else f"{found.path} ({about})"

    return _report(map(line, walk(view, path, glob, deep=bool(glob)))) or "No files."


def matches(view: View, pattern: str, path: str, glob: str, ignore_case: bool) -> str:
    regex, deadline = _compiled(pattern, ignore_case), Deadline()
    skipped: dict[str, list[str]] = {}

    def search(found: Found) -> Generator[str, None, str]:
        """Returns why it was not searched, if that is worth saying."""
        if found.kind != "file":
            return "unreadable" if found.kind == "unreadable" else ""
        if view.gate.is_private(found.path, found.entry.status()):
            return "private"
        if found.size > MAX_BYTES and not found.named:
            return f"over {MAX_BYTES:,} bytes (give one as the path)"
        try:
            with found.entry.file() as (file, _):
                head = file.read(HEAD_BYTES)
                if view.gate.private.finds_key(found.path, head):
                    return "private"
                if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
                    return "UTF-16"
                if not is_binary(head):
                    file.seek(len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0)
                    for number, line in _matching_lines(regex, file, deadline):
                        yield f"{found.path}:{number}:{line}"
        except (OSError, ToolError):
            return "unreadable"
        return ""

    def lines() -> Iterator[str]:
        for found in walk(view, path, glob, deep=True):
            if why := (yield from search(found)):
                skipped.setdefault(why, []).append(found.path)

    report = _report(lines()) or "No matches."
    for why, paths in skipped.items():
        more = ", and more" if paths[10:] else ""
        report += f"\n[Not searched, being {why}: {', '.join(paths[:10])}{more}]"
    return report


def _report(lines: Iterable[str]) -> str:
    kept: list[str] = []
    room = PAGE_CHARS
    try:
        for line in lines:
            if len(kept) == _MAX_RESULTS or room < 0:
                raise Incomplete("There are more")
            kept.append(line)
            room -= len(line) + 1
    except Incomplete as why:
        kept.append(f"[{why}. Narrow the path, the glob or the pattern.]")
    return "\n".join(kept)


def _compiled(pattern: str, ignore_case: bool) -> Any:
    if not 0 < len(pattern) <= MAX_PATTERN_CHARS:
        raise ToolError(f"A pattern has 1 to {MAX_PATTERN_CHARS} characters.")
    options = re2.Options()
    options.case_sensitive, options.never_nl, options.never_capture = not ignore_case, True, True
    options.log_errors = False
    try:
        return re2.compile(f"(?m){pattern}".encode(errors="replace"), options)
    except re2.error as error:
        raise ToolError(
            f"The pattern is not valid: {shown(error.args[0], 200)}. Escape brackets with a "
            "backslash. There is no look-around, and no back reference."
        ) from None


def _matching_lines(regex: Any, file: BinaryIO, deadline: Deadline) -> Iterator[tuple[int, str]]:
    number = 1
    while block := file.read(_BLOCK) + file.readline(MAX_BYTES):
        deadline.check()
        block = block.replace(b"\r\n", b"\n")
        at = counted = 0
        while at < len(block) and (match := regex.search(block, at)):
            start = block.rfind(b"\n", 0, match.start()) + 1
            if start == len(block):
                break
            number, counted = number + block.count(b"\n", counted, start), start
            at = block.find(b"\n", match.end()) + 1 or len(block) + 1
            yield number, _excerpt(block[start : at - 1], match.start() - start)
        number += block.count(b"\n", counted)


def _excerpt(line: bytes, match: int) -> str:
    """The part of a long line that has the match in it."""
    before = line[:match].decode(errors="replace")
    if len(before) < _MATCH_CHARS * 2 // 3:
        return shown(line, _MATCH_CHARS)
    lead = before[-_MATCH_CHARS // 3 :]
    skipped = len(before) - len(lead)
    return f"[{skipped:,} characters] {shown(lead.encode() + line[match:], _MATCH_CHARS)}"
