"""Access to a folder that stays inside it, even while a command rearranges it.

A path is opened one folder at a time with no link followed. So a link that is swapped in after a
check gives an error. Windows cannot open paths in that way, and has only the check.
"""

import os
import secrets
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from treadle.errors import ToolError

HEAD_BYTES = 8000
DRAFT = ".treadle-draft-"
"""How the name of a file begins while it is being written."""
_BY_HANDLE = os.open in os.supports_dir_fd
# Opening a FIFO would otherwise wait for a writer.
_READ = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


class Entry(NamedTuple):
    """A name in an open folder or, with no `folder`, a whole path."""

    folder: int | None
    name: str

    @contextmanager
    def opened(self) -> Iterator["Folder"]:
        if sys.platform == "win32" or not _BY_HANDLE:
            yield Folder(None, self.name)
            return
        handle = os.open(self.name, _READ | os.O_DIRECTORY, dir_fd=self.folder)
        try:
            yield Folder(handle, "")
        finally:
            os.close(handle)

    def status(self) -> os.stat_result | None:
        try:
            return os.stat(self.name, dir_fd=self.folder, follow_symlinks=False)
        except FileNotFoundError:
            return None

    @contextmanager
    def file(self) -> Iterator[tuple[BinaryIO, int]]:
        """Open for reading, with its size."""
        with open(
            self.name, "rb", opener=lambda name, _: os.open(name, _READ, dir_fd=self.folder)
        ) as file:
            status = os.fstat(file.fileno())
            _require_file(status)
            yield file, status.st_size

    def target(self) -> str:
        """Where a link leads."""
        return os.readlink(self.name, dir_fd=self.folder)

    def write(self, data: bytes) -> None:
        """Whatever happens, the file is either as it was or wholly new."""
        if old := self.status():
            _require_file(old)
            if not old.st_mode & stat.S_IWUSR:
                raise ToolError("It is read-only.")
        with self.replacement(old.st_mode if old else None) as file:
            file.write(data)
        if self.folder is not None:
            with suppress(OSError):  # Some file systems cannot sync a folder.
                os.fsync(self.folder)

    @contextmanager
    def replacement(self, mode: int | None, *, durable: bool = True) -> Iterator[BinaryIO]:
        """A file that takes this one's place, and its owner, if the block ends well."""
        opener = partial(os.open, mode=0o666 if mode is None else 0o600, dir_fd=self.folder)
        with self._draft() as draft, open(draft, "xb", opener=opener) as file:
            yield file
            file.flush()
            if sys.platform != "win32" and mode is not None:
                if old := self.status():
                    with suppress(PermissionError):
                        os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), mode & 0o777)  # New code gets no setuid.
            if durable:
                os.fsync(file.fileno())

    def link_to(self, target: str) -> None:
        with self._draft() as draft:
            os.symlink(target, draft, dir_fd=self.folder)

    @contextmanager
    def _draft(self) -> Iterator[str]:
        draft = os.path.join(os.path.dirname(self.name), DRAFT + secrets.token_hex(8))
        try:
            yield draft
            os.replace(draft, self.name, src_dir_fd=self.folder, dst_dir_fd=self.folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=self.folder)
            raise


class Folder(NamedTuple):
    handle: int | None
    path: str

    def entry(self, name: str) -> Entry:
        return Entry(self.handle, os.path.join(self.path, name))

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path if self.handle is None else self.handle))


@contextmanager
def reach(root: Path, parts: Sequence[str], *, create: bool = False) -> Iterator[Entry]:
    """The entry at those parts from a root. With `create`, the folders on the way are made."""
    with ExitStack() as handles:
        entry = Entry(None, str(root))
        for depth, part in enumerate(parts):
            if create and depth:
                with suppress(FileExistsError):
                    os.mkdir(entry.name, dir_fd=entry.folder)
            entry = handles.enter_context(entry.opened()).entry(part)
        yield entry


def _require_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a link, pipe, socket or device"
        raise ToolError(f"It is {kind}, not a file.")
