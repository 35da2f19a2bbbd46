"""A model that learns a script in one run, and can then take it up at any point."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from treadle.errors import ModelError
from treadle.models import ModelAdapter, Request
from treadle.models.adapter import Piece
from treadle.runtime import Turn
from treadle.testing.fakes import FakeModels
from treadle.testing.scripts import pieces_of
from treadle.types import CallId, Reply, ToolCall

Place = tuple[object, ...]
_asking: ContextVar[Turn | None] = ContextVar("asking", default=None)
RETRY = "crash_test_retry"
"""The id of a call that is off the script."""


def reword(value: Any) -> Any:
    """The arguments with each text of three words or more changed. Ids and amounts stay."""
    if isinstance(value, dict):
        return {name: reword(item) for name, item in value.items()}
    if isinstance(value, list):
        return [reword(item) for item in value]
    return f"{value} (again)" if isinstance(value, str) and len(value.split()) >= 3 else value


class ReplayingModel(ModelAdapter):
    """A reply belongs to a place in the log, so a request that a crash lost gets it again."""

    name = "fake"

    def __init__(self, script: FakeModels) -> None:
        self.script: FakeModels | None = script
        """Set to `None` once it has been learned."""
        self._replies: dict[Place, list[Any]] = {}
        """Several where the first were errors. The last is given as often as it is asked for."""
        self._given: Counter[Place] = Counter()
        self._answers: dict[str, Reply] = {}
        self.retries: dict[CallId, ToolCall] = {}
        """By call, the one that the model makes once if it hears that this has gone wrong."""

    def rewind(self) -> None:
        """Begin another run."""
        self._given.clear()
        self.retries.clear()

    async def around_request(
        self, turn: Turn, request: Request, send: Callable[[Request], Awaitable[Reply]]
    ) -> Reply:
        asked = _asking.set(turn)
        try:
            reply = await send(request)
        finally:
            _asking.reset(asked)
        if self.script and not reply.tool_calls:
            self._answers[request.agent] = reply
        return reply

    async def stream(self, request: Request) -> AsyncIterator[Piece]:
        for piece in await self._pieces(request):
            if isinstance(piece, BaseException):
                raise piece
            yield piece

    async def _pieces(self, request: Request) -> list[Piece | BaseException]:
        asker, turn = (request.agent, request.purpose), _asking.get()
        if turn and _scripted_steps(turn) == len(turn.progress.replies):
            for end in turn.progress.results:
                if end.is_error and end.call_id in self.retries:
                    return await pieces_of(self.retries[end.call_id], request)
        # A request from inside a tool or a plugin has no place in the log, so its text stands in.
        places = [_step_of(turn)] if turn else [(*asker, repr(request.messages[-1])), asker]
        if self.script:
            reply = self.script.next_reply(request)
            for place in places:
                self._replies.setdefault(place, []).append(reply)
            return await pieces_of(reply, request)
        for place in places:
            if replies := self._replies.get(place):
                reply = replies[min(self._given[place], len(replies) - 1)]
                self._given[place] += 1
                try:
                    return await pieces_of(reply, request)
                except Exception:
                    break  # A function in the script cannot make sense of what the crash left.
        if turn:  # An agent that only hands off, or ends on a tool, has no answer in the script.
            return await pieces_of(self._answers.get(request.agent, "Done."), request)
        raise ModelError("The script has no reply for this request.")


def _step_of(turn: Turn) -> Place:
    """Names the turn's next step, in the same way in every run."""
    progress, parent = turn.progress, turn.caller.parent
    if not parent:
        return progress.input.id, _scripted_steps(turn)
    asked = parent.progress.open[CallId(progress.input.id)].asked
    ids = [*map(str, parent.progress.calls)]
    call = asked.key.partition("/")[2] if asked else ids.index(progress.input.id)
    return (*_step_of(parent), call, _scripted_steps(turn))


def _scripted_steps(turn: Turn) -> int:
    calls = (it.reply.tool_calls for it in turn.progress.replies)
    return sum(not (made and made[0].id == RETRY) for made in calls)
