"""An event loop that outlasts its callers, on a thread that starts at its first use."""

import asyncio
import atexit
import math
import sys
import time
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import cache
from threading import Event, Lock, Thread
from typing import Any, TypeVar

from treadle.concurrency.threads import fork_aware

T = TypeVar("T")
_CLOSING_SECONDS = 3
_inherited: list[object] = []
"""A parent's loops. Closing one in a forked child would unregister the parent's sockets."""


class LoopThread:
    """A home for connections that many loops use, but that one task must open and close.

    It lasts as long as the process. A forked child gets a new loop.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._loop: asyncio.AbstractEventLoop | None = None
        self._held: set[asyncio.Task[None]] = set()
        self.forked()
        fork_aware.add(self)
        atexit.register(self._release_all)

    def forked(self) -> None:
        """In a forked child, let go of the parent's loop."""
        _inherited.append((self._loop, self._held))
        self._loop, self._held = None, set()
        self._starting, self._running, self._changed = Lock(), Lock(), Event()
        self._free_at = 0.0
        """When its own thread may run the loop again."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """Its event loop, which starts on first use."""
        if self._loop is None:
            with self._starting:
                if self._loop is None:
                    monkey = sys.modules.get("gevent.monkey")
                    if monkey and monkey.is_module_patched("threading"):
                        _keep_loops_to_their_greenlets()
                    loop = asyncio.new_event_loop()
                    Thread(target=self._serve, args=[loop], name=self._name, daemon=True).start()
                    self._loop = loop
        return self._loop

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            self._changed.clear()
            if (seconds := self._free_at - time.monotonic()) > 0:
                self._changed.wait(None if seconds == math.inf else seconds)
                continue
            # A task that raises one of these also passes it to whoever awaits the task.
            with self._running, suppress(SystemExit, KeyboardInterrupt):
                if self._free_at <= time.monotonic():
                    loop.run_forever()

    @contextmanager
    def borrowed(self, grace: float) -> Iterator[None]:
        """Let one other thread run the loop. Its own takes over `grace` seconds afterwards."""
        try:
            self._free_at = math.inf
            self.loop.call_soon_threadsafe(self.loop.stop)
            with self._running:
                yield
        finally:
            self._free_at = time.monotonic() + grace
            self._changed.set()

    def hand_back(self) -> None:
        """Return once the loop runs: at exit or at a fork, a stopped one looks free to use."""
        self._free_at = 0.0
        self._changed.set()
        self.loop.call_soon_threadsafe((runs := Event()).set)
        runs.wait(1)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start `work` on the loop, from any thread."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` from any other loop. A cancel is passed on."""
        return await asyncio.wrap_future(self.submit(work))

    def hold(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """From the loop, start a task that lasts until `release` or the exit cancels it."""
        task = self.loop.create_task(work, context=Context())
        self._held.add(task)
        task.add_done_callback(self._held.discard)
        return task

    async def release(self, *tasks: asyncio.Task[None]) -> None:
        """From the loop, cancel held tasks, and give them a few seconds to clean up."""
        for _ in range(2):  # The second cancel ends a farewell that a server does not answer.
            if waiting := [task for task in tasks if task in self._held and task.cancel()]:
                await asyncio.wait(waiting, timeout=_CLOSING_SECONDS)

    def _release_all(self) -> None:
        if self._held:
            wait([self.submit(self.release(*self._held))], 2 * _CLOSING_SECONDS)


@cache
def _keep_loops_to_their_greenlets() -> None:
    """gevent's threads share a real one, where asyncio would show each the others' loops."""
    greenlet, hub = sys.modules["greenlet"], sys.modules["gevent"].get_hub()
    no_loop = (None, sys.get_asyncgen_hooks(), None)

    def switched(event: str, pair: tuple[Any, Any]) -> None:
        origin, target = pair
        if target is hub and (loop := asyncio._get_running_loop()):
            if task := asyncio.current_task():  # Since Python 3.14, that is the thread's too.
                asyncio._leave_task(loop, task)
            origin.treadle_loop = (loop, sys.get_asyncgen_hooks(), task)
            state = no_loop
        else:
            state = vars(target).pop("treadle_loop", None)
        if state:
            asyncio._set_running_loop(state[0])
            sys.set_asyncgen_hooks(*state[1])
            if state[2]:
                asyncio._enter_task(state[0], state[2])
        if earlier:
            earlier(event, pair)

    earlier = greenlet.settrace(switched)
