"""The files below a folder, less those that git ignores or a glob leaves out."""

import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

import re2  # type: ignore[import-untyped]
from pathspec import GitIgnoreSpec

from treadle.errors import ToolError
from treadle.plugins.files.view import View, read_all
from treadle.plugins.workspace import Entry, Folder

MAX_PATTERN_CHARS = 2000
_MAX_DEPTH, _MAX_SECONDS, _MAX_CHOICES, _MAX_IGNORE_BYTES = 100, 30, 200, 100_000
_JUNCTION = 0xA0000003  # Windows calls this kind of link a folder.

Ignores = tuple[tuple[str, GitIgnoreSpec], ...]
"""Each .gitignore with the path of its folder, innermost first."""


class Found(NamedTuple):
    path: str
    entry: Entry
    kind: str
    """`file`, `folder`, `link`, `special file` or `unreadable`."""
    size: int
    named: bool = False
    """It is the very file that was asked for."""


class Incomplete(Exception):
    pass


class Deadline:
    def __init__(self) -> None:
        self._at = time.monotonic() + _MAX_SECONDS

    def check(self) -> None:
        if time.monotonic() > self._at:
            raise Incomplete(f"Stopped after {_MAX_SECONDS} s")


def walk(view: View, path: str, glob: str, *, deep: bool) -> Iterator[Found]:
    """What is at a path, in order. It follows no link, and enters nothing that git ignores."""
    wanted, deadline = _glob(glob) if glob else None, Deadline()

    def below(entry: Entry, prefix: str, ignores: Ignores) -> Iterator[Found]:
        if prefix.count("/") > _MAX_DEPTH:
            raise Incomplete(f"Folders nest more than {_MAX_DEPTH} deep")
        with entry.opened() as folder:
            names = folder.names()
            if deep and ".gitignore" in names:
                ignores = _with_own(ignores, folder, prefix)
            for name in names:
                deadline.check()
                child = folder.entry(name)
                if view.gate.hides(prefix + name) or not (status := child.status()):
                    continue
                kind = _kind(status)
                place = prefix + name + "/" * (kind == "folder")
                if deep and (name == ".git" or _ignored(ignores, place)):
                    continue
                if deep and kind == "folder":
                    try:
                        yield from below(child, place, ignores)
                    except OSError:
                        yield Found(place, child, "unreadable", 0)
                # A glob may be meant from the root, or from the folder that is searched.
                elif not wanted or wanted({place, place.removeprefix(start)}):
                    yield Found(place, child, kind, status.st_size)

    with view.reach(path) as (top, parts):
        if (status := top.status()) and (kind := _kind(status)) != "folder":
            yield Found("/".join(parts), top, kind, status.st_size, named=True)
            return
        start = "".join(f"{part}/" for part in parts)
        yield from below(top, start, _inherited(view, parts) if deep else ())


def _kind(status: os.stat_result) -> str:
    if stat.S_ISREG(status.st_mode):
        return "file"
    if stat.S_ISLNK(status.st_mode) or getattr(status, "st_reparse_tag", 0) == _JUNCTION:
        return "link"
    return "folder" if stat.S_ISDIR(status.st_mode) else "special file"


def _inherited(view: View, parts: tuple[str, ...]) -> Ignores:
    """The rules of the folders above one. They are void if they hide that very folder."""
    ignores: Ignores = ()
    prefix = ""
    for part in parts:
        with view.reach(prefix) as (entry, _), entry.opened() as folder:
            ignores = _with_own(ignores, folder, prefix)
        prefix += f"{part}/"
    return () if _ignored(ignores, prefix) else ignores


def _with_own(ignores: Ignores, folder: Folder, prefix: str) -> Ignores:
    with suppress(OSError, ToolError, ValueError, re.error, re2.error):  # Then it hides nothing.
        if len(data := read_all(folder.entry(".gitignore"))) <= _MAX_IGNORE_BYTES:
            lines = data.decode("utf-8-sig", "replace").splitlines()
            return ((prefix, GitIgnoreSpec.from_lines(lines, backend="re2")), *ignores)
    return ignores


def _ignored(ignores: Ignores, place: str) -> bool:
    for prefix, rules in ignores:
        if (verdict := rules.check_file(_plain(place[len(prefix) :])).include) is not None:
            return verdict
    return False


def _glob(glob: str) -> Callable[[set[str]], bool]:
    """Whether a file with these spellings is wanted."""
    pieces = re.split(r"\{([^{}]*)\}", _plain(glob).removeprefix("!").removeprefix("./"))
    choices = [re.split(", ?", it) if odd % 2 else [it] for odd, it in enumerate(pieces)]
    lines = ["".join(line) for line in islice(product(*choices), _MAX_CHOICES + 1)]
    with suppress(ValueError, re.error, re2.error):
        if len(glob) <= MAX_PATTERN_CHARS and len(lines) <= _MAX_CHOICES:
            spec = GitIgnoreSpec.from_lines(lines, backend="re2")
            return lambda names: any(map(spec.match_file, map(_plain, names))) != (glob[0] == "!")
    raise ToolError("The glob is not valid. Write it like *.py, src/**/*.ts or *.{c,h}.")


def _plain(name: str) -> str:
    """RE2 takes only whole characters, and a file's name may be any bytes."""
    return name.encode(errors="replace").decode()
