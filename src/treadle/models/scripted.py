"""A model that says what it was told to, for tests and examples."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from inspect import isawaitable
from typing import Any

from treadle.errors import ModelError
from treadle.models.adapter import ModelAdapter, Piece
from treadle.models.request import Request

Scripted = Piece | Sequence[Piece | BaseException] | BaseException


class ScriptedModel(ModelAdapter):
    """Gives one of `replies` to each request, in order, and keeps the requests.

    A reply is a string, a `ToolCall`, a list of such pieces, a `Reply`, an exception to raise,
    or a function from the request to one of these, which may be async.
    """

    name = "scripted"

    def __init__(
        self, *replies: Scripted | Callable[[Request], Scripted | Awaitable[Scripted]]
    ) -> None:
        self.replies = deque(replies)
        self.requests: list[Request] = []

    async def stream(self, request: Request) -> AsyncIterator[Piece]:
        self.requests.append(request)
        if not self.replies:
            raise ModelError(f"The script has no reply for request {len(self.requests)}.")
        reply: Any = self.replies.popleft()
        if callable(reply):
            reply = reply(request)
        if isawaitable(reply):
            reply = await reply
        for piece in reply if isinstance(reply, list | tuple) else (reply,):
            if isinstance(piece, BaseException):
                raise piece
            yield piece
