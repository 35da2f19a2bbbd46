"""Private files, and the locks that the operating system keeps on them."""

import errno
import itertools
import os
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import lock_descriptor, unlock_descriptor

from treadle.concurrency.threads import fork_aware
from treadle.errors import StoreError
from treadle.sessions.store import Claim, superseded
from treadle.sessions.stores.codec import digest
from treadle.sessions.stores.threaded import Append
from treadle.types.data import SessionId

LOCK_SECONDS = 30.0
"""How long to wait for another process to finish one write."""

WINDOWS = os.name == "nt"
DENIAL_SECONDS = 1.0

T = TypeVar("T")
Stamp = tuple[int, int, int]
MISSING = (0, 0, 0)

_BINARY = getattr(os, "O_BINARY", 0)
_epochs = itertools.count(1)


def _past_denials(call: Callable[..., T], *arguments: Any) -> T:
    """Windows denies access to a file that is being removed, and removes none that is open."""
    deadline = time.monotonic() + DENIAL_SECONDS
    while True:
        try:
            return call(*arguments)
        except PermissionError:
            if not WINDOWS or time.monotonic() > deadline:
                raise
        time.sleep(0.005)


def open_private(path: str, flags: int) -> int:
    """Open a file. What `O_CREAT` makes, folders too, is for this user alone."""
    flags |= _BINARY
    try:
        return _past_denials(os.open, path, flags, 0o600)
    except FileNotFoundError:
        if not flags & os.O_CREAT:
            raise
    for folder in reversed(Path(path).parents):
        if not folder.exists():
            folder.mkdir(0o700, exist_ok=True)
            sync_folder(folder.parent)
    return os.open(path, flags, 0o600)


def lock(fd: int, path: str, seconds: float) -> None:
    """Raises `TimeoutError` after `seconds`."""
    deadline, pause = time.monotonic() + seconds, 0.0002
    while not lock_descriptor(fd, blocking=False):
        if time.monotonic() >= deadline:
            cause = f"another process has kept it locked for {seconds:g} s"
            raise TimeoutError(errno.ETIMEDOUT, cause, path)
        time.sleep(pause := min(pause * 2, 0.01))


def open_locked(path: str, flags: int, seconds: float) -> tuple[int, os.stat_result]:
    while True:
        fd = open_private(path, flags)
        try:
            lock(fd, path, seconds)
            stat = os.fstat(fd)
        except BaseException:
            os.close(fd)
            raise
        if stat.st_nlink:
            return fd, stat
        close_locked(fd)  # Its last holder removed it, so this lock keeps nobody out.


def close_locked(fd: int) -> None:
    try:
        unlock_descriptor(fd)  # A subprocess that is just starting shares the descriptor.
    finally:
        os.close(fd)


def remove_locked(fd: int, path: str) -> None:
    if WINDOWS:  # It must be closed first, so it is emptied for whoever waits for the lock.
        try:
            os.ftruncate(fd, 0)
        finally:
            close_locked(fd)
        return _past_denials(os.unlink, path)
    try:
        os.unlink(path)
    finally:
        close_locked(fd)


def stamp(path: str) -> Stamp:
    """Differs once the file has changed."""
    try:
        stat = os.stat(path)
    except FileNotFoundError:
        return MISSING
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def sync(fd: int) -> None:
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        import fcntl

        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:  # Not every file system can do more.
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(fd)


def sync_folder(folder: str | Path) -> None:
    """Make the names in a folder outlast a power cut, where the system offers that."""
    with suppress(OSError):
        fd = os.open(folder, os.O_RDONLY)
        try:
            sync(fd)
        finally:
            os.close(fd)


def write_whole(path: str, data: bytes) -> None:
    """Make a file that has all of its bytes or is not there, also after a power cut."""
    with open(open_private(f"{path}.part", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
        file.write(data)
        file.flush()
        sync(file.fileno())
    os.replace(f"{path}.part", path)
    sync_folder(os.path.dirname(path))


def file_error(path: str, error: Exception) -> StoreError:
    cause = getattr(error, "strerror", None) or error
    return StoreError(
        f"Cannot use {path}: {cause}. Check its path and permissions, that its disk has room, "
        "and that no stopped process holds it."
    )


class FileClaims:
    """Claims as locks on files, which are there only while they are held."""

    def __init__(self, folder: str, store: object) -> None:
        self.folder = folder
        self._held: dict[Claim, tuple[int, str]] = {}
        fork_aware.add(self)
        weakref.finalize(store, self.forked).atexit = False

    def claim(self, session: SessionId) -> Claim | None:
        path = os.path.join(self.folder, digest(session))
        try:
            fd, _ = open_locked(path, os.O_RDWR | os.O_CREAT, 0)
        except TimeoutError:
            return None
        except OSError as error:
            raise file_error(self.folder, error) from error
        claim = Claim(session, next(_epochs))
        self._held[claim] = (fd, path)
        return claim

    def check(self, asked: Append) -> None:
        """A durable append also notices a lock whose file someone has removed."""
        if claim := asked.claim:
            held = self._held.get(claim) if claim.session == asked.session else None
            if not held or (asked.durable and not os.fstat(held[0]).st_nlink):
                raise superseded(asked.session)

    def release(self, claim: Claim) -> None:
        if not (held := self._held.pop(claim, None)):
            return
        fd, path = held
        with suppress(OSError):
            if WINDOWS:  # If it is still open, that is by its next holder, who will remove it.
                close_locked(fd)
                os.unlink(path)
            elif os.fstat(fd).st_nlink:
                remove_locked(fd, path)
            else:  # A file of that name would be another holder's.
                close_locked(fd)

    def forked(self) -> None:
        """Close the files without unlocking them, which in a child leaves the parent's locks."""
        while self._held:
            os.close(self._held.popitem()[1][0])
