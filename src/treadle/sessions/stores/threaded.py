"""A `Store` made of blocking code. Each call is one hop to a thread."""

import asyncio
import weakref
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any, Generic, TypeVar

from treadle.concurrency.tasks import uninterrupted
from treadle.concurrency.threads import Job, Pool, Ticker, Worker, fork_aware, join
from treadle.errors import StoreError
from treadle.sessions import checkpoint
from treadle.sessions.attachments import media_within, put_data
from treadle.sessions.effects import checkpoint_id
from treadle.sessions.store import (
    Channel,
    Checkpoint,
    Claim,
    Selection,
    SessionInfo,
    Store,
    check_id,
    deleted,
    missing,
    numbered,
)
from treadle.types.data import Data, SessionId
from treadle.types.events import Event

POLL_SECONDS = 0.05

T = TypeVar("T")


class Append(Data, frozen=True):
    """The arguments of `Store.append`."""

    session: SessionId
    events: Sequence[Event]
    after: int
    claim: Claim | None
    exclusive: bool
    durable: bool

    def numbered(self, head: int, unseen: Sequence[Event]) -> list[Event]:
        """What to write to a log that ends at `head`."""
        if head < self.after:
            raise deleted(self.session)
        return numbered(self.events, unseen, self.after, self.exclusive)


class Backend(Worker, ABC):
    """One thread's access to the data, by the methods of `Store`. `run` raises `StoreError`."""

    @abstractmethod
    def skim(self, session: SessionId, after: int) -> tuple[list[Event], list[Event]]: ...

    def read(self, session: SessionId, after: int) -> list[Event]:
        events, lacking = self.skim(session, after)
        self._load(session, lacking)
        return events

    @abstractmethod
    def _attachment(self, session: SessionId, digest: str) -> bytes | None: ...

    def attachment(self, session: SessionId, digest: str) -> bytes:
        data = self._attachment(session, digest)
        if data is None or sha256(data).hexdigest() != digest:
            raise missing(session, digest)
        return data

    def _load(self, session: SessionId, events: Sequence[Event | None]) -> None:
        for media in media_within(*events) if events else ():
            if media.stored:
                put_data(media, self.attachment(session, media.stored[0]))

    @abstractmethod
    def event(self, session: SessionId, seq: int) -> Event | None: ...

    @abstractmethod
    def append(self, asked: Append) -> list[Event]: ...

    @abstractmethod
    def claim(self, session: SessionId) -> Claim | None: ...

    @abstractmethod
    def release(self, claim: Claim) -> None: ...

    @abstractmethod
    def heads(self, sessions: Collection[SessionId]) -> dict[SessionId, int]:
        """The last number of each log. One that cannot be told now is left out."""

    @abstractmethod
    def sessions(self, wanted: Selection) -> list[SessionInfo]: ...

    @abstractmethod
    def delete(self, session: SessionId, head: int | None) -> bool: ...


B = TypeVar("B", bound=Backend)


class Watched(dict[object, tuple[SessionId, Channel]]):
    """An entry for each watch on a channel. A background thread looks after these alone."""

    def channels(self) -> dict[SessionId, Channel]:
        return dict(self.copy().values())

    def poll(self, heads: Callable[[Collection[SessionId]], dict[SessionId, int]]) -> None:
        """Tell watchers of what other processes have appended."""
        channels = self.channels()
        known = {session: channel.head for session, channel in channels.items()}
        for session, head in heads(known).items() if known else ():
            channel = channels[session]
            if head < known[session]:  # It was deleted.
                channel.segments.clear()
                channel.head = head
                channel.grew(head)
            elif head > channel.head:
                channel.grew(head)


class _SharedChannel(Channel):
    __slots__ = ("_session", "_store")

    def __init__(self, store: "ThreadedStore[Any]", session: SessionId) -> None:
        super().__init__()
        self._store = store
        self._session = session

    @contextmanager
    def watch(self, wake: Callable[[], None], *, live: bool = False) -> Iterator[None]:
        self._store.watched[key := object()] = (self._session, self)
        try:
            with super().watch(wake, live=live):
                self._store.wake()
                yield
        finally:
            self._store.watched.pop(key, None)


class ThreadedStore(Store, Generic[B]):
    def __init__(self, backend: Callable[[], B], threads: int, *, batch: int = 1) -> None:
        """No thread may refer to the store, so that a dropped one is cleaned up."""
        super().__init__()
        self.watched = Watched()
        self._pool = Pool(backend, threads, batch=batch)
        self._tickers = self._background(backend, self.watched)
        for pool in (self._pool, *self._tickers):
            weakref.finalize(self, pool.stop).atexit = False
        fork_aware.add(self)

    def _background(self, backend: Callable[[], B], watched: Watched) -> list[Ticker]:
        return [
            Ticker(backend, lambda it: watched.poll(it.heads), POLL_SECONDS, lambda: bool(watched))
        ]

    def wake(self) -> None:
        for ticker in self._tickers:
            ticker.wake()

    def channel(self, session: SessionId) -> Channel:
        channel = self.channels.get(session)
        return channel or self.channels.setdefault(session, _SharedChannel(self, session))

    async def read(self, session: SessionId, after: int = 0) -> list[Event]:
        check_id(session)
        return await self._run(lambda backend: backend.read(session, max(after, 0)))

    async def skim(self, session: SessionId, after: int = 0) -> tuple[list[Event], list[Event]]:
        check_id(session)
        return await self._run(lambda backend: backend.skim(session, max(after, 0)))

    async def read_from_checkpoint(
        self, session: SessionId
    ) -> tuple[Checkpoint | None, list[Event], list[Event]]:
        def work(backend: B) -> tuple[Checkpoint | None, list[Event], list[Event]]:
            found = checkpoint.restore(self, session, backend.event)
            return found, *backend.skim(session, found.state.seq if found else 0)

        check_id(session)
        return await self._run(work)

    async def save_checkpoint(self, session: SessionId) -> None:
        await checkpoint.save(self, session)

    async def attachment(self, session: SessionId, digest: str) -> bytes:
        return await self._run(lambda backend: backend.attachment(session, digest))

    async def event(self, session: SessionId, seq: int) -> Event | None:
        check_id(session)
        return await self._run(lambda backend: backend.event(session, seq))

    async def append(
        self,
        session: SessionId,
        events: Sequence[Event],
        *,
        after: int,
        claim: Claim | None = None,
        exclusive: bool = False,
        durable: bool = False,
    ) -> list[Event]:
        check_id(session)
        asked = Append(session, events, after, claim, exclusive, durable)
        return await self._run(lambda backend: backend.append(asked), writes=True, durable=durable)

    async def claim(self, session: SessionId) -> Claim | None:
        check_id(session)
        job = Job(lambda backend: backend.claim(session), writes=True)
        try:
            claim: Claim | None = await self._pool.run(job)
        except asyncio.CancelledError:
            if job.result:
                await self.release(job.result)
            raise
        self.wake()
        return claim

    async def release(self, claim: Claim) -> None:
        with suppress(StoreError):
            await self._run(lambda backend: backend.release(claim), writes=True)

    async def sessions(
        self,
        *,
        owner: str | None = None,
        parent: SessionId | None = None,
        waiting: bool = False,
        before: float | None = None,
        limit: int | None = None,
    ) -> list[SessionInfo]:
        return await self.select(Selection(owner, parent, waiting, before, limit))

    async def select(self, wanted: Selection) -> list[SessionInfo]:
        return await self._run(lambda backend: backend.sessions(wanted))

    async def delete(self, session: SessionId, head: int | None = None) -> bool:
        def work(backend: B) -> bool:
            _drop_checkpoint(backend, session)  # First, so that a crash leaves none behind.
            gone = backend.delete(session, head)
            _drop_checkpoint(backend, session)  # One may have been saved meanwhile.
            return gone

        check_id(session)
        return await self._run(work, writes=True, durable=True)

    async def aclose(self) -> None:
        """Claims and watchers are kept, since others may share the store."""
        leaving = []
        for pool in (self._pool, *self._tickers):
            with pool.lock:
                leaving += pool.stop()
        self.wake()
        if leaving:
            await uninterrupted(asyncio.to_thread(join, leaving, 60))

    def _run(
        self, work: Callable[[B], T], *, writes: bool = False, durable: bool = False
    ) -> Awaitable[T]:
        return self._pool.run(Job(work, writes, durable))

    def forked(self) -> None:
        """In a forked child, let go of what belongs to the parent."""
        self.watched.clear()
        self.channels.clear()


def _drop_checkpoint(backend: Backend, session: SessionId) -> None:
    record = checkpoint_id(session)
    with suppress(StoreError):  # A damaged one is deleted too.
        if not backend.event(record, 1):
            return
    backend.delete(record, None)
