"""Models that are not behind HTTP, such as one that follows a script."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import isawaitable
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.errors import ConfigError, ModelError
from treadle.models.arguments import to_json
from treadle.models.builder import Block, ReplyBuilder
from treadle.models.registry import Registry, Undo
from treadle.models.request import Attempt, Backend, PreparedRequest, Request, asking_for_output
from treadle.types import live
from treadle.types.data import encodable
from treadle.types.messages import Part, Reasoning, Text, ToolCall
from treadle.types.reply import Pricing, Reply, Source, Usage

Piece = str | live.LiveEvent | Part | Source | Usage | Reply


class ModelAdapter(ABC):
    """The base of a model that is not behind HTTP. Implement `stream`."""

    @abstractmethod
    def stream(self, request: Request) -> AsyncIterator[Piece]:
        """Yield the reply: text, deltas and block events, parts such as a `ToolCall`, a `Usage`.

        A `Reply` gives the finish reason and the other facts, and the parts too if none came
        before it. Raise `ModelError(..., retryable=True)` to be asked again.
        """


ADAPTERS: Registry[ModelAdapter] = Registry()
_INTERCEPTORS: Registry[ModelAdapter] = Registry()


def register_model(name: str, adapter: ModelAdapter) -> Undo:
    """Make `Model(name)` mean this adapter."""
    return ADAPTERS.register(name, adapter)


@contextmanager
def intercept(adapter: ModelAdapter) -> Iterator[None]:
    """Send every request of every model, in every thread, to `adapter`, in native form."""
    undo = _INTERCEPTORS.register("*", adapter)
    try:
        yield
    finally:
        undo()


def interceptor() -> ModelAdapter | None:
    return _INTERCEPTORS.current.get("*")


@dataclass(eq=False)
class AdapterBackend(Backend):
    adapter: ModelAdapter
    name: str
    pricing: Pricing | None
    explains_output: bool = True

    def prepare(self, request: Request, native: Request) -> PreparedRequest:
        shown = replace(self._shown(request, native), memo=None)
        return PreparedRequest("", {}, msgspec.to_builtins(shown))

    async def begin(self, request: Request, native: Request) -> Attempt:
        shown = self._shown(request, native)
        return lambda emit: self._attempt(shown, emit)

    def _shown(self, request: Request, native: Request) -> Request:
        if self.explains_output and native.output_schema is request.output_schema is not None:
            request = asking_for_output(request)
        return replace(request, messages=tuple(request.messages))  # An adapter may keep it.

    async def _attempt(self, request: Request, emit: live.Emit | None) -> Reply:
        collector = _Collector(emit)
        pieces = self.adapter.stream(request)
        try:
            async for piece in pieces:
                collector.take(piece)
        finally:
            if aclose := getattr(pieces, "aclose", None):
                await aclose()
        facts = collector.facts
        collector.reply.finish_reason = facts.finish_reason
        return collector.reply.build(
            facts.model_id or self.name,
            facts.provider,
            facts.origin or f"adapter {self.name}",
            facts.pricing or self.pricing,
        )


class _Collector:
    def __init__(self, emit: live.Emit | None) -> None:
        self.reply = ReplyBuilder(emit)
        self.facts = Reply()
        self._blocks: dict[int, Block] = {}  # By the adapter's own index.

    def take(self, piece: Any) -> None:
        reply = self.reply
        match piece:
            case str(text) | live.TextDelta(text):
                reply.text(encodable(text))
            case live.ReasoningDelta(text):
                reply.reasoning(encodable(text))
            case live.BlockStart(index, kind, name):
                self._blocks[index] = reply.start(kind, name)
            case live.ArgumentsDelta(text, index) if index in self._blocks:
                reply.arguments(self._blocks[index], encodable(text))
            case live.BlockEnd(index):
                reply.end(self._blocks.get(index))
            case Text(text, state) | Reasoning(text, state):
                block = reply.start("text" if type(piece) is Text else "reasoning")
                reply.write(block, encodable(text))
                block.state = state
                reply.end(block)
            case ToolCall():
                self._call(piece)
            case Usage() as usage:
                reply.usage = usage
            case live.UsageReported(usage):
                reply.usage = usage
            case Source(url, title):
                reply.source(url, title)
            case Reply():
                self._whole(piece)
            case _ if isinstance(piece, Part):
                reply.add(piece)
            case _:
                raise ConfigError(
                    f"A model adapter yielded {piece!r:.80}. Yield text, parts, a Usage, a Reply "
                    "or live events, with a BlockStart before the ArgumentsDeltas of its index."
                )

    def _call(self, call: ToolCall) -> None:
        block = self.reply.start("call", call.name, call.id)
        block.state, block.cut_off = call.state, call.cut_off
        self.reply.arguments(block, _arguments_text(call))
        self.reply.end(block)

    def _whole(self, whole: Reply) -> None:
        reply, self.facts = self.reply, whole
        for block, call in zip(reply.calls, whole.tool_calls, strict=False):
            if block.name == call.name:
                reply.whole_arguments(block, _arguments_text(call))
        for piece in (*(() if reply.blocks else whole.parts), *whole.sources):
            self.take(piece)
        if whole.usage != Usage():
            reply.usage = whole.usage
        reply.raw_finish_reason = whole.raw_finish_reason
        reply.refusal, reply.metadata = whole.refusal or "", whole.provider_metadata
        reply.billed, reply.hosted_usage = whole.billed, list(whole.hosted_usage)


def _arguments_text(call: ToolCall) -> str:
    return call.raw_arguments or "?" if call.arguments is None else to_json(call.arguments).decode()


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
