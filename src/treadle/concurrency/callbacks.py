"""Calling users' functions on the event loop, whether they are sync or async."""

from collections.abc import Awaitable, Callable, Iterable
from inspect import isawaitable
from typing import TypeAlias, TypeVar

from treadle.errors import logger

T = TypeVar("T")
Maybe: TypeAlias = T | Awaitable[T]
"""What a function gives that may be sync or async."""


async def resolved(value: Maybe[T]) -> T:
    return await value if isawaitable(value) else value


def tell(listeners: Iterable[Callable[..., None]], *news: object) -> None:
    """Call sync listeners. One that raises cannot break a run."""
    for listener in listeners:
        try:
            listener(*news)
        except Exception:
            logger.exception("The listener %r failed", listener)


async def notify(listeners: Iterable[Callable[..., Maybe[object]]], *news: object) -> None:
    """Call listeners that may be async. One that raises cannot break a run."""
    for listener in listeners:
        try:
            await resolved(listener(*news))
        except Exception:
            logger.exception("The listener %r failed", listener)


def without(listeners: tuple[T, ...], listener: T) -> tuple[T, ...]:
    """Listeners are kept in tuples, so that one can come or go while they are being called."""
    if listener not in listeners:
        return listeners
    place = listeners.index(listener)
    return listeners[:place] + listeners[place + 1 :]
