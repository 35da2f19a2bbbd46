"""Running the async core from sync code, on the caller's own thread.

The caller borrows a lasting event loop and runs it. A sync tool then runs on the same thread
with no loop there, as Django demands. If it is slow, the loop's own thread keeps time-outs and
other calls going. Between callers, that thread also runs background turns and jobs.
"""

import asyncio
import signal
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from threading import Lock, current_thread, main_thread
from typing import Any, TypeVar

from treadle.concurrency.loops import LoopThread
from treadle.concurrency.threads import Job, Worker, finish, fork_aware, own_threads, to_caller

T = TypeVar("T")

MAX_LOOPS = 32
"""Each has three file descriptors and its connections. Further callers at once share them."""
QUEUE_SECONDS = 0.1
"""How long a sync tool holds up other work, before that goes on without the caller's thread."""
_FAILURES = (Exception, SystemExit, asyncio.CancelledError)
"""What a tool can raise of its own accord."""


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end. On Ctrl-C, cancel it, and wait until it has stopped."""
    running = asyncio._get_running_loop()
    with _loops.choose(running) as (home, alone):
        caller = _Caller(home, work, runs_loop=alone and not running, runs_jobs=not running)
        with _signals_to(caller):
            caller.serve()
    result: T = caller.result()
    return result


class _Caller:
    """A thread that waits for one task, and meanwhile works for it."""

    def __init__(
        self, home: LoopThread, work: Coroutine[Any, Any, Any], *, runs_loop: bool, runs_jobs: bool
    ) -> None:
        self.loop = home.loop
        self._home = home
        self._work = work
        self._runs_loop = runs_loop
        self._context = copy_context()
        self._context.run(to_caller.set, self._submit if runs_jobs else None)
        self._task: asyncio.Task[Any] | None = None
        self._jobs: deque[Job] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._ended = self._in_job = False
        self._interruptions: list[BaseException] = []

    def serve(self) -> None:
        finished: list[Job] = []
        while not self._ended:
            try:
                self._wait(finished)
                finished = self._run_job()
            except BaseException as error:
                if error not in self._interruptions:  # Thrown in, as by a time-out of gevent's.
                    self._interrupt(error)
                if len(self._interruptions) > 1:
                    raise
        if self._runs_loop:
            self._home.hand_back()

    def result(self) -> Any:
        assert self._task
        if self._interruptions:
            if not self._task.cancelled():
                self._task.exception()  # Marks it as seen.
            raise self._interruptions[0]
        return self._task.result()

    def on_signal(self, handler: Callable[..., object], *arguments: object) -> None:
        """What a handler raises must not land inside the loop, where it could lose a callback."""
        try:
            handler(*arguments)
        except BaseException as error:  # Ctrl-C, or a job queue's time-out.
            self._interrupt(error)
            if self._in_job or len(self._interruptions) > 1:
                raise

    def _go_on(self, finished: list[Job]) -> None:
        if not self._task:  # Not `create_task`, whose factory could start it before this is set.
            self._task = asyncio.Task(self._work, loop=self.loop, context=self._context)
            self._task.add_done_callback(self._end)
            if self._interruptions:
                self._task.cancel()
        finish(finished)

    def _submit(self, job: Job) -> None:
        if self._ended or job.done.get_loop() is not self.loop:
            return own_threads.submit(job)
        self._jobs.append(job)
        if self._in_job or len(self._jobs) > 1:
            self.loop.call_later(QUEUE_SECONDS, self._pass_on, job)
        self._wake()

    def _end(self, _: object) -> None:
        for job in list(self._jobs):  # Of background work, which must not hold the caller up.
            self._pass_on(job)
        self._ended = True
        self._wake()

    def _pass_on(self, job: Job) -> None:
        with suppress(ValueError):  # The caller has taken it.
            self._jobs.remove(job)
            own_threads.submit(job)

    def _wake(self) -> None:
        if self._runs_loop:
            self.loop.stop()
        else:
            self._bell.put(None)

    def _interrupt(self, error: BaseException) -> None:
        self._interruptions.append(error)
        self.loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def _wait(self, finished: list[Job]) -> None:
        """Start the task or report these jobs. Return at its next job, or its end."""
        with self._home.borrowed(QUEUE_SECONDS) if self._runs_loop else nullcontext():
            self.loop.call_soon_threadsafe(self._go_on, finished)
            while True:
                if self._runs_loop:
                    self._run_loop()
                else:
                    with suppress(Empty):  # On Windows, Ctrl-C is heard only between waits.
                        self._bell.get(timeout=0.2)
                if self._ended or self._jobs:
                    return

    def _run_loop(self) -> None:
        try:
            self.loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            if error in self._interruptions:  # Any other is a task's, and reaches its awaiter.
                raise

    def _run_job(self) -> list[Job]:
        jobs: list[Job] = []
        try:
            self._in_job = True
            with suppress(IndexError):
                jobs.append(self._jobs.popleft())
            Worker().run(jobs)
        finally:
            self._in_job = False
        if len(self._interruptions) > 1:
            raise self._interruptions[-1]
        error = jobs[0].error if jobs else None
        if not (error is None or isinstance(error, _FAILURES) or self._interruptions):
            self._interrupt(error)  # Thrown in, as by gevent to end its greenlet.
        return jobs


@contextmanager
def _signals_to(caller: _Caller) -> Iterator[None]:
    numbers = range(1, signal.NSIG) if current_thread() is main_thread() else ()
    handlers = {number: signal.getsignal(number) for number in numbers}
    wrapped = {n: partial(caller.on_signal, it) for n, it in handlers.items() if callable(it)}
    try:
        with suppress(ValueError):  # Only the main interpreter has signals.
            for number, handler in wrapped.items():
                signal.signal(number, handler)
        yield
    finally:
        for number, handler in wrapped.items():
            if signal.getsignal(number) is handler:  # Or a tool has set its own.
                signal.signal(number, handlers[number])


class _Loops:
    """Callers that come one after another get the same loop, and so its connections."""

    def __init__(self) -> None:
        self.forked()
        fork_aware.add(self)

    def forked(self) -> None:
        self._lock = Lock()
        self._callers: dict[LoopThread, int] = {}

    @contextmanager
    def choose(
        self, running: asyncio.AbstractEventLoop | None
    ) -> Iterator[tuple[LoopThread, bool]]:
        """A loop, and whether no other caller has it."""
        callers = self._callers
        with self._lock:
            others = (home for home in callers if home.loop is not running)
            home = min(others, key=callers.__getitem__, default=None)
            # A caller that blocks a loop never shares: two could wait for each other.
            if not home or (callers[home] and (running or len(callers) < MAX_LOOPS)):
                home = LoopThread("treadle-loop")
            count = callers[home] = callers.get(home, 0) + 1
        try:
            yield home, count == 1
        finally:
            with self._lock:
                callers[home] -= 1


_loops = _Loops()
