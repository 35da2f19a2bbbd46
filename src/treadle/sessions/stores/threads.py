"""The threads on which a store waits for its disk or network.

They start on demand and leave when idle, so a store that is never closed holds nothing for long.
"""

import asyncio
import atexit
import logging
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from threading import Lock, Thread, current_thread
from typing import Any, Generic, Literal, Protocol, TypeVar
from weakref import WeakSet

IDLE_SECONDS = 10.0
MAX_BATCH = 256

logger = logging.getLogger("treadle")


class Job:
    __slots__ = ("done", "durable", "error", "queued_at", "result", "work", "writes")

    def __init__(self, work: Callable[[Any], Any], writes: bool, durable: bool = False) -> None:
        self.work = work
        self.writes = writes
        self.durable = durable
        self.queued_at = time.monotonic()
        self.result: Any = None
        self.error: Exception | None = None
        self.done: asyncio.Future[None] = _Insistent() if writes else asyncio.Future()


class _Insistent(asyncio.Future[None]):
    """A task whose future refuses a cancel is cancelled as soon as the future is done."""

    def cancel(self, msg: Any = None) -> bool:
        return False


class Resource(Protocol):
    """What one thread keeps open. It opens on first use, not when it is made."""

    def close(self) -> None: ...


class Runner(Resource, Protocol):
    def run(self, jobs: Sequence[Job]) -> None:
        """Give each job its result or error. If this raises, they all fail."""


class Chore(Resource, Protocol):
    def tick(self) -> None: ...


R = TypeVar("R", bound=Resource)
Inbox = SimpleQueue[Job | Literal["wake", "stop"]]


class _Threads(ABC, Generic[R]):
    def __init__(self, resource: Callable[[], R]) -> None:
        self._resource = resource
        self.lock = Lock()
        self._inbox: Inbox = SimpleQueue()
        self._threads: set[Thread] = set()
        with _pausing:
            _everyone.add(self)

    def stop(self) -> list[Thread]:
        """Have the threads finish their work and leave. Later work starts new ones.

        The caller holds `lock`, unless it is the last to have any use for them.
        """
        inbox, self._inbox = self._inbox, SimpleQueue()
        leaving, self._threads = self._threads, set()
        inbox.put("stop")
        return list(leaving)

    def _start(self) -> None:
        def serve(inbox: Inbox) -> None:
            with closing(self._resource()) as resource:
                self._serve(inbox, resource)

        thread = Thread(target=serve, args=(self._inbox,), name="treadle-store", daemon=True)
        thread.start()
        self._threads.add(thread)

    def _next(self, inbox: Inbox) -> Job | Literal["wake", "stop"]:
        while True:
            try:
                return inbox.get(timeout=IDLE_SECONDS)
            except Empty:
                if self._may_leave(inbox):
                    return "stop"

    def _may_leave(self, inbox: Inbox) -> bool:
        if not self.lock.acquire(blocking=False):  # Whoever holds it has work for us, or a stop.
            return False
        if idle := inbox.empty():
            self._threads.discard(current_thread())
        self.lock.release()
        return idle

    @abstractmethod
    def _serve(self, inbox: Inbox, resource: R) -> None: ...


class Pool(_Threads[Runner]):
    """Runs jobs on up to `size` threads. With `batch`, a lone thread takes all that wait."""

    def __init__(self, runner: Callable[[], Runner], size: int, *, batch: bool = False) -> None:
        super().__init__(runner)
        self._size = size
        self._batch = MAX_BATCH if batch else 1
        self._unfinished: set[Job] = set()

    async def run(self, job: Job) -> Any:
        with self.lock:
            if len(self._threads) < min(self._size, len(self._unfinished) + 1):
                self._start()
            self._unfinished.add(job)
            self._inbox.put(job)
        await job.done
        if job.error:
            raise job.error
        return job.result

    def _serve(self, inbox: Inbox, resource: Runner) -> None:
        while self._serve_batch(inbox, resource):
            pass
        if inbox is not self._inbox:
            inbox.put("stop")  # For the next thread.

    def _serve_batch(self, inbox: Inbox, runner: Runner) -> bool:
        jobs: list[Job] = []
        taken = self._next(inbox)
        while isinstance(taken, Job):
            jobs.append(taken)
            if len(jobs) == self._batch or inbox.empty():
                break
            taken = inbox.get()
        try:
            runner.run(jobs)
        except Exception as error:
            for job in jobs:
                job.error = error
        self._unfinished.difference_update(jobs)
        by_loop: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for job in jobs:
            by_loop.setdefault(job.done.get_loop(), []).append(job.done)
        for loop, futures in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(_finish, futures)
        return taken != "stop"


def _finish(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class Ticker(_Threads[Chore]):
    """Repeats a chore on a thread of its own, for as long as it is `wanted`."""

    def __init__(
        self, chore: Callable[[], Chore], seconds: float, wanted: Callable[[], bool]
    ) -> None:
        super().__init__(chore)
        self._seconds = seconds
        self._wanted = wanted
        self._ticking: Inbox | None = None
        """The inbox of the thread that is at it."""

    def wake(self) -> None:
        """Call this whenever the chore may have become wanted."""
        if self._ticking is not self._inbox and self._wanted():
            with self.lock:
                if not self._threads:
                    self._start()
                self._ticking = self._inbox
                self._inbox.put("wake")

    def _serve(self, inbox: Inbox, resource: Chore) -> None:
        while self._next(inbox) != "stop":
            while True:
                with suppress(Empty):
                    if inbox.get(timeout=self._seconds) == "stop":
                        return
                try:
                    resource.tick()
                except Exception:  # The next tick tries again, and callers meet the fault too.
                    logger.debug("A store's background work failed.", exc_info=True)
                self._ticking = None  # First, so that a wake from here on is not missed.
                if not self._wanted():
                    break
                self._ticking = inbox


def join(threads: Iterable[Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


_everyone: WeakSet[_Threads[Any]] = WeakSet()
_paused: list[_Threads[Any]] = []
_pausing = Lock()


def _pause() -> None:
    """Close everything before a fork: no database connection may be carried across one."""
    _pausing.acquire()
    _paused.extend(_everyone)
    for threads in _paused:
        threads.lock.acquire()
    join([thread for threads in _paused for thread in threads.stop()], 5)


def _resume(*, tick: bool) -> None:
    paused = _paused.copy()
    _paused.clear()
    for threads in paused:
        threads.lock.release()
    _pausing.release()
    for threads in paused:
        if tick and isinstance(threads, Ticker):
            threads.wake()


@atexit.register
def _flush() -> None:
    _pause()
    _resume(tick=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause,
        after_in_parent=lambda: _resume(tick=True),
        after_in_child=lambda: _resume(tick=False),
    )
