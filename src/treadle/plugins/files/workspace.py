"""Access to one folder that stays inside it, even while a command rearranges it.

A path is resolved and checked, and then opened one folder at a time with no link followed. So a
link that is swapped in after the check gives an error. Windows cannot open paths in that way,
and has only the check.
"""

import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from functools import partial
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Self
from unicodedata import normalize

from treadle.errors import ConfigError, ToolError
from treadle.plugins.kit import importable_in

MAX_BYTES = 20_000_000
"""The most that is held in memory, to be edited or written."""
HEAD_BYTES = 8000
_BY_HANDLE = os.open in os.supports_dir_fd
# Opening a FIFO would otherwise wait for a writer.
_READ = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_MODULES = (*all_suffixes(), ".pth")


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

    def read(self) -> bytes:
        with self.file() as (file, size):
            require_size(size)
            return file.read(size)

    def write(self, data: bytes) -> None:
        """Whatever happens, the file is either as it was or wholly new."""
        require_size(len(data))
        if old := self.status():
            _require_file(old)
            if not old.st_mode & stat.S_IWUSR:
                raise ToolError("It is read-only.")
        draft = os.path.join(os.path.dirname(self.name), f".treadle-{secrets.token_hex(8)}")
        opener = partial(os.open, mode=0o600 if old else 0o666, dir_fd=self.folder)
        try:
            with open(draft, "xb", opener=opener) as file:
                file.write(data)
                file.flush()
                if sys.platform != "win32" and old:
                    with suppress(PermissionError):
                        os.fchown(file.fileno(), old.st_uid, old.st_gid)
                    os.fchmod(file.fileno(), old.st_mode & 0o777)  # New code gets no setuid.
                os.fsync(file.fileno())
            os.replace(draft, self.name, src_dir_fd=self.folder, dst_dir_fd=self.folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft, dir_fd=self.folder)
            raise
        if self.folder is not None:
            with suppress(OSError):  # Some file systems cannot sync a folder.
                os.fsync(self.folder)


class Folder(NamedTuple):
    handle: int | None
    path: str

    def entry(self, name: str) -> Entry:
        return Entry(self.handle, os.path.join(self.path, name))

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path if self.handle is None else self.handle))


class Workspace:
    _hidden: frozenset[str] = frozenset()

    def __init__(self, folder: str | os.PathLike[str], *, guard_imports: bool) -> None:
        self._guard_imports = guard_imports
        self.root = Path(folder).expanduser().resolve()
        if not self.root.is_dir():
            raise ConfigError(f"Files: there is no folder {self.root}. Create the workspace first.")
        self._own_code = [
            path
            for prefix in (sys.prefix, sys.base_prefix)
            for part in ("bin", "lib", "Scripts", "pyvenv.cfg")
            if self.root in (path := Path(prefix, part).resolve()).parents
        ]

    def hiding(self, paths: Iterable[str]) -> Self:
        """The same, less those of these files and folders that lie in it."""
        view = copy(self)
        inside = (it for it in map(Path, paths) if _within(it, self.root))
        depth = len(self.root.parts)
        view._hidden = frozenset(_folded("/".join(it.parts[depth:])) for it in inside)
        return view

    def hides(self, place: str) -> bool:
        return bool(self._hidden) and _folded(place) in self._hidden

    @contextmanager
    def reach(
        self, path: str, purpose: Literal["read", "change", "create"] = "read"
    ) -> Iterator[tuple[Entry, tuple[str, ...]]]:
        """A path's entry, and its parts from the root. Any failure in the block names the path."""
        try:
            parts = self._parts(path, change=purpose != "read")
            with ExitStack() as handles:
                entry = Entry(None, str(self.root))
                for depth, part in enumerate(parts):
                    if purpose == "create" and depth:
                        with suppress(FileExistsError):
                            os.mkdir(entry.name, dir_fd=entry.folder)
                    entry = handles.enter_context(entry.opened()).entry(part)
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
        try:
            real = Path(os.path.realpath(self.root / path))
        except (UnicodeError, RecursionError):
            raise ToolError("That is not a valid path.") from None
        if not real.is_relative_to(self.root):
            raise ToolError("It is outside the workspace, or a link leads out of it.")
        parts = real.relative_to(self.root).parts
        if self._hidden and any(self.hides("/".join(parts[:end])) for end in range(len(parts) + 1)):
            raise ToolError("It belongs to the agent's store of sessions, which tools cannot use.")
        if change:
            self._require_inert(real)
        return parts

    def _require_inert(self, path: Path) -> None:
        """Refuse what would be run outside any sandbox, with nobody asked."""
        # Windows drops the dots and spaces that end a name.
        names = [_folded(part).rstrip(". ") for part in path.relative_to(self.root).parts]
        if ".git" in names:
            raise ToolError("Git's own files cannot be changed, because git runs what they name.")
        if any(_within(path, folder) for folder in self._own_code):
            raise ToolError("The Python that runs this agent cannot be changed.")
        is_module = self._guard_imports and names and names[-1].endswith(_MODULES)
        if is_module and any(_within(path, folder) for folder in importable_in(self.root)):
            raise ToolError(
                "This agent's own program imports from there, so Python files cannot be changed. "
                "The user can give Files another workspace, or approval=True."
            )


def _is_elsewhere(path: str, root: Path) -> bool:
    """Windows would log in to another machine just to resolve a path on it."""
    is_home = path.startswith(("~/", f"~{os.sep}"))
    return is_home or Path(path).drive.lower() not in ("", root.drive.lower())


def _within(path: Path, folder: Path) -> bool:
    return Path(_folded(str(path))).is_relative_to(_folded(str(folder)))


def _folded(name: str) -> str:
    """Equal for the names that macOS or Windows takes for the same."""
    return normalize("NFC", name.casefold())


def require_size(size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise ToolError(
            f"It is too large: {size:,} bytes, and the limit is {limit:,}. "
            "Use a shell command, such as head or sed, if you can."
        )


def _require_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a link, pipe, socket or device"
        raise ToolError(f"It is {kind}, not a file.")
