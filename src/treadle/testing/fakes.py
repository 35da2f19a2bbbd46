"""Scripted replies in place of every model."""

from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any

from treadle.errors import ModelError
from treadle.models import ModelAdapter, Request
from treadle.models.adapter import Piece, intercept
from treadle.testing.scripts import Script, by_name, pieces_of
from treadle.types import Reply, ToolCall, ToolResult

_ANYONE = "*"


@dataclass
class RecordedCall:
    """A call that a scripted reply made."""

    agent: str
    name: str
    arguments: dict[str, Any] | None
    result: str | None = None
    """What the model was told. `None` until a later request has carried it."""
    is_error: bool = False


class FakeModels(ModelAdapter):
    """Answers each request from a script, and keeps what it was asked."""

    name = "fake"

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.calls: list[RecordedCall] = []
        self._replies: dict[str, deque[Any]] = {}
        self._unanswered: dict[str, deque[RecordedCall]] = {}
        self._problems: list[str] = []
        self._lock = Lock()

    def script(self, *replies: Any, agent: Any = _ANYONE) -> None:
        """Add replies for an agent or its name, or else for whoever has none of their own.

        A reply is text, a typed output, a `tool_call(...)`, an exception, a list with calls in
        it, a `Reply`, or a function from the request to one of these.
        """
        with self._lock:
            self._replies.setdefault(getattr(agent, "name", agent), deque()).extend(replies)

    @property
    def prompts(self) -> list[str]:
        """The text of the user's message, for each of an agent's requests that ends with one."""
        last = [request.messages[-1] for request in self.requests if not request.purpose]
        return [message.text for message in last if message.role == "user"]

    def check(self, *, unused: bool = True) -> None:
        """Fail for unscripted requests and `unused` replies. Each is reported once."""
        __tracebackhide__ = True
        with self._lock:
            problems, self._problems = self._problems, []
            if unused:
                problems += [self._unused(*left) for left in self._replies.items() if left[1]]
                self._replies.clear()
        if problems:
            raise AssertionError("\n".join(problems))

    async def stream(self, request: Request) -> AsyncIterator[Piece]:
        reply = self.next_reply(request)
        try:
            pieces = await pieces_of(reply, request)
        except AssertionError as error:  # The app under test may swallow it.
            self._problems.append(f"A scripted reply for {_asker(request)} failed: {error!r}")
            raise
        for piece in pieces:
            if isinstance(piece, BaseException):
                raise piece
            yield piece
        for piece in pieces:
            for part in piece.parts if isinstance(piece, Reply) else (piece,):
                if isinstance(part, ToolCall):
                    call = RecordedCall(request.agent, part.name, part.arguments)
                    self.calls.append(call)
                    self._unanswered.setdefault(part.id, deque()).append(call)

    def next_reply(self, request: Request) -> Any:
        """Take the script's reply to a request, and note the request."""
        with self._lock:
            self.requests.append(request)
            self._note_results(request)
            purpose = request.purpose
            own = purpose or request.agent
            if replies := self._replies.get(own if purpose or own in self._replies else _ANYONE):
                return replies.popleft()
            last = request.messages[-1]
            said = " ".join(getattr(part, "text", "") for part in last.parts)
            problem = f"Nothing is scripted for {_asker(request)}, at the {last.role} message "
            problem += f"{said[:200]!r}. Add a reply to its script."
            if purpose != "compaction":  # It writes its notes without a model instead.
                self._problems.append(problem)
        raise ModelError(problem)

    def _note_results(self, request: Request) -> None:
        for message in reversed(request.messages):
            if message.role == "assistant":
                return
            for part in message.parts:
                if isinstance(part, ToolResult) and (calls := self._unanswered.get(part.call_id)):
                    call = calls.popleft()
                    call.result, call.is_error = part.text, part.is_error

    def _unused(self, name: str, left: deque[Any]) -> str:
        whose = "The script" if name == _ANYONE else f"The script for {name!r}"
        askers = ", ".join(dict.fromkeys(map(_asker, self.requests))) or "nobody"
        return (
            f"{whose} has {len(left)} unused, from {left[0]!r:.200} on. "
            f"Requests came from {askers}."
        )


@contextmanager
def fake_models(script: Script = ()) -> Iterator[FakeModels]:
    """Answer every request, in every thread, from a script. No real model can be reached.

    On exit, a request that had no reply or a reply that was not used raises `AssertionError`.
    """
    __tracebackhide__ = True
    fakes = FakeModels()
    for name, replies in by_name(script, _ANYONE).items():
        fakes.script(*replies, agent=name)
    try:
        with intercept(fakes):
            yield fakes
    except Exception:
        fakes.check(unused=False)  # Replies that are left over would only hide the real failure.
        raise
    fakes.check()


def _asker(request: Request) -> str:
    if not request.agent:
        return "a call outside any agent"
    purpose = request.purpose
    return f"{purpose!r} of agent {request.agent!r}" if purpose else f"agent {request.agent!r}"
