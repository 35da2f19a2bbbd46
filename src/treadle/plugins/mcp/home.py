"""The event loop on which all connections live.

An agent is used from many loops and tasks, some of them short-lived, while the SDK wants a
connection opened and closed by one task.
"""

import asyncio
import atexit
import contextvars
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
_CLOSING_SECONDS = 3
_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By process id: a fork has no threads.
_holders: set[asyncio.Task[None]] = set()
_starting = threading.Lock()


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    if (pid := os.getpid()) not in _loops:
        with _starting:
            if pid not in _loops:
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="treadle-mcp", daemon=True).start()
                _loops[pid] = loop
    return asyncio.run_coroutine_threadsafe(work, _loops[pid])


async def run(work: Coroutine[Any, Any, T]) -> T:
    """Await `work` from any loop. A cancel is passed on."""
    return await asyncio.wrap_future(submit(work))


def hold(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """Start a task that outlives its caller, and lets go of what it holds when cancelled."""
    task = asyncio.create_task(work, context=contextvars.Context())
    _holders.add(task)
    task.add_done_callback(_holders.discard)
    return task


async def release(*tasks: asyncio.Task[None]) -> None:
    loop = asyncio.get_running_loop()
    for _ in range(2):  # The second cancel ends a farewell that the server does not answer.
        if waiting := [task for task in tasks if task.get_loop() is loop and task.cancel()]:
            await asyncio.wait(waiting, timeout=_CLOSING_SECONDS)


@atexit.register
def _release_all() -> None:
    if _holders and os.getpid() in _loops:
        wait([submit(release(*_holders))], 2 * _CLOSING_SECONDS)
