"""Logs as a folder of readable files, one a session."""

import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from filelock import unlock_descriptor

from treadle.concurrency.threads import Job
from treadle.errors import StoreError
from treadle.sessions.store import Claim, Selection, SessionInfo, Store, check_id, missing
from treadle.sessions.stores import files
from treadle.sessions.stores.codec import encode
from treadle.sessions.stores.listing import Listing
from treadle.sessions.stores.logfile import LogFile, Mark, file_name, reading
from treadle.sessions.stores.threaded import Append, Backend, ThreadedStore
from treadle.types.data import SessionId
from treadle.types.events import Event, SessionStarted

THREADS = 8
"""Flushes that wait at the same time share a commit of the file system's journal."""
MAX_UNFLUSHED = 1024


class JsonlStore(ThreadedStore["_Folder"]):
    claims_expire = False

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(folder)
        self.files = (os.path.realpath(folder),)
        shared = _Folder(self.path, files.FileClaims(os.path.join(self.path, ".locks"), self))
        super().__init__(lambda: shared, THREADS)

    def __repr__(self) -> str:
        return f"JsonlStore({self.path!r})"

    @cached_property
    def _rates(self) -> Store:
        from treadle.sessions.stores.sqlite import SqliteStore

        return SqliteStore(os.path.join(self.path, ".rates.db"))

    async def children(self, parent: SessionId) -> list[SessionId]:
        check_id(parent)
        return await self._run(lambda folder: folder.listing.children(parent))

    async def take(self, key: str, limit: int, seconds: float) -> float:
        return await self._rates.take(key, limit, seconds)

    async def aclose(self) -> None:
        await super().aclose()
        if "_rates" in vars(self):
            await self._rates.aclose()


class _Folder(Backend):
    """Shared by all threads. No log stays open between calls."""

    def __init__(self, path: str, claims: files.FileClaims) -> None:
        self._path = path
        self._claims = claims
        self.listing = Listing(path)
        self._unflushed: set[str] = set()
        self._heads: dict[SessionId, tuple[files.Stamp, int]] = {}
        self._left: dict[Claim, Mark] = {}
        """How the holder of each claim left its file."""

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            try:
                job.result = job.work(self)
            except OSError as error:
                raise files.file_error(error.filename or self._path, error) from error

    def _file(self, session: SessionId) -> str:
        return f"{self._path}{os.sep}{file_name(session)}"

    def skim(self, session: SessionId, after: int) -> tuple[list[Event], list[Event]]:
        with suppress(FileNotFoundError), reading(self._file(session)) as log:
            return log.read(after)[1], log.lacking
        return [], []

    def _attached(self, session: SessionId, digest: str = "") -> str:
        """The folder of a session's attachments, or one of them. A digest is never a path."""
        if digest and not digest.isalnum():
            raise missing(session, digest)
        return os.path.join(self._file(session).removesuffix("jsonl") + "files", digest)

    def _attachment(self, session: SessionId, digest: str) -> bytes | None:
        path = Path(self._attached(session, digest))
        return path.read_bytes() if path.is_file() else None

    def _attach(self, session: SessionId, attachments: dict[str, bytes]) -> None:
        """They reach the disk before the lines that name them."""
        for digest, data in attachments.items():
            if not os.path.exists(path := self._attached(session, digest)):
                if not data:
                    raise missing(session, digest)
                files.write_whole(path, data)

    def event(self, session: SessionId, seq: int) -> Event | None:
        with suppress(FileNotFoundError), reading(self._file(session)) as log:
            self._load(session, [event := log.event(seq)])
            return event
        return None

    def append(self, asked: Append) -> list[Event]:
        path, claim = self._file(asked.session), asked.claim
        begins = asked.events and not asked.after
        flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT if begins else 0)
        try:
            fd, stat = files.open_locked(path, flags, files.LOCK_SECONDS)
        except FileNotFoundError:
            if begins:
                raise
            return asked.numbered(0, ())
        try:
            try:
                left = self._left.get(claim) if claim else None
                news = self._add(LogFile(path, fd, stat, left), asked)
            finally:
                unlock_descriptor(fd)  # Others need not wait for the flush.
            if asked.durable:
                self._unflushed.discard(path)
                files.sync(fd)
            else:
                self._unflushed.add(path)
        finally:
            os.close(fd)
        if len(self._unflushed) > MAX_UNFLUSHED:
            self._flush_one()
        return news

    def _add(self, log: LogFile, asked: Append) -> list[Event]:
        self._claims.check(asked)
        head, unseen = log.read(asked.after)
        self._load(asked.session, log.lacking)
        if new := asked.numbered(head, unseen):
            attachments: dict[str, bytes] = {}
            lines = [encode(event, attachments) for event in new]
            self._attach(asked.session, attachments)
            if not head:
                self._make_findable(new[0])
            left = log.write(asked.session, lines, new[-1].seq)
            if asked.claim:
                self._left[asked.claim] = left
        return unseen + new

    def _make_findable(self, first: Event) -> None:
        """Flush a new log's name and, for a sub-agent's, the call that leads to it."""
        files.sync_folder(self._path)
        if type(first) is SessionStarted and first.parent:
            parent = self._file(first.parent)
            if parent in self._unflushed:
                _flush(parent)

    def claim(self, session: SessionId) -> Claim | None:
        return self._claims.claim(session)

    def release(self, claim: Claim) -> None:
        self._left.pop(claim, None)
        self._claims.release(claim)

    def heads(self, sessions: Collection[SessionId]) -> dict[SessionId, int]:
        found: dict[SessionId, tuple[files.Stamp, int]] = {}
        for session in sessions:
            path = self._file(session)
            try:
                stamp = files.stamp(path)
                if (known := self._heads.get(session)) and known[0] == stamp:
                    found[session] = known
                    continue
                with reading(path, 0.005) as log:
                    found[session] = (stamp, log.head())
            except FileNotFoundError:
                found[session] = (files.MISSING, 0)
            except (OSError, StoreError):  # Locked just now, or a fault that its reader reports.
                continue
        self._heads = found
        return {session: head for session, (_, head) in found.items()}

    def sessions(self, wanted: Selection) -> list[SessionInfo]:
        return wanted.of(self.listing.rows())

    def delete(self, session: SessionId, head: int | None) -> bool:
        path = self._file(session)
        with suppress(FileNotFoundError):
            flags = os.O_RDWR if files.WINDOWS else os.O_RDONLY
            fd, stat = files.open_locked(path, flags, files.LOCK_SECONDS)
            with ExitStack() as spared:
                spared.callback(files.close_locked, fd)
                if head is not None and LogFile(path, fd, stat).head() > head:
                    return False
                if os.path.isdir(folder := self._attached(session)):
                    shutil.rmtree(folder)  # First, so that a crash leaves nothing unlisted.
                spared.pop_all()
            files.remove_locked(fd, path)
            files.sync_folder(self._path)
        return True

    def close(self) -> None:
        while self._unflushed:
            self._flush_one()

    def _flush_one(self) -> None:
        with suppress(KeyError):
            _flush(self._unflushed.pop())


def _flush(path: str) -> None:
    with suppress(OSError), open(path, "r+b", buffering=0) as file:
        files.sync(file.fileno())
