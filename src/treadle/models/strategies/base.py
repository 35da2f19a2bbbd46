"""What a strategy is: how tools are shown to a model, and how its calls are read."""

from collections.abc import Callable
from typing import TypeVar

from treadle.models.request import Request
from treadle.types.live import Emit, LiveEvent
from treadle.types.reply import Reply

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
