"""A time-out for work that nearly always ends in time, such as a request or a tool call."""

import asyncio
import math
import threading
from contextvars import Context
from typing import Self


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
