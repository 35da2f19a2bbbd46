"""Listing and searching.

Patterns come from the model and from the workspace, so they run on RE2, in linear time. One that
backtracked in `re` would hold the interpreter's lock, and stop every session in the process.
"""

import stat
import time
from codecs import BOM_UTF8
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

import re2  # type: ignore[import-untyped]
from pathspec import GitIgnoreSpec

from treadle.errors import ToolError
from treadle.plugins.files.private import Private
from treadle.plugins.files.text import PAGE_CHARS, is_binary, shown
from treadle.plugins.files.workspace import HEAD_BYTES, MAX_BYTES, Entry, Folder, Workspace

_MAX_RESULTS, _MAX_DEPTH, _MAX_SECONDS = 500, 100, 30
_MAX_PATTERN_CHARS, _MAX_IGNORE_BYTES = 2000, 100_000
_MATCH_CHARS = 300
_BLOCK = 1 << 22

Ignores = tuple[tuple[str, GitIgnoreSpec], ...]
"""Each .gitignore with the path of its folder, innermost first."""


class Found(NamedTuple):
    path: str
    entry: Entry
    mode: int
    size: int
    named: bool = False
    """It is the very file that was asked for."""


class _Incomplete(Exception):
    pass


def listing(workspace: Workspace, path: str, glob: str) -> str:
    def lines() -> Iterator[str]:
        for found in _walk(workspace, path, glob, deep=bool(glob)):
            if stat.S_ISREG(found.mode):
                yield f"{found.path} ({found.size:,} bytes)"
            elif stat.S_ISDIR(found.mode):
                yield found.path
            else:
                yield f"{found.path} ({'link' if stat.S_ISLNK(found.mode) else 'special file'})"

    return _report(lines()) or "No files."


def matches(
    workspace: Workspace, private: Private, pattern: str, path: str, glob: str, ignore_case: bool
) -> str:
    regex, deadline = _compiled(pattern, ignore_case), time.monotonic() + _MAX_SECONDS
    skipped: dict[str, list[str]] = {}

    def search(found: Found) -> Generator[str, None, str]:
        """Returns why it was not searched, if that is worth saying."""
        if private.names(found.path):
            return "private"
        if found.size > MAX_BYTES and not found.named:
            return f"over {MAX_BYTES:,} bytes (give one as the path)"
        try:
            with found.entry.file() as (file, _):
                if private.holds_key(head := file.read(HEAD_BYTES)):
                    return "private"
                if not is_binary(head):
                    file.seek(len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0)
                    for number, line in _matching_lines(regex, file, deadline):
                        yield f"{found.path}:{number}:{shown(line, _MATCH_CHARS)}"
        except (OSError, ToolError):
            return "unreadable"
        return ""

    def lines() -> Iterator[str]:
        for found in _walk(workspace, path, glob, deep=True):
            if stat.S_ISREG(found.mode) and (why := (yield from search(found))):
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
                raise _Incomplete("There are more")
            kept.append(line)
            room -= len(line) + 1
    except _Incomplete as why:
        kept.append(f"[{why}. Narrow the path, the glob or the pattern.]")
    return "\n".join(kept)


def _compiled(pattern: str, ignore_case: bool) -> Any:
    if not 0 < len(pattern) <= _MAX_PATTERN_CHARS:
        raise ToolError(f"A pattern has 1 to {_MAX_PATTERN_CHARS} characters.")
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


def _matching_lines(regex: Any, file: BinaryIO, deadline: float) -> Iterator[tuple[int, bytes]]:
    number = 1
    while block := file.read(_BLOCK) + file.readline(MAX_BYTES):
        _require_time(deadline)
        block = block.replace(b"\r\n", b"\n")
        at = counted = 0
        while at < len(block) and (match := regex.search(block, at)):
            start = block.rfind(b"\n", 0, match.start()) + 1
            if start == len(block):
                break
            number, counted = number + block.count(b"\n", counted, start), start
            at = block.find(b"\n", match.end()) + 1 or len(block) + 1
            yield number, block[start : at - 1]
        number += block.count(b"\n", counted)


def _require_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise _Incomplete(f"Stopped after {_MAX_SECONDS} s")


def _walk(workspace: Workspace, path: str, glob: str, *, deep: bool) -> Iterator[Found]:
    """What is at a path, in order. It follows no link, and enters nothing that git ignores."""
    wanted = _glob(glob)
    deadline = time.monotonic() + _MAX_SECONDS

    def below(entry: Entry, prefix: str, ignores: Ignores) -> Iterator[Found]:
        if prefix.count("/") > _MAX_DEPTH:
            raise _Incomplete(f"Folders nest more than {_MAX_DEPTH} deep")
        with entry.opened() as folder:
            ignores = _with_own(ignores, folder, prefix) if deep else ()
            for name in folder.names():
                _require_time(deadline)
                child = folder.entry(name)
                if workspace.hides(prefix + name) or not (status := child.status()):
                    continue
                is_folder = stat.S_ISDIR(status.st_mode)
                place = prefix + name + "/" * is_folder
                if deep and (name == ".git" or _ignored(ignores, place)):
                    continue
                if deep and is_folder:
                    with suppress(OSError):  # It is closed to us, or has just gone.
                        yield from below(child, place, ignores)
                elif not wanted or any(map(wanted.match_file, _spellings(place, start))):
                    yield Found(place, child, status.st_mode, status.st_size)

    with workspace.reach(path) as (top, parts):
        status = top.status()
        if status and not stat.S_ISDIR(status.st_mode):
            yield Found("/".join(parts), top, status.st_mode, status.st_size, named=True)
            return
        start = "".join(f"{part}/" for part in parts)
        yield from below(top, start, _inherited(workspace, parts) if deep else ())


def _spellings(place: str, start: str) -> set[str]:
    """A glob may be meant from the root, or from the folder that is searched."""
    return {_plain(place), _plain(place.removeprefix(start))}


def _inherited(workspace: Workspace, parts: tuple[str, ...]) -> Ignores:
    """The rules of the folders above one. They are void if they hide that very folder."""
    ignores: Ignores = ()
    prefix = ""
    for part in parts:
        with workspace.reach(prefix) as (entry, _), entry.opened() as folder:
            ignores = _with_own(ignores, folder, prefix)
        prefix += f"{part}/"
    return () if _ignored(ignores, prefix) else ignores


def _with_own(ignores: Ignores, folder: Folder, prefix: str) -> Ignores:
    with suppress(OSError, ToolError, ValueError, re2.error):  # Then nothing more is hidden.
        if len(data := folder.entry(".gitignore").read()) <= _MAX_IGNORE_BYTES:
            lines = data.decode("utf-8-sig", "replace").splitlines()
            return ((prefix, GitIgnoreSpec.from_lines(lines, backend="re2")), *ignores)
    return ignores


def _ignored(ignores: Ignores, place: str) -> bool:
    for prefix, rules in ignores:
        if (verdict := rules.check_file(_plain(place[len(prefix) :])).include) is not None:
            return verdict
    return False


def _glob(glob: str) -> GitIgnoreSpec | None:
    if not glob:
        return None
    with suppress(ValueError, re2.error):
        if len(glob) <= _MAX_PATTERN_CHARS:
            before, brace, rest = _plain(glob).removeprefix("./").partition("{")
            choices, closed, after = rest.partition("}")
            lines = [before + choice + after for choice in choices.split(",")] if closed else []
            return GitIgnoreSpec.from_lines(lines or [before + brace + rest], backend="re2")
    raise ToolError("The glob is not valid. Write it like *.py, src/**/*.ts or *.{c,h}.")


def _plain(name: str) -> str:
    """RE2 takes only whole characters, and a file's name may be any bytes."""
    return name.encode(errors="replace").decode()
