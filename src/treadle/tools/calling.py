"""Calling a user's function, sync or async, without blocking the loop."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from contextvars import copy_context
from functools import partial
from inspect import CO_COROUTINE, isawaitable, iscoroutinefunction
from itertools import islice
from queue import Empty, SimpleQueue
from types import AsyncGeneratorType, FunctionType, GeneratorType
from typing import Any

from treadle.tools.plain import MAX_STREAM_ITEMS, first_items

_IDLE_SECONDS = 10
_STREAMS = (GeneratorType, AsyncGeneratorType)

Job = tuple[Callable[[], Any], asyncio.Future[Any]]


async def call_maybe_async(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function. Run any other on a thread, with the caller's contextvars."""
    return await run_body(function, args, kwargs, drain=False)


async def run_body(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], drain: bool = True
) -> Any:
    """The same for a tool. A generator is run now: its errors and its time are the tool's."""
    try:
        is_async = type(function) is FunctionType and function.__code__.co_flags & CO_COROUTINE
        if is_async or iscoroutinefunction(function):  # The first is many times quicker.
            result = await function(*args, **kwargs)
        else:
            outcome = asyncio.get_running_loop().create_future()
            _threads.start((partial(copy_context().run, function, *args, **kwargs), outcome))
            result, error = await outcome
            if error is not None:
                raise error
            result = await result if isawaitable(result) else result
        return await _drained(result) if type(result) in _STREAMS and drain else result
    except SystemExit as error:  # As argparse raises. It would stop the loop, and every run on it.
        raise RuntimeError(f"{function!r} tried to exit the process.") from error


async def _drained(stream: Iterator[Any] | AsyncGenerator[Any]) -> list[Any]:
    if isinstance(stream, Iterator):
        return first_items(await call_maybe_async(list, islice(stream, MAX_STREAM_ITEMS + 1)))
    items = []
    async with aclosing(stream):
        async for item in stream:
            items.append(item)
            if len(items) > MAX_STREAM_ITEMS:
                break
    return first_items(items)


class _Threads:
    """A thread for every job at once, reused while there is work.

    `ThreadPoolExecutor` has a fixed size, and its threads hold up the process's exit.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: list[SimpleQueue[Job]] = []

    def start(self, job: Job) -> None:
        try:
            inbox = self._idle.pop()  # The last to finish, so that spare threads time out.
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], name="treadle", daemon=True).start()
        inbox.put(job)

    def _serve(self, inbox: SimpleQueue[Job]) -> None:
        while True:
            try:
                self._run(inbox, *inbox.get(timeout=_IDLE_SECONDS))
            except Empty:
                with suppress(ValueError):  # Taken just now: its job is on the way.
                    self._idle.remove(inbox)
                    return

    def _run(
        self, inbox: SimpleQueue[Job], work: Callable[[], Any], outcome: asyncio.Future[Any]
    ) -> None:
        result = error = None
        try:
            if not outcome.cancelled():
                result = work()
        except BaseException as raised:
            error = raised
        self._idle.append(inbox)
        with suppress(RuntimeError):  # The loop has closed.
            outcome.get_loop().call_soon_threadsafe(_settle, outcome, (result, error))


def _settle(outcome: asyncio.Future[Any], value: object) -> None:
    if not outcome.done():
        outcome.set_result(value)


_threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.reset)
