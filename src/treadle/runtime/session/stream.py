"""A run whose events are read as they happen."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Generic, Self

from treadle.concurrency.tasks import uninterrupted
from treadle.errors import ConfigError
from treadle.runtime.config import Output
from treadle.runtime.output import TypedOutput
from treadle.types import Event, LiveEvent, Replied, Result, Retrying, TextDelta
from treadle.types.live import Listener

_GROWTH = 1.02
"""An answer is read again when it has grown by this much, which keeps the work linear."""


class RunStream(Generic[Output]):
    """Yields live and logged events. Leaving the `async with` early cancels the turn."""

    def __init__(
        self,
        run: Callable[[Listener], Coroutine[Any, Any, Result[Output]]],
        cancelled: Callable[[], Result[Output]],
        typed: TypedOutput | None = None,
    ) -> None:
        self._typed = typed
        self._pieces: list[str] = []
        self._length = self._parsed = 0
        self._run = run
        self._cancelled = cancelled
        self._events: deque[Event | LiveEvent] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._task: asyncio.Task[Result[Output]] | None = None
        self._reported = False

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._run(self._put_typed if self._typed else self._put))
        self._task.add_done_callback(self._wake)
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        task = self._started()
        if task.cancel():
            await uninterrupted(asyncio.wait((task,)))
        if not task.cancelled() and (error := task.exception()) and not (kind or self._reported):
            raise error

    async def __aiter__(self) -> AsyncIterator[Event | LiveEvent]:
        task, events = self._started(), self._events
        create_future = task.get_loop().create_future
        while True:
            while events:
                yield events.popleft()
            if task.done():
                self._reported = True
                task.result()
                return
            self._waiter = waiter = create_future()
            await waiter

    async def wait(self) -> Result[Output]:
        """Skip the events that are left, and return the result."""
        async for _ in self:
            pass
        return self.result

    @property
    def result(self) -> Result[Output]:
        """What came of the turn. Before its end, this raises `ConfigError`."""
        task = self._started()
        if not task.done():
            raise ConfigError("The run has not ended. Read its events first, or await run.wait().")
        return self._cancelled() if task.cancelled() else task.result()

    def _put(self, event: Event | LiveEvent) -> None:
        self._events.append(event)
        if self._waiter:
            self._wake()

    def _put_typed(self, event: Event | LiveEvent) -> None:
        assert self._typed
        self._put(event)
        if type(event) is Retrying or (type(event) is Replied and not event.unfinished):
            self._pieces, self._length, self._parsed = [], 0, 0
        elif type(event) is TextDelta:
            self._pieces.append(event.text)
            self._length += len(event.text)
            if self._length > self._parsed * _GROWTH:
                self._parsed = self._length
                if partial := self._typed.so_far("".join(self._pieces)):
                    self._put(partial)

    def _wake(self, _: object = None) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

    def _started(self) -> asyncio.Task[Result[Output]]:
        if self._task is None:
            raise ConfigError("Enter the stream first: `async with agent.stream(...) as run:`.")
        return self._task
