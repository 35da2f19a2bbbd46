"""Strategies: how tools are shown to a model, and how its calls are read."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TypeVar

from treadle.errors import ConfigError, unknown_name
from treadle.models.registry import Registry, Undo
from treadle.models.request import Request
from treadle.types.live import Emit, LiveEvent
from treadle.types.reply import Reply

__all__ = ["Reader", "Strategy", "get_strategy", "register_strategy", "strategy_names"]

T = TypeVar("T")


class Reader:
    """Turns one attempt at a reply into native terms, as it streams."""

    def __init__(self, emit: Emit | None) -> None:
        self.emit = emit

    def feed(self, event: LiveEvent) -> None:
        """Take an event as the protocol read it, and `emit` what listeners should see."""
        if self.emit:
            self.emit(event)

    def finish(self, reply: Reply) -> Reply:
        """The reply, with its calls as `ToolCall` parts and no markup left in its text."""
        return reply


class Strategy:
    """The base is `native`: it leaves both directions to the protocol."""

    def encode(self, request: Request) -> Request:
        """The request to send, with tools, past calls and results in this encoding."""
        return request

    def reader(self, request: Request, emit: Emit | None) -> Reader | None:
        """A reader for a reply to the `request` that `encode` was given, if it needs one.

        It is fed all the text of the reply, whether or not that was streamed.
        """
        return None


def remembered(request: Request, key: object, basis: object, make: Callable[[], T]) -> T:
    """What `make` gave earlier in this conversation, for as long as `basis` stays the same."""
    memo = {} if request.memo is None else request.memo
    known: tuple[object, T] | None = memo.get(key)
    if known is None or known[0] != basis:
        known = memo[key] = basis, make()
    return known[1]


_BUILT_IN = {
    "nlt": "NLT",
    "xml": "XML",
    "natural": "Natural",
    "hybrid": "Hybrid",
    "constrained": "Constrained",
}
"""The class in the module of each name, which is imported on first use."""

_REGISTERED = Registry({"native": Strategy()})


def strategy_names() -> list[str]:
    """Every value that `strategy=` takes."""
    return sorted({"auto", *_BUILT_IN, *_REGISTERED.current})


def get_strategy(name: str) -> Strategy:
    """The strategy of this name. Only a model can say what `auto` stands for."""
    return _REGISTERED.current.get(name) or _built_in(name)


@cache
def _built_in(name: str) -> Strategy:
    if name not in _BUILT_IN:
        raise ConfigError(unknown_name("strategy", name, strategy_names()))
    strategy: Strategy = getattr(import_module(f"{__name__}.{name}"), _BUILT_IN[name])()
    return strategy


def register_strategy(name: str, strategy: Strategy) -> Undo:
    """Put `strategy` under `name`, over any other. Returns a function that undoes it."""
    if not isinstance(strategy, Strategy):
        raise ConfigError(f"Strategy {name!r} must be an instance of Strategy, not {strategy!r}.")
    if name == "auto":
        raise ConfigError("'auto' stands for the model's own choice. Use another name.")
    return _REGISTERED.register(name, strategy)
