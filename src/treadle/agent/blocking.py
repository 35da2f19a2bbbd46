"""Running the async core from sync code, also where an event loop is already running."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_THREAD = "treadle-loop"
_starting = threading.Lock()


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a private loop, which lasts so that its connections do."""
    if threading.current_thread().name == _THREAD:  # It cannot wait for itself.
        with ThreadPoolExecutor(1) as spare:
            return spare.submit(copy_context().run, asyncio.run, work).result()
    with _starting:
        loop = _loop()
    tasks: list[asyncio.Task[T]] = []
    running = threading.Lock()
    running.acquire()

    def start() -> None:
        tasks.append(loop.create_task(work))
        tasks[0].add_done_callback(lambda _: running.release())

    def stop() -> None:
        if not tasks:  # The interruption came before `start` was handed over.
            start()
        tasks[0].cancel()

    def wait() -> None:
        while not (tasks and tasks[0].done()):
            running.acquire(timeout=0.2)  # On Windows, Ctrl-C is heard only between waits.

    try:
        loop.call_soon_threadsafe(start)
        wait()
    except BaseException:  # Ctrl-C, or what a signal handler raises, such as a job's time-out.
        loop.call_soon_threadsafe(stop)
        wait()  # Let the turn log where it stands before the program unwinds.
        raise
    return tasks[0].result()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # The task's caller gets these too.
                loop.run_forever()

    threading.Thread(target=serve, name=_THREAD, daemon=True).start()
    return loop


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loop.cache_clear)
