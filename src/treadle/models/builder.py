"""Collects the pieces of one reply as they arrive, and tells the listener about each."""

from base64 import b64decode
from collections.abc import Callable, Container, Mapping
from typing import Any, Literal

from msgspec import Struct, convert, field
from msgspec.structs import asdict, astuple, replace

from treadle.errors import ModelError
from treadle.models.arguments import agreed, holds, is_deeper, is_whole, read_arguments, to_json
from treadle.models.schemas import renamed
from treadle.types.data import encodable, new_id
from treadle.types.live import (
    ArgumentsDelta,
    BlockEnd,
    BlockStart,
    Emit,
    HostedProgress,
    LiveEvent,
    ReasoningDelta,
    TextDelta,
    UsageReported,
)
from treadle.types.messages import HostedCall, Image, Opaque, Part, Reasoning, Text, ToolCall
from treadle.types.reply import FinishReason, Pricing, Reply, Source, Usage

Kind = Literal["text", "reasoning", "call"]
_DELTAS: dict[Kind, Callable[[str, int], LiveEvent]] = {
    "text": TextDelta,
    "reasoning": ReasoningDelta,
    "call": ArgumentsDelta,
}
_INT = frozenset([int])
_NO_USAGE = Usage()
_MAX_HOSTED_RESULT = 4000  # The log has the whole of it in the provider's own block.
_MAX_DEPTH = 200
"""Arguments near the recursion limit could be logged, and then never sent or read again."""


class Block(Struct, eq=False):
    """A part in the making."""

    kind: Kind
    index: int
    name: str = ""
    id: str = ""
    pieces: list[str] = field(default_factory=list)
    state: dict[str, Any] | None = None
    open: bool = True
    cut_off: bool = False
    opening: str = ""
    """A call's arguments as the event that began it gave them."""
    closings: tuple[str, ...] = ()
    """A call's arguments as each later event gave them, all at once."""

    def written(self) -> str:
        """All that has arrived. For a call, that is what the versions of its arguments agree on."""
        text = "".join(self.pieces)
        if not (self.opening or self.closings):
            return text
        versions = [each for each in (self.opening, text, *self.closings) if each]
        return versions[0] if len(set(versions)) == 1 else agreed(versions)

    def is_bare(self) -> bool:
        """Whether no argument of this call has arrived."""
        return read_arguments(self.written()) == {}


class ReplyBuilder:
    """A parser writes the blocks of a reply here, and sets its usage and finish reason."""

    def __init__(
        self,
        emit: Emit | None,
        tool_names: Mapping[str, str] | None = None,
        searching: bool = False,
        parameterless: Container[str] = (),
        property_names: Mapping[str, str] | None = None,
    ) -> None:
        self.emit = emit
        self.listener_error: Exception | None = None
        """What `emit` raised. The response is not to blame for it."""
        self.tool_names = tool_names or {}
        """The real names of the tools that go by another on the wire."""
        self.property_names = property_names
        """Likewise for the properties of their arguments."""
        self.searching = searching
        """The request asked for a web search."""
        self.parameterless = parameterless
        """The tools that take no arguments, so that none can have been lost."""
        self.blocks: list[Block | Part] = []
        self.usage = _NO_USAGE
        self.hosted_usage: list[tuple[str, Usage]] = []
        self.billed: float | None = None
        self.finish_reason: FinishReason | None = None
        self.raw_finish_reason: str | None = None
        self.refusal = ""
        self.model_id = ""
        self.metadata: dict[str, Any] = {}
        self._sources: dict[str, Source] = {}
        self._text: Block | None = None
        self._reasoning: Block | None = None

    def tell(self, event: LiveEvent) -> None:
        """Pass a live event to the listener. Call it only if there is an `emit`."""
        try:
            self.emit(event)  # type: ignore[misc]  # Callers make no event unless there is `emit`.
        except Exception as error:
            self.listener_error = error
            raise

    def start(self, kind: Kind, name: str = "", id: str = "") -> Block:
        """Begin a block. Calls stay open side by side; any other block ends here."""
        if last := self._text or self._reasoning:
            self.end(last)
        block = Block(kind, len(self.blocks), name and self.real_name(name), id)
        self.blocks.append(block)
        if kind == "text":
            self._text = block
        elif kind == "reasoning":
            self._reasoning = block
        if self.emit:
            self.tell(BlockStart(block.index, kind, block.name))
        return block

    @property
    def calls(self) -> list[Block]:
        """The blocks that are tool calls, in order."""
        return [block for block in self.blocks if type(block) is Block and block.kind == "call"]

    def call(self, name: str, id: str) -> Block:
        """Begin a call, unless it was announced before and is still waiting for its arguments."""
        last = self.blocks[-1] if id and self.blocks else None
        named = (id, self.real_name(name))
        if type(last) is Block and (last.id, last.name) == named and last.is_bare():
            return last
        return self.start("call", name, id)

    def real_name(self, name: str) -> str:
        """Some servers leave a token of the template on it, as in `find<|channel|>commentary`."""
        return self.tool_names.get(name.partition("<|")[0] if "<|" in name else name, name)

    def end(self, block: Block | None) -> None:
        """Close a block, if it is open."""
        if block and block.open:
            block.open = False
            if block.kind != "call":
                self._text = self._reasoning = None
            if self.emit:
                if not block.pieces and (unstreamed := block.written()):
                    self.tell(ArgumentsDelta(unstreamed, block.index))
                self.tell(BlockEnd(block.index))

    def text(self, piece: str) -> Block:
        """Add to the open block of text, or start one."""
        block = self._text or self.start("text")
        if piece:
            block.pieces.append(piece)
            if self.emit:
                try:  # This is `tell` written out, which spares each token a call.
                    self.emit(TextDelta(piece, block.index))
                except Exception as error:
                    self.listener_error = error
                    raise
        return block

    def reasoning(self, piece: str) -> Block:
        """Add to the open block of reasoning, or start one."""
        block = self._reasoning or self.start("reasoning")
        if piece:
            block.pieces.append(piece)
            if self.emit:
                self.tell(ReasoningDelta(piece, block.index))
        return block

    def arguments(self, call: Block, piece: str) -> None:
        """Add a piece of a call's JSON."""
        call.pieces.append(piece)
        if self.emit:
            try:  # As in `text`.
                self.emit(ArgumentsDelta(piece, call.index))
            except Exception as error:
                self.listener_error = error
                raise

    def whole_arguments(self, call: Block, text: str) -> None:
        """Take arguments that come all at once, whether or not they were also streamed."""
        if text:
            call.closings += (text,)

    def write(self, block: Block, piece: str) -> None:
        """Add to any block, which need not be the latest."""
        block.pieces.append(piece)
        if self.emit and block.open:
            self.tell(_DELTAS[block.kind](piece, block.index))

    def add(self, part: Part) -> None:
        """Take a finished part that listeners are not shown."""
        self.end(self._text or self._reasoning)
        self.blocks.append(part)

    def opaque(self, state: dict[str, Any]) -> None:
        """Add a block that only this provider understands."""
        self.add(Opaque(state))

    def hosted(self, id: str | None, name: str, arguments: Any) -> None:
        """Note a call that the provider makes itself."""
        given = arguments if type(arguments) is dict else {}
        call = HostedCall(encodable(id or f"hosted_{new_id()}"), encodable(name), given)
        self.add(call)
        if self.emit:
            self.tell(HostedProgress(call))

    def hosted_result(self, id: str | None, result: Any, is_error: bool = False) -> None:
        """Finish that call or, with no id, the latest."""
        for place in reversed(range(len(self.blocks))):
            if type(call := self.blocks[place]) is HostedCall and id in (None, call.id):
                text = result if type(result) is str else to_json(result).decode() if result else ""
                call = replace(call, result=text[:_MAX_HOSTED_RESULT], is_error=is_error)
                self.blocks[place] = call
                return self.tell(HostedProgress(call)) if self.emit else None

    def image(self, data: str, media_type: str, state: dict[str, Any] | None = None) -> None:
        """Take an image that the model made, as base64."""
        try:
            standard = data.replace("-", "+").replace("_", "/")  # Either alphabet may come.
            self.add(Image(b64decode(standard), encodable(media_type), state=state))
        except ValueError as error:
            raise ModelError(f"The reply's image is damaged: {error}", retryable=True) from None

    def source(self, url: str | None, title: str | None = None) -> None:
        """Note a page that was used. Each URL counts once."""
        if url and not (url in self._sources and self._sources[url].title):
            self._sources[url] = Source(encodable(url), encodable(title or ""))

    def build(
        self, model: str, provider: str = "", origin: str = "", pricing: Pricing | None = None
    ) -> Reply:
        """A field of the wrong type raises here. Saved, it would make its log unreadable."""
        reason, usage = self.finish_reason or "stop", _counted(self.usage)
        parts: list[Part] = []
        calls: dict[int, bool] = {}
        for block in self.blocks:
            if not isinstance(block, Block):
                parts.append(block)
                continue
            text = encodable(block.written())
            if block.kind == "call":
                calls[len(parts)] = block.open
                parts.append(self._finished_call(block, text))
            elif text or block.state:
                parts.append((Text if block.kind == "text" else Reasoning)(text, block.state))
            self.end(block)
        if len(calls) > 1:
            parts = _without_misplaced(parts, calls)
        if reason in ("stop", "tool_calls"):  # Providers say either, whichever is so.
            reason = "tool_calls" if ToolCall in map(type, parts) else "stop"
            if self.refusal and reason == "stop":
                reason = "refusal"
        if self.emit and usage.total_tokens:
            self.tell(UsageReported(usage))
        return Reply(
            tuple(parts),
            usage,
            reason,
            None if self.raw_finish_reason is None else encodable(self.raw_finish_reason),
            encodable(self.refusal) if self.refusal else None,
            tuple(self._sources.values()),
            encodable(self.model_id or model),
            provider,
            origin,
            self.metadata,
            pricing,
            self.billed,
            hosted_usage=tuple([(encodable(name), _counted(it)) for name, it in self.hosted_usage]),
        )

    def _finished_call(self, block: Block, text: str) -> ToolCall:
        id, name = encodable(block.id or f"call_{new_id()}"), encodable(block.name)
        arguments = read_arguments(text) if text else {}
        if self.finish_reason in ("length", "refusal"):
            could_go_on = block.open or block is self.blocks[-1]
            is_unfinished = could_go_on if arguments == {} else not is_whole(text.strip())
        else:  # With no finish reason, a gateway may have ended the stream after the call's name.
            is_unfinished = block.open and not text and self.finish_reason is None
            is_unfinished &= name not in self.parameterless
        if block.cut_off or is_unfinished:
            return ToolCall(id, name, None, text, cut_off=True, state=block.state)
        if len(text) > _MAX_DEPTH and arguments and is_deeper(arguments, _MAX_DEPTH):
            arguments = None
        if self.property_names:
            arguments = renamed(arguments, self.property_names)
        return ToolCall(id, name, arguments, text if arguments is None else "", state=block.state)


def _counted(usage: Usage) -> Usage:
    is_sound = _INT.issuperset(map(type, astuple(usage)))
    return usage if is_sound else convert(asdict(usage), Usage, strict=False)


def _without_misplaced(parts: list[Any], is_open: dict[int, bool]) -> list[Part]:
    """The parts, in which a call is unreadable if some of its arguments may have gone elsewhere.

    `is_open` has the place of each call, and whether the server left that call open.
    """
    calls = [parts[place] for place in is_open]
    strays = [place for place in is_open if not parts[place].name]
    # Arguments that came under no name are left out if a named call has them too.
    given = {to_json(call.arguments) for call in calls if strays and call.name and call.arguments}
    repeats = {place for place in strays if to_json(parts[place].arguments) in given}
    has_garbled = any(call.arguments is None for call in calls)
    by_size = sorted(calls, key=lambda call: len(call.arguments or ()))
    fullest = {(call.id, call.name): call.arguments for call in by_size}
    for place, call in zip(is_open, calls, strict=True):
        best = fullest[call.id, call.name]
        is_draft = best != call.arguments and holds(best, call.arguments)
        if is_draft or (call.arguments == {} and (strays or (has_garbled and is_open[place]))):
            parts[place] = replace(call, arguments=None)
    return [part for place, part in enumerate(parts) if place not in repeats]
