"""Logs as a folder of readable files, one a session."""

import logging
import os
import re
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property

from filelock import unlock_descriptor

from treadle.errors import StoreError
from treadle.sessions.store import Claim, SessionInfo, Store, deleted, numbered
from treadle.sessions.stores import files
from treadle.sessions.stores.codec import digest
from treadle.sessions.stores.logfile import LogFile
from treadle.sessions.stores.memory import selected
from treadle.sessions.stores.threaded import POLL_SECONDS, Backend, Poller, ThreadedStore, Watched
from treadle.sessions.stores.threads import Job, Pool, Ticker
from treadle.types.events import Event
from treadle.types.ids import SessionId

THREADS = 8
"""Flushes that wait at the same time share a commit of the file system's journal."""
MAX_UNFLUSHED = 1024

# Lower case only, since some file systems ignore case; and none of the names of Windows's devices.
_PLAIN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,99}")

logger = logging.getLogger("treadle")

Stamp = tuple[int, int, int]


def file_name(session: str) -> str:
    if _PLAIN.fullmatch(session):
        return f"{session}.jsonl"
    hint = "-".join(re.findall("[a-z0-9]+", session.lower()))[:40] or "session"
    return f"{hint}~{digest(session)}.jsonl"


class JsonlStore(ThreadedStore["_Folder"]):
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(folder)
        self.files = (os.path.realpath(folder),)
        self._folder = shared = _Folder(self.path)
        weakref.finalize(self, shared.claims.forget).atexit = False
        watched = Watched()
        super().__init__(
            Pool(lambda: shared, THREADS),
            watched,
            Ticker(lambda: Poller(shared, watched), POLL_SECONDS, watched.any),
        )

    def __repr__(self) -> str:
        return f"JsonlStore({self.path!r})"

    @cached_property
    def _rates(self) -> Store:
        from treadle.sessions.stores.sqlite import SqliteStore

        return SqliteStore(os.path.join(self.path, ".rates.db"))

    async def children(self, parents: Sequence[SessionId]) -> list[SessionInfo]:
        wanted, rows = set(parents), await self._run(_Folder.rows)
        return [info for info in rows if info.parent in wanted]

    async def take(self, key: str, limit: int, seconds: float) -> float:
        return await self._rates.take(key, limit, seconds)

    async def aclose(self) -> None:
        await super().aclose()
        if "_rates" in vars(self):
            await self._rates.aclose()

    def _forked(self) -> None:
        super()._forked()
        self._folder.claims.forget()


class _Folder(Backend):
    """Shared by all threads. No file stays open, and nothing is assumed of one between calls."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.claims = files.FileClaims()
        self._unflushed: set[str] = set()
        self._index: dict[str, tuple[Stamp, SessionInfo | None]] = {}
        self._heads: dict[SessionId, tuple[Stamp, int]] = {}

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            try:
                job.result = job.work(self)
            except OSError as error:
                raise files.file_error(error.filename or self._path, error) from error

    def _file(self, session: SessionId) -> str:
        return f"{self._path}{os.sep}{file_name(session)}"

    @contextmanager
    def _reading(self, path: str, seconds: float | None = None) -> Iterator[LogFile]:
        seconds = files.LOCK_SECONDS if seconds is None else seconds
        fd, stat = files.open_locked(path, os.O_RDONLY, seconds)
        try:
            yield LogFile(path, fd, stat.st_size)
        finally:
            files.close_locked(fd)

    def read(self, session: SessionId, after: int) -> list[Event]:
        with suppress(FileNotFoundError), self._reading(self._file(session)) as log:
            return log.read(after)[1]
        return []

    def append(
        self,
        session: SessionId,
        events: Sequence[Event],
        after: int,
        claim: Claim | None,
        exclusive: bool,
        durable: bool,
    ) -> list[Event]:
        path = self._file(session)
        flags = os.O_RDWR | (os.O_CREAT if events and not after else 0)
        try:
            fd, stat = files.open_locked(path, flags, files.LOCK_SECONDS)
        except FileNotFoundError:
            if after:
                raise deleted(session) from None
            if events:
                raise
            return []
        try:
            try:
                if claim:
                    self.claims.check(session, claim, closely=durable)
                log = LogFile(path, fd, stat.st_size)
                head, unseen = log.read(after)
                if head < after:
                    raise deleted(session)
                if new := numbered(events, unseen, after, exclusive) if events else []:
                    if log.session is None:  # So that any log's name is already on the disk.
                        files.sync_folder(self._path)
                    log.write(session, new)
            finally:
                unlock_descriptor(fd)  # Others need not wait for the flush.
            if durable:
                self._unflushed.discard(path)
                files.sync(fd)
            else:
                self._unflushed.add(path)
        finally:
            os.close(fd)
        if len(self._unflushed) > MAX_UNFLUSHED:
            self._flush_one()
        return unseen + new

    def claim(self, session: SessionId) -> Claim | None:
        return self.claims.claim(os.path.join(self._path, ".locks"), session)

    def release(self, claim: Claim) -> None:
        self.claims.release(claim)

    def heads(self, sessions: Collection[SessionId]) -> dict[SessionId, int]:
        found: dict[SessionId, tuple[Stamp, int]] = {}
        for session in sessions:
            path = self._file(session)
            try:
                stamp = _stamp(path)
                if (known := self._heads.get(session)) and known[0] == stamp:
                    found[session] = known
                    continue
                with self._reading(path, 0.005) as log:
                    last = next(log.newest_first(), None)
                found[session] = (stamp, last.seq if last else 0)
            except FileNotFoundError:
                found[session] = ((0, 0, 0), 0)
            except (OSError, StoreError):  # Locked just now, or a fault that its reader reports.
                continue
        self._heads = found
        return {session: head for session, (_, head) in found.items()}

    def sessions(
        self,
        owner: str | None,
        parent: SessionId | None,
        waiting: bool,
        before: float | None,
        limit: int | None,
    ) -> list[SessionInfo]:
        return selected(self.rows(), owner, parent, waiting, before)[:limit]

    def rows(self) -> list[SessionInfo]:
        index = {}
        try:
            names = [name for name in os.listdir(self._path) if name.endswith(".jsonl")]
        except FileNotFoundError:
            return []
        for name in names:
            with suppress(FileNotFoundError):
                stamp, known = _stamp(os.path.join(self._path, name)), self._index.get(name)
                index[name] = known if known and known[0] == stamp else (stamp, self._info(name))
        self._index = index
        return [info for _, info in index.values() if info and info.seq]

    def _info(self, name: str) -> SessionInfo | None:
        try:
            with self._reading(os.path.join(self._path, name)) as log:
                if log.session is None:
                    return None
                for session in (log.session, SessionId(name.removesuffix(".jsonl"))):
                    if file_name(session) == name:  # The second is a copy under a plain name.
                        return log.info(session)
            raise StoreError(f"Name {name} with lower-case letters, digits, '-' and '_' only.")
        except (StoreError, IsADirectoryError) as error:  # One bad file must not hide the rest.
            logger.warning("A file is left out of the sessions in %s. %s", self._path, error)
            return None

    def delete(self, session: SessionId) -> None:
        path = self._file(session)
        with suppress(FileNotFoundError):
            fd, _ = files.open_locked(path, os.O_RDONLY, files.LOCK_SECONDS)
            files.remove_locked(fd, path)
            files.sync_folder(self._path)

    def close(self) -> None:
        while self._unflushed:
            self._flush_one()

    def _flush_one(self) -> None:
        with suppress(KeyError, OSError), open(self._unflushed.pop(), "r+b", buffering=0) as file:
            files.sync(file.fileno())


def _stamp(path: str) -> Stamp:
    stat = os.stat(path)
    return stat.st_ino, stat.st_size, stat.st_mtime_ns
