"""A copy of the user's folder that holds nothing secret, and whose changes come back by the gate.

For each place it remembers how both sides last looked, so it can tell which side has changed.
"""

import os
import posixpath
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from treadle.errors import ToolError
from treadle.plugins.workspace.entries import HEAD_BYTES, Entry, Folder, reach
from treadle.plugins.workspace.gate import OWN, Change, Gate
from treadle.plugins.workspace.history import History
from treadle.plugins.workspace.watch import Watch

Direction = Literal["in", "both", "reset"]
"""`in` leaves the copy's own changes for later, and `reset` throws them away."""

_MAX_DEPTH = 200
_KINDS: dict[int, Change] = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "folder"}
_FOLDER = (stat.S_IFDIR, 0, 0, 0, 0)
Stamp = tuple[int, int, int, int, int] | None


class _Seen(NamedTuple):
    real: Stamp = None
    copy: Stamp = None
    apart: bool = False
    """The copy's is not the user's version, so it must never replace that."""


class _Side:
    """One of the two trees. It keeps the last folder open, since the next place is mostly in it."""

    def __init__(self, root: Path, watched: bool) -> None:
        self.root = root
        self.watch = Watch(root) if watched else None
        self._handles = ExitStack()
        self._open: tuple[str, Folder] | None = None

    def entry(self, place: str, *, create: bool = False) -> Entry:
        folder, _, name = place.rpartition("/")
        return self._folder(folder, create).entry(name)

    def status(self, place: str) -> os.stat_result | None:
        try:
            return self.entry(place).status()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, place: str) -> list[str]:
        folder = self._folder(place, False)
        if self.watch:
            self.watch.add(place, folder)
        return folder.names()

    def close(self) -> None:
        self._open = None
        self._handles.close()

    def _folder(self, place: str, create: bool) -> Folder:
        if not self._open or self._open[0] != place:
            self.close()
            parts = [*place.split("/"), "_"] if place else ["_"]
            entry = self._handles.enter_context(reach(self.root, parts, create=create))
            self._open = place, Folder(entry.folder, os.path.dirname(entry.name))
        return self._open[1]


class Mirror:
    """Call it from one thread at a time.

    Args:
        root: The user's folder.
        copy: An empty folder.
        gate: Makes the gate for one round.
        limit: The most bytes that one round may copy.
        watched: It will be brought up to date many times.
    """

    def __init__(
        self, root: Path, copy: Path, gate: Callable[[], Gate], limit: int, *, watched: bool = True
    ) -> None:
        self._real, self._copy = _Side(root, watched), _Side(copy, watched)
        self._new_gate, self._limit = gate, limit
        self._seen: dict[str, dict[str, _Seen]] = {}
        self._histories: dict[str, History] = {}
        """By the folder of objects that each looks after in the copy."""
        self._due = {""}
        self._judged: tuple[object, object] = (None, None)
        """What was hidden, and what was secret, when all was last looked at."""
        self.pinned: tuple[str, ...] = ()
        """Folders of the copy that are mounted in sandboxes, and so must stay."""

    def sync(self, direction: Direction) -> dict[str, str]:
        """Bring both sides up to date. Returns the places that could not come back, and why."""
        self._gate, self._direction, self._room = self._new_gate(), direction, self._limit
        self._held: dict[str, str] = {}
        self._updated: set[History] = set()
        self._linked = False
        self._gone: list[str] = []
        due = self._real.watch.changes() if self._real.watch else set()
        judged = self._gate.hidden, self._gate.secrets if due | self._due else self._judged[1]
        self._rejudging, self._judged = judged != self._judged, judged
        if self._copy.watch and direction != "in":
            due |= self._copy.watch.changes()
        due, self._due = due | self._due, {""}  # If this round fails, the next looks at all.
        try:
            for place in [""] if "" in due or self._rejudging else sorted(due):
                if due.isdisjoint(_above(place)):
                    self._visit(place)
            if self._linked:  # A file that has two names is announced under only one.
                self._visit("")
            self._settle_the_gone()
        except BaseException:
            self._judged = None, None
            raise
        finally:
            self._real.close()
            self._copy.close()
        self._due = set()
        return self._held

    def _visit(self, place: str) -> None:
        if not place:
            return self._visit_below("", True, True)
        if self._gate.is_git_object(place):
            return None
        seen = self._last_seen(place)
        # What is closed to us is left out. What has just been moved, the next round hears of.
        with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
            real, copy = self._both(place)
            # A folder is made before what it holds, and removed after.
            is_new = _stamp(real) == _FOLDER != seen.real or _stamp(copy) == _FOLDER != seen.copy
            if is_new:
                self._settle(place, real, copy, seen)
                real, copy = self._both(place)
            if _FOLDER in (_stamp(real), _stamp(copy)) or place in self._seen:
                self._visit_below(place, _stamp(real) == _FOLDER, _stamp(copy) == _FOLDER)
            if real and seen.copy and not copy:
                self._gone.append(place)
            elif not is_new:
                if _stamp(real) == _FOLDER != _stamp(copy) and copy:  # It must be emptied first.
                    self._settle_the_gone()
                self._settle(place, real, copy, seen)

    def _settle_the_gone(self) -> None:
        """Removals come last, so that a crash cannot leave a moved file in neither place."""
        gone, self._gone = self._gone, []
        for place in gone:
            with suppress(PermissionError, FileNotFoundError, NotADirectoryError):
                self._settle(place, *self._both(place), self._last_seen(place))

    def _last_seen(self, place: str) -> _Seen:
        folder, _, name = place.rpartition("/")
        return self._seen.get(folder, {}).get(name, _Seen())

    def _both(self, place: str) -> tuple[os.stat_result | None, os.stat_result | None]:
        real = None if self._gate.hides(place) else self._real.status(place)
        return real, self._copy.status(place)

    def _visit_below(self, place: str, in_real: bool, in_copy: bool) -> None:
        if place in self._histories:
            return
        if place.count("/") >= _MAX_DEPTH:
            self._held[place] = f"Folders nest more than {_MAX_DEPTH} deep."
            return
        names = set(self._seen.get(place, ()))
        names.update(self._real.names(place) if in_real else ())
        try:
            names.update(self._copy.names(place) if in_copy else ())
        except PermissionError as error:
            self._held[place] = f"{error.strerror}."
            return
        for name in sorted(names):
            self._visit(f"{place}/{name}" if place else name)

    def _settle(
        self, place: str, real: os.stat_result | None, copy: os.stat_result | None, seen: _Seen
    ) -> None:
        now = _Seen(_stamp(real), _stamp(copy), seen.apart)
        ours, theirs = now.copy != seen.copy, now.real != seen.real
        if ours and self._direction == "in":
            return
        if now.real == now.copy:  # Both are folders, or both are gone.
            now = now._replace(apart=False)
        elif ours and self._direction == "both" and not theirs:
            landed = self._land(place, real, copy, seen.apart)
            stamp = _stamp(self._real.status(place)) if landed else now.real
            now = _Seen(stamp, now.copy, seen.apart and not landed)
        elif ours or theirs or (self._rejudging and real and self._is_misjudged(place, real, now)):
            if ours and self._direction == "both":
                self._held[place] = "It was changed from outside meanwhile, and that version stays."
            shown = self._show(place, real, copy)
            now = _Seen(now.real, _stamp(self._copy.status(place)), not shown)
        folder, _, name = place.rpartition("/")
        if now.real or now.copy:
            self._seen.setdefault(folder, {})[name] = now
        else:
            self._seen.get(folder, {}).pop(name, None)
            self._seen.pop(place, None)

    def _is_misjudged(self, place: str, real: os.stat_result, now: _Seen) -> bool:
        """Whether a link has made a file private since it was copied, or no longer does."""
        is_aliased = not self._gate.private.names(place) and self._gate.is_private(place, real)
        return stat.S_ISREG(real.st_mode) and (is_aliased or not now.copy)

    def _show(self, place: str, real: os.stat_result | None, copy: os.stat_result | None) -> bool:
        """Make the copy's like the user's, or leave it out. Returns whether it is like it."""
        kind = _kind(real)
        if copy and (kind == "folder") != (_kind(copy) == "folder"):
            is_history = self._histories.pop(place, None)
            if (real or is_history) and _kind(copy) == "folder" and place not in self.pinned:
                entry = self._copy.entry(place)
                shutil.rmtree(entry.name, ignore_errors=True, dir_fd=entry.folder)
            self._clear(place)
        if real and (content := self._rewritten(place)) is not None:
            with self._copy.entry(place, create=True).replacement(0o644) as file:
                file.write(content)
            return False
        may_show = kind and (kind == "folder" or place not in self.pinned)
        if real and may_show and not self._gate.is_shut(place):
            with suppress(PermissionError, ToolError):
                if kind != "file" or not self._is_secret(place, real):
                    self._transfer(place, real, self._real, self._copy)
                    return True
        self._clear(place)
        return not real

    def _is_secret(self, place: str, real: os.stat_result) -> bool:
        with self._real.entry(place).file() as (file, _):
            return self._gate.is_private(place, real, file.read(HEAD_BYTES))

    def _rewritten(self, place: str) -> bytes | None:
        """What stands for one of git's files. Any change among those may bring new objects."""
        folder = next(filter(self._gate.is_git_folder, (*_above(place), "")), None)
        objects = posixpath.join(folder or "", "objects")
        # A linked worktree's folder has no objects of its own.
        if folder is None or not (self._real.root / objects).is_dir():
            return None
        if not (history := self._histories.get(objects)):
            history = self._histories[objects] = History(self._real.root, self._copy.root, folder)
        if history not in self._updated:
            self._updated.add(history)
            history.update(self._gate)
        name = place.removeprefix(f"{folder}/")
        return history.rewritten(name, self._gate) if self._gate.private.patterns else None

    def _clear(self, place: str) -> None:
        """Take an entry out of the copy. A folder that holds a command's files stays."""
        if place not in self.pinned and (status := self._copy.status(place)):
            _remove(self._copy.entry(place), status)

    def _land(
        self, place: str, real: os.stat_result | None, copy: os.stat_result | None, apart: bool
    ) -> bool:
        """Make the user's like the copy's, if the gate allows it."""
        kind, (folder, _, name) = _kind(copy), place.rpartition("/")
        is_index = name == "index" and self._gate.is_git_folder(folder)  # Reading refreshes it.
        # A cache can pass for any source, and pipes and sockets mean nothing elsewhere.
        is_cache = "__pycache__" in place.split("/") or is_index
        if (copy and (is_cache or not kind)) or (not copy and (not real or apart)):
            return False
        if why := self._refusal(place, real, copy, apart):
            self._held[place] = why
            return False
        try:
            if real and (not copy or (kind == "folder") != (_kind(real) == "folder")):
                _remove(self._real.entry(place), real)
            if copy:
                self._linked |= kind == "file" and copy.st_nlink > 1
                self._transfer(place, copy, self._copy, self._real)
        except (OSError, ToolError) as error:
            self._held[place] = f"{getattr(error, 'strerror', error)}".rstrip(".") + "."
            return False
        return True

    def _refusal(
        self, place: str, real: os.stat_result | None, copy: os.stat_result | None, apart: bool
    ) -> str:
        for kind in (_kind(copy), _kind(real)):
            if kind and (why := self._gate.refusal(place, kind)):
                return why
        if apart and real:
            return "The user's file of that name is private, or is not the one that commands see."
        if _kind(copy) == "link":
            root = self._real.root
            target = os.path.realpath((root / place).parent / self._copy.entry(place).target())
            if not Path(target).is_relative_to(root):
                return "It is a link that leads out of the workspace."
            if self._gate.hides(Path(target).relative_to(root).as_posix()):
                return OWN
        return ""

    def _transfer(self, place: str, status: os.stat_result, source: _Side, to: _Side) -> None:
        entry, kind = to.entry(place, create=True), _kind(status)
        if kind == "folder":
            with suppress(FileExistsError):
                os.mkdir(entry.name, status.st_mode & 0o777 | 0o700, dir_fd=entry.folder)
        elif kind == "link":
            entry.link_to(source.entry(place).target())
        else:
            self._room -= status.st_size
            if self._room < 0:
                raise OSError(0, f"More than {self._limit:,} bytes would have to be copied")
            durable = to is self._real and entry.status() is not None
            with (
                source.entry(place).file() as (old, size),
                entry.replacement(status.st_mode, durable=durable) as new,
            ):
                _pour(old, new, min(size, status.st_size))
                if os.utime in os.supports_fd:  # Build tools go by the times.
                    os.utime(new.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))


def size_of(folder: Path, limit: float) -> int:
    """The bytes that a folder holds, counted no further than just past `limit`."""
    size, waiting = 0, [str(folder)]
    while waiting and size <= limit:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                with suppress(OSError):  # An empty file takes room too.
                    size += max(entry.stat(follow_symlinks=False).st_size, 512)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)
    return size


def _pour(old: BinaryIO, new: BinaryIO, size: int) -> None:
    """No more than `size`, though a job may be adding to the file."""
    while block := old.read(min(size, 1 << 20)):
        size -= len(block)
        if block[0] or block.count(0) < len(block):
            new.write(block)
        else:  # A sparse file must not grow to its full size.
            new.truncate(new.seek(len(block), os.SEEK_CUR))
    new.flush()


def _remove(entry: Entry, status: os.stat_result) -> None:
    """A folder that is not empty stays, since it holds what the other side never saw."""
    if stat.S_ISDIR(status.st_mode):
        with suppress(OSError):
            os.rmdir(entry.name, dir_fd=entry.folder)
    else:
        os.unlink(entry.name, dir_fd=entry.folder)


def _above(place: str) -> Iterator[str]:
    while place := place.rpartition("/")[0]:
        yield place


def _kind(status: os.stat_result | None) -> Change | None:
    return _KINDS.get(stat.S_IFMT(status.st_mode)) if status else None


def _stamp(status: os.stat_result | None) -> Stamp:
    if not status or stat.S_ISDIR(status.st_mode):
        return _FOLDER if status else None
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
