"""The threads on which blocking work runs, and what becomes of them at a fork.

Threads start on demand and leave when idle. `ThreadPoolExecutor` has a fixed size, cannot batch
jobs, does not survive a fork, and holds up the process's exit.
"""

import asyncio
import atexit
import math
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing, suppress
from contextvars import ContextVar, copy_context
from queue import Empty, SimpleQueue
from threading import Lock, Thread, current_thread
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

from treadle.errors import logger

IDLE_SECONDS = 10.0
MAX_SPARE = 32
"""Threads take jobs in turn, so after a burst even light work would keep them all from idling."""

T = TypeVar("T")
W = TypeVar("W", bound="Worker")


class Job:
    """Blocking work for a `Worker`. A cancel waits for a job that `writes`."""

    __slots__ = ("done", "durable", "error", "queued_at", "result", "work", "writes")

    def __init__(self, work: Callable[[Any], Any], writes: bool, durable: bool = False) -> None:
        self.work = work
        self.writes = writes
        self.durable = durable
        self.queued_at = time.monotonic()
        self.result: Any = None
        self.error: BaseException | None = None
        self.done: asyncio.Future[None] = _Insistent() if writes else asyncio.Future()


class _Insistent(asyncio.Future[None]):
    """A task whose future refuses a cancel is cancelled as soon as the future is done."""

    def cancel(self, msg: Any = None) -> bool:
        return False


def finish(jobs: Iterable[Job]) -> None:
    """Wake those who wait for these jobs. Call it on their event loop."""
    for job in jobs:
        if not job.done.done():
            job.done.set_result(None)


class Worker:
    """What one thread works with. A subclass opens its connection on first use."""

    def run(self, jobs: Sequence[Job]) -> None:
        """Give each job its result or error. If this raises, they all fail."""
        for job in jobs:
            try:
                if not job.done.cancelled():
                    job.result = job.work(self)
            except BaseException as error:
                job.error = error

    def close(self) -> None:
        """Called as its thread leaves."""


_Inbox = SimpleQueue[Job | None]
"""`None` tells a thread to leave."""


class Pool:
    """Runs jobs on up to `size` threads. A thread takes up to `batch` waiting jobs at once."""

    def __init__(self, worker: Callable[[], Worker], size: float, *, batch: int = 1) -> None:
        self._worker = worker
        self._size = size
        self._batch = batch
        self._is_wanted: Callable[[], bool] = lambda: False
        """Whether a thread is needed with no job to do."""
        self.forked()
        with _pausing:
            fork_aware.add(self)
            if worker is not Worker:  # A plain one holds nothing, and its job may never end.
                _closed_to_fork.add(self)

    def forked(self) -> None:
        self.lock = Lock()
        self._inbox: _Inbox = SimpleQueue()
        self._threads: set[Thread] = set()
        self._unfinished: set[Job] = set()

    def submit(self, job: Job) -> None:
        with self.lock:
            if len(self._threads) < min(self._size, len(self._unfinished) + 1):
                self._start()
            self._unfinished.add(job)
            self._inbox.put(job)

    async def run(self, job: Job, submit: Callable[[Job], None] | None = None) -> Any:
        (submit or self.submit)(job)
        await job.done
        if job.error is not None:
            raise job.error
        return job.result

    def wake(self) -> None:
        """Call this whenever a `Ticker` may have become wanted."""
        with self.lock:
            if not self._threads and self._is_wanted():
                self._start()

    def stop(self) -> list[Thread]:
        """Have the threads finish their work and leave. Later work starts new ones.

        The caller holds `lock`, unless it is the last to have any use for them.
        """
        inbox, self._inbox = self._inbox, SimpleQueue()
        leaving, self._threads = self._threads, set()
        inbox.put(None)
        return list(leaving)

    def _start(self) -> None:
        def serve(inbox: _Inbox) -> None:
            with closing(self._worker()) as worker:
                self._serve(inbox, worker)

        name = "treadle" if self._worker is Worker else "treadle-store"
        thread = Thread(target=serve, args=(self._inbox,), name=name, daemon=True)
        thread.start()
        self._threads.add(thread)

    def _next(self, inbox: _Inbox) -> Job | None:
        while True:
            try:
                return inbox.get(timeout=IDLE_SECONDS)
            except Empty:
                if self._may_leave(inbox):
                    return None

    def _may_leave(self, inbox: _Inbox) -> bool:
        if not self.lock.acquire(blocking=False):  # Whoever holds it has work for us, or a stop.
            return False
        if idle := inbox.empty() and not self._is_wanted():
            self._threads.discard(current_thread())
        self.lock.release()
        return idle

    def _serve(self, inbox: _Inbox, worker: Worker) -> None:
        stays_until = time.monotonic() + IDLE_SECONDS
        while self._serve_batch(inbox, worker):
            is_spare = len(self._threads) > len(self._unfinished) + MAX_SPARE
            if is_spare and time.monotonic() > stays_until and self._may_leave(inbox):
                break
        if inbox is not self._inbox:
            inbox.put(None)  # For the next thread.

    def _serve_batch(self, inbox: _Inbox, worker: Worker) -> bool:
        jobs: list[Job] = []
        taken = self._next(inbox)
        while taken:
            jobs.append(taken)
            if len(jobs) == self._batch or inbox.empty():
                break
            taken = inbox.get()
        try:
            worker.run(jobs)
        except Exception as error:
            for job in jobs:
                job.error = error
        self._unfinished.difference_update(jobs)
        by_loop: dict[asyncio.AbstractEventLoop, list[Job]] = {}
        for job in jobs:
            by_loop.setdefault(job.done.get_loop(), []).append(job)
        for loop, finished in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(finish, finished)
        return taken is not None


class Ticker(Pool):
    """One thread that does a chore every so many `seconds`, until that is long not `wanted`."""

    def __init__(
        self,
        worker: Callable[[], W],
        chore: Callable[[W], None],
        seconds: float,
        wanted: Callable[[], bool],
    ) -> None:
        super().__init__(worker, 1)
        self._chore: Callable[[Any], None] = chore
        self._seconds, self._is_wanted = seconds, wanted

    def _serve(self, inbox: _Inbox, worker: Worker) -> None:
        done_at = wanted_at = time.monotonic()
        while done_at < wanted_at + IDLE_SECONDS or not self._may_leave(inbox):
            with suppress(Empty):
                inbox.get(timeout=max(done_at + self._seconds - time.monotonic(), 0))
                return
            done_at = time.monotonic()
            if self._is_wanted():
                wanted_at = done_at
            try:
                self._chore(worker)
            except Exception:  # The next time tries again, and callers meet the fault too.
                logger.debug("A store's background work failed.", exc_info=True)


def join(threads: Iterable[Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))


class ForkAware(Protocol):
    def forked(self) -> None:
        """In a forked child, let go of what belongs to the parent."""


fork_aware: WeakSet[ForkAware] = WeakSet()
_closed_to_fork: WeakSet[Pool] = WeakSet()
_paused: list[Pool] = []
_pausing = Lock()


def _pause() -> None:
    """Close the workers before a fork: no database connection may be carried across one."""
    _pausing.acquire()
    _paused.extend(_closed_to_fork)
    for pool in _paused:
        pool.lock.acquire()
    join([thread for pool in _paused for thread in pool.stop()], 5)


def _resume() -> None:
    while _paused:
        _paused.pop().lock.release()
    _pausing.release()


def _resume_parent() -> None:
    paused = _paused.copy()
    _resume()
    for pool in paused:
        pool.wake()


def _start_child() -> None:
    _resume()
    for aware in list(fork_aware):
        aware.forked()


@atexit.register
def _flush() -> None:
    _pause()
    _resume()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume_parent, after_in_child=_start_child)

own_threads = Pool(Worker, math.inf)
"""A thread for each of users' sync functions, however many run at once."""
to_caller: ContextVar[Callable[[Job], None] | None] = ContextVar("to_caller", default=None)
"""Submits a job to the thread that waits in `run_blocking` for this work, if one does."""


def in_thread(function: Callable[[], T]) -> Awaitable[T]:
    """Call a function off the loop, with these contextvars: on the caller's thread, or its own."""
    context = copy_context()
    job = Job(lambda _: context.run(function), writes=False)
    return own_threads.run(job, to_caller.get())


async def without_caller(work: Callable[[], Awaitable[T]]) -> T:
    """Keep sync functions off the caller's thread, so that a time-out can leave them behind."""
    token = to_caller.set(None)
    try:
        return await work()
    finally:
        with suppress(ValueError):  # The garbage collector ends a dropped task in any context.
            to_caller.reset(token)
