"""One call's view of a workspace: from the path that a model gave to an entry that it may use."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal
from unicodedata import normalize

from treadle.errors import ToolError
from treadle.plugins.workspace import Entry, Gate, reach

MAX_BYTES = 20_000_000
"""The most that is held in memory, to be edited or written."""
Purpose = Literal["read", "change", "create"]
OUTSIDE = "It is outside the workspace, or a link leads out of it."


class View:
    """`root` is the gate's folder, or a session's own that commands see in its place."""

    def __init__(self, root: Path, gate: Gate, *, approval: bool) -> None:
        self.root, self.gate = root, gate
        self._approval = approval

    @contextmanager
    def reach(
        self, path: str, purpose: Purpose = "read"
    ) -> Iterator[tuple[Entry, tuple[str, ...]]]:
        """A path's entry, and its parts from the root. Any failure in the block names the path."""
        try:
            parts = self._parts(path, change=purpose != "read")
            with reach(self.root, parts, create=purpose == "create") as entry:
                yield entry, parts
        except OSError as error:
            raise ToolError(f"{path[:300]}: {error.strerror}.") from error
        except ToolError as error:
            raise ToolError(f"{path[:300]}: {error}") from None

    def _parts(self, path: str, change: bool) -> tuple[str, ...]:
        if len(path) > 4096 or "\0" in path:
            raise ToolError("That is not a valid path.")
        if change and path.endswith(("/", os.sep)):
            raise ToolError("That names a folder. Name a file in it, and the folder is made too.")
        if _is_elsewhere(path, self.root):
            raise ToolError("It is outside the workspace. Give a path from the workspace's root.")
        given = Path(path)
        if given.is_relative_to(self.gate.root):
            given = given.relative_to(self.gate.root)
        try:
            given = self.root.joinpath(*as_spelled(given.parts, self._names))
            real = Path(os.path.realpath(given))
        except (UnicodeError, RecursionError):
            raise ToolError("That is not a valid path.") from None
        if not real.is_relative_to(self.root):
            raise ToolError(OUTSIDE)
        parts = real.relative_to(self.root).parts
        place = "/".join(parts)
        # A person has agreed only to the path that they saw, not to where a link leads.
        approved = self._approval and real == given
        is_judged = parts and (change or self.gate.hides(place))
        if is_judged and (why := self.gate.refusal(place, approved=approved)):
            raise ToolError(why)
        return parts

    def _names(self, parts: Sequence[str]) -> list[str]:
        folder = Path(os.path.realpath(self.root.joinpath(*parts)))
        with suppress(OSError):
            return os.listdir(folder) if folder.is_relative_to(self.root) else []
        return []


def as_spelled(parts: Sequence[str], names: Callable[[Sequence[str]], list[str]]) -> list[str]:
    """A path as the folders spell it, since a model cannot see which of two like forms they use."""
    spelled: list[str] = []
    for part in parts:
        if not re.fullmatch(r"[!-&(-~]*", part) and part not in (there := names(spelled)):
            alike = [name for name in there if _look(name) == _look(part)]
            if alike[1:]:
                raise ToolError(f"Several names look like that: {sorted(alike)!a}. Give one.")
            part = alike[0] if alike else part
        spelled.append(part)
    return spelled


def _look(name: str) -> str:
    return re.sub(r"[^\S\t\n\r]", " ", normalize("NFC", name)).replace("\u2019", "'")


def _is_elsewhere(path: str, root: Path) -> bool:
    """Windows would log in to another machine just to resolve a path on it."""
    is_home = path.startswith(("~/", f"~{os.sep}"))
    return is_home or Path(path).drive.lower() not in ("", root.drive.lower())


def read_all(entry: Entry) -> bytes:
    with entry.file() as (file, size):
        require_size(size)
        return file.read(size)


def require_size(size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise ToolError(
            f"It is too large: {size:,} bytes, and the limit is {limit:,}. "
            "Use a shell command, such as head or sed, if you can."
        )
