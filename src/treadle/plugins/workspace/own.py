"""The workspace of one session or principal: its files, and how they differ from the seed."""

import difflib
import os
import secrets
import shutil
import stat
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path

from treadle.errors import ToolError
from treadle.plugins.kit import call_maybe_async, remove_tree
from treadle.plugins.workspace.entries import Entry, reach
from treadle.plugins.workspace.gate import Gate
from treadle.plugins.workspace.mirror import Mirror

_UNCOMPARED = (".git", "__pycache__", "site-packages")
_MAX_DEPTH = 200


class OwnFolder:
    """What `Workspace.of` gives. It is made when a tool first uses it."""

    def __init__(self, home: Path, gate: Callable[[Path], Gate]) -> None:
        self.home = home
        """All that is kept of it."""
        self.path = home / "files"
        """Its files. They are the model's work, so run nothing there, not even git."""
        self._gate = gate

    async def changes(self) -> dict[str, bytes | None]:
        """Each file that differs from the seed as it was, with its content or `None` if removed.

        It leaves out links, whatever git, Python or Treadle would run unasked, and whatever would
        replace one of your private files.
        """
        found = await call_maybe_async(lambda: list(self._differences()))
        return {place: new for place, _, new in found}

    async def diff(self) -> str:
        """Those changes as a unified diff, which `git apply` takes. Binary files are only named."""
        text: str = await call_maybe_async(
            lambda: "".join(_patch(*it) for it in self._differences())
        )
        return text

    async def remove(self) -> None:
        """Delete it for good. If it is used again, it starts from the seed."""
        await call_maybe_async(remove_tree, self.home)

    def seed(self, gate: Gate, limit: int) -> None:
        """Make it, whole or not at all. Of two processes at once, one wins."""
        self.home.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft = self.home.with_name(f".{self.home.name}-{secrets.token_hex(4)}")
        try:
            draft.mkdir(0o700)
            (draft / "files").mkdir()
            Mirror(gate.root, draft / "files", lambda: gate, limit, watched=False).sync("in")
            skipped = shutil.ignore_patterns(*_UNCOMPARED)
            shutil.copytree(draft / "files", draft / "seed", symlinks=True, ignore=skipped)
            draft.rename(self.home)
        except OSError as error:
            if not self.path.exists():
                raise ToolError(f"The workspace could not be made: {error.strerror}.") from error
        finally:
            remove_tree(draft)

    def _differences(self) -> Iterator[tuple[str, bytes | None, bytes | None]]:
        if not self.path.exists():
            return
        gate, trees = self._gate(self.path), (self.home / "seed", self.path)
        before, after = (dict(_files(Entry(None, str(tree)), "")) for tree in trees)
        for place in sorted(before.keys() | after.keys()):
            if before.get(place) == after.get(place) or gate.refusal(place):
                continue
            # The model never saw the user's private file, so its own must not replace that.
            if place in before or not gate.has_private(place):
                old = _read(trees[0], place) if place in before else None
                new = _read(trees[1], place) if place in after else None
                if old != new:
                    yield place, old, new


def _files(entry: Entry, prefix: str) -> Iterator[tuple[str, tuple[int, int]]]:
    with entry.opened() as folder:
        for name in folder.names():
            if name in _UNCOMPARED or not (status := folder.entry(name).status()):
                continue
            if stat.S_ISREG(status.st_mode):
                yield prefix + name, (status.st_size, status.st_mtime_ns)
            elif stat.S_ISDIR(status.st_mode) and prefix.count("/") < _MAX_DEPTH:
                yield from _files(folder.entry(name), f"{prefix}{name}/")


def _read(root: Path, place: str) -> bytes:
    with reach(root, place.split("/")) as entry, entry.file() as (file, size):
        return file.read(size)


def _patch(place: str, old: bytes | None, new: bytes | None) -> str:
    names = [_quoted(f"{side}/{place}") for side in "ab"]
    header = f"diff --git {names[0]} {names[1]}\n"
    if old is None or new is None:
        header += f"{'new' if old is None else 'deleted'} file mode 100644\n"
        names[new is None] = "/dev/null"
    if not (_is_text(old) and _is_text(new)):
        return f"{header}Binary files {names[0]} and {names[1]} differ\n"
    before, after = ([it.decode() for it in BytesIO(side or b"")] for side in (old, new))
    lines = difflib.unified_diff(before, after, names[0], names[1])
    return header + "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def _is_text(data: bytes | None) -> bool:
    return not data or (b"\0" not in data and data.decode(errors="replace").encode() == data)


def _quoted(name: str) -> str:
    """As git writes a name, so that none can pass for a line of the diff."""
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}"
        for byte in os.fsencode(name)
    )
    return name if escaped == name and " " not in name else f'"{escaped}"'
