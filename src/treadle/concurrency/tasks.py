"""Ways to wait, and a kind of task, that asyncio lacks."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from inspect import CORO_CREATED, getcoroutinestate, iscoroutine
from threading import Lock
from typing import Any, TypeVar

T = TypeVar("T")


async def uninterrupted(work: Awaitable[T]) -> T:
    """Let `work` finish even if this task is cancelled, and only then pass the cancel on."""
    future = _SureToStart(work) if iscoroutine(work) else asyncio.ensure_future(work)
    cancel: asyncio.CancelledError | None = None
    while not future.done():
        try:
            await asyncio.wait((future,))
        except asyncio.CancelledError as error:
            cancel = error
    if cancel:
        if not future.cancelled():
            future.exception()  # Marks it as seen: the cancel is what the caller must hear.
        raise cancel
    return future.result()


class _SureToStart(asyncio.Task[T]):
    """A loop that ends cancels every task, and one that has not begun would skip its clean-up."""

    def cancel(self, msg: Any = None) -> bool:
        work: Any = self.get_coro()
        return getcoroutinestate(work) != CORO_CREATED and super().cancel(msg)


def runs_here(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether this thread runs that loop now. A loop can move from one thread to another."""
    return asyncio._get_running_loop() is loop


class Bell:
    """Wakes one task, from any thread. A ring while nobody waits is kept for the next wait."""

    __slots__ = ("_loop", "_rung", "_waiter")

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = False
        self._waiter: asyncio.Future[None] | None = None

    def ring(self) -> None:
        if self._rung:
            return
        if not runs_here(self._loop):
            with suppress(RuntimeError):  # The loop has closed, so nobody waits.
                self._loop.call_soon_threadsafe(self.ring)
            return
        self._rung = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self) -> None:
        if not self._rung:
            self._waiter = self._loop.create_future()
            await self._waiter
        self._rung = False


class AnyLoopLock:
    """A lock for tasks on several event loops. Waiters poll, so it suits what is rarely done."""

    def __init__(self) -> None:
        self._lock = Lock()

    async def __aenter__(self) -> None:
        while not self._lock.acquire(blocking=False):
            await asyncio.sleep(0.01)

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


class LoopTask(asyncio.Task[BaseException | None]):
    """The task of a turn's loop, so that what a tool does to its own task is no cancel.

    Before Python 3.13, a `TaskGroup` whose child fails leaves its task marked as cancelled.
    Await this at once, and raise what it returns. No eager task factory can start it early.
    """

    def __init__(self, work: Callable[[], Awaitable[None]]) -> None:
        awaiter = asyncio.current_task()
        assert awaiter
        self.awaiter, self._cancels = awaiter, awaiter.cancelling()
        super().__init__(_returning_exits(work), loop=awaiter.get_loop())

    @property
    def awaiter_is_cancelled(self) -> bool:
        return self.awaiter.cancelling() > self._cancels


async def _returning_exits(work: Callable[[], Awaitable[None]]) -> BaseException | None:
    try:
        await work()
    except (KeyboardInterrupt, SystemExit) as error:  # Leaving a task, they stop the event loop.
        return error
    return None


def runs_within(holder: asyncio.Task[Any]) -> bool:
    """Whether this code runs in that task, or in a turn that it awaits, however deep."""
    task = asyncio.current_task()
    while task is not holder and isinstance(task, LoopTask):
        task = task.awaiter
    return task is holder
