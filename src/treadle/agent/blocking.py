"""Running the async core from sync code, also where an event loop is already running."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_THREAD = "treadle-loop"
_starting = threading.Lock()


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a private loop, which lasts so that its connections do."""
    if threading.current_thread().name == _THREAD:  # It cannot wait for itself.
        with ThreadPoolExecutor(1) as spare:
            return spare.submit(asyncio.run, work).result()
    with _starting:
        loop = _loop()
    started: Future[asyncio.Task[T]] = Future()
    ended: Future[asyncio.Task[T]] = Future()

    def start() -> None:
        task = loop.create_task(work)
        task.add_done_callback(ended.set_result)
        started.set_result(task)

    loop.call_soon_threadsafe(start)
    try:
        task = ended.result()
    except KeyboardInterrupt:  # Let the turn log where it stands before the program unwinds.
        loop.call_soon_threadsafe(started.result().cancel)
        wait([ended])
        raise
    return task.result()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loop.cache_clear)
