"""Ways to wait for a task, shield it and time it out that asyncio lacks."""

import asyncio
import math
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from inspect import CORO_CREATED, getcoroutinestate, iscoroutine
from typing import Any, Self, TypeVar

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


class Deadline:
    """Like `asyncio.timeout`, but one that is left in time has set no timer of its own."""

    __slots__ = ("_alarm", "_cancels", "_task", "_timer", "at", "expired")

    def __init__(self, loop: asyncio.AbstractEventLoop, seconds: float) -> None:
        task = asyncio.current_task(loop)
        assert task
        self._task, self._cancels = task, task.cancelling()
        alarm = _this_thread.alarm
        if alarm is None or alarm.loop is not loop:
            alarm = _this_thread.alarm = _Alarm(loop)
        self._alarm = alarm
        self._timer: asyncio.TimerHandle | None = None
        self.at = loop.time() + seconds
        """On the loop's clock. Raising it costs nothing; `bring_forward` lowers it."""
        self.expired = False

    def __enter__(self) -> Self:
        alarm = self._alarm
        alarm.waiting.add(self)
        if self.at < alarm.at:
            alarm.set(self.at)
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._alarm.waiting.discard(self)
        if self._timer:
            self._timer.cancel()
        is_own_cancel = self.expired and self._task.uncancel() <= self._cancels
        if is_own_cancel and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def bring_forward(self, at: float) -> None:
        self.at = at
        if self._timer:
            self._timer.cancel()
        if not self.expired:
            self.__enter__()

    def check(self) -> None:
        loop = self._alarm.loop
        if loop.time() >= self.at:
            self.expired = True
            self._task.cancel()
        elif self.at < math.inf:
            self._timer = loop.call_at(self.at, self.check)


class _Alarm:
    """One timer for a loop's new deadlines. Those that are still there when it rings get theirs."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.at = math.inf
        self.waiting: set[Deadline] = set()
        self._timer: asyncio.TimerHandle | None = None

    def set(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        # It outlives the run that set it, so it must not hold on to that run's context.
        self.at, self._timer = at, self.loop.call_at(at, self._ring, context=Context())

    def _ring(self) -> None:
        self.at, self._timer = math.inf, None
        while self.waiting:
            self.waiting.pop().check()


class _PerThread(threading.local):
    alarm: _Alarm | None = None


_this_thread = _PerThread()
