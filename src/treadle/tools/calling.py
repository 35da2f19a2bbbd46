"""Calling a user's function, sync or async, without blocking the loop."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from inspect import CO_COROUTINE, isawaitable, iscoroutinefunction
from types import AsyncGeneratorType, FunctionType, GeneratorType
from typing import Any

from treadle.concurrency.threads import in_thread, without_caller
from treadle.tools.plain import MAX_STREAM_ITEMS, first_items

_STREAMS = (GeneratorType, AsyncGeneratorType)


async def call_maybe_async(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function. Run any other on a thread, with the caller's contextvars."""
    return await without_caller(partial(run_body, function, args, kwargs, drain=False))


async def run_body(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], drain: bool = True
) -> Any:
    """The same for a tool's functions, which under `run_sync` get its caller's thread.

    A generator is run now: its errors and its time are the tool's.
    """
    try:
        is_async = type(function) is FunctionType and function.__code__.co_flags & CO_COROUTINE
        if is_async or iscoroutinefunction(function):  # The first is many times quicker.
            result = await function(*args, **kwargs)
        else:
            result = await in_thread(partial(function, *args, **kwargs))
            result = await result if isawaitable(result) else result
        return await _drained(result) if type(result) in _STREAMS and drain else result
    except SystemExit as error:  # As argparse raises. It would stop the loop, and every run on it.
        raise RuntimeError(f"{function!r} tried to exit the process.") from error


async def _drained(stream: Iterator[Any] | AsyncGenerator[Any]) -> list[Any]:
    if isinstance(stream, Iterator):
        return await in_thread(partial(first_items, stream))
    items = []
    async with aclosing(stream):
        async for item in stream:
            items.append(item)
            if len(items) > MAX_STREAM_ITEMS:
                break
    return first_items(items)
