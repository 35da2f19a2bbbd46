"""A turn's loop has a task of its own, so that what a tool does to its task is no cancel.

Before Python 3.13, a `TaskGroup` whose child fails leaves its task marked as cancelled.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any


class LoopTask(asyncio.Task[BaseException | None]):
    """Await it at once, and raise what it returns. No eager task factory can start it early."""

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
