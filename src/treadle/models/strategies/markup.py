"""Strategies whose calls are markup amid the text of a reply."""

from itertools import count, groupby
from typing import Any, ClassVar

from msgspec.structs import replace

from treadle.models.history import ONE_OFF
from treadle.models.request import Request
from treadle.models.strategies import Reader
from treadle.models.strategies.history import Quoting, TextStrategy
from treadle.models.strategies.prose import as_json
from treadle.models.strategies.scanner import Opened, Piece, Scanner
from treadle.models.toolset import ToolSet
from treadle.types.live import (
    ArgumentsDelta,
    BlockEnd,
    BlockStart,
    Emit,
    LiveEvent,
    ReasoningDelta,
    TextDelta,
)
from treadle.types.messages import Part, Text, ToolCall
from treadle.types.reply import Reply


class MarkupStrategy(TextStrategy):
    scanner: ClassVar[type[Scanner]]

    def reader(self, request: Request, emit: Emit | None) -> Reader | None:
        return MarkupReader(self.scanner, request, emit, self.quoting) if request.tools else None


class MarkupReader(Reader):
    """Takes calls out of the text, and numbers the blocks of the stream anew."""

    def __init__(
        self,
        scanner: type[Scanner],
        request: Request,
        emit: Emit | None,
        quoting: Quoting | None = None,
    ) -> None:
        super().__init__(emit)
        self.schemas = ToolSet.of(request.tools).schemas
        self._scanner = scanner
        self._quoting = quoting
        self._forced = request.forced_tool is not None
        self._live = scanner(self.schemas)
        self._indexes = count()
        self._renumbered: dict[int, int] = {}
        self._text_block: int | None = None
        self._call_block: int | None = None

    def feed(self, event: LiveEvent) -> None:
        if not self.emit:
            return
        if type(event) is TextDelta:
            for piece in self._live.feed(event.text):
                self.show(piece)
        elif type(event) is BlockStart:
            if event.kind != "text":
                self._renumbered[event.index] = self._start(event.kind, event.name)
        elif type(event) is BlockEnd:
            if event.index in self._renumbered:
                self.emit(BlockEnd(self._renumbered[event.index]))
        elif isinstance(event, ReasoningDelta | ArgumentsDelta):
            self.emit(replace(event, index=self._renumbered.get(event.index, event.index)))
        else:
            self.emit(event)

    def finish(self, reply: Reply) -> Reply:
        parts = list(map(self._unmarked, self._parted(reply.parts)))
        if self.emit:
            for piece in self._live.close():
                self.show(piece)
            self._end_text()
        if self._forced:  # History will not hold the line that forced the call.
            reply = replace(reply, origin=reply.origin.removesuffix(ONE_OFF) + ONE_OFF)
        called = reply.finish_reason == "stop" and any(type(part) is ToolCall for part in parts)
        reason = "tool_calls" if called else reply.finish_reason
        return replace(reply, parts=tuple(parts), finish_reason=reason)

    def show(self, piece: Piece) -> None:
        assert self.emit
        if isinstance(piece, str):
            if self._text_block is None:
                self._text_block = self._start("text")
            self.emit(TextDelta(piece, self._text_block))
        elif isinstance(piece, Opened):
            if piece.name:
                self._call_block = self._start("call", piece.name)
        else:
            index, self._call_block = self._call_block, None
            index = self._start("call", piece.name) if index is None else index
            if piece.arguments is not None:
                self.emit(ArgumentsDelta(as_json(self._unmarked(piece).arguments), index))
            self.emit(BlockEnd(index))

    def _unmarked(self, part: Any) -> Any:
        if self._quoting and type(part) is ToolCall:
            return replace(part, arguments=self._quoting.unmark(part.arguments))
        return part

    def _start(self, kind: Any, name: str = "") -> int:
        assert self.emit
        self._end_text()
        index = next(self._indexes)
        self.emit(BlockStart(index, kind, name))
        return index

    def _end_text(self) -> None:
        if self.emit and self._text_block is not None:
            self.emit(BlockEnd(self._text_block))
            self._text_block = None

    def _parted(self, parts: tuple[Part, ...]) -> list[Part]:
        """One scanner reads all the text parts, since markup may run from one into the next."""
        scanner = self._scanner(self.schemas)
        last = max((place for place, part in enumerate(parts) if type(part) is Text), default=-1)
        parted: list[Part] = []
        for place, part in enumerate(parts):
            if type(part) is not Text:
                parted.append(part)
                continue
            pieces = scanner.feed(part.text) + (scanner.close() if place == last else [])
            found: list[Part] = []
            for kind, run in groupby(pieces, type):
                if kind is str:
                    found.append(Text("".join(map(str, run))))
                else:
                    found += [piece for piece in run if isinstance(piece, ToolCall)]
            if part.state is not None:
                text = found.pop(0) if found and type(found[0]) is Text else Text("")
                parted.append(replace(text, state=part.state))
            parted += found
        return parted
