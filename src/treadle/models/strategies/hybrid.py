"""Tools both in the API's field and as XML, for servers that may drop or mangle the former."""

from typing import Any

from msgspec.structs import replace

from treadle.models.history import readable
from treadle.models.request import Request
from treadle.models.strategies.base import Reader
from treadle.models.strategies.markup import MarkupReader
from treadle.models.strategies.scanner import ID_PREFIX, Piece
from treadle.models.strategies.schemas import Schema, parameter_types
from treadle.models.strategies.values import read_value
from treadle.models.strategies.xml import XML
from treadle.types.live import Emit
from treadle.types.messages import Message, Part, ToolCall, ToolResult
from treadle.types.reply import Reply


class Hybrid(XML):
    invitation = "Call a tool through the API if you can. Otherwise, and never as well, write:"

    def encode(self, request: Request) -> Request:
        encoded = super().encode(replace(request, forced_tool=None))
        return replace(encoded, tools=request.tools, forced_tool=request.forced_tool)

    def rewrite(self, message: Message, schemas: dict[str, Schema]) -> Message:
        """An exchange goes back as it came: a server that ignores tools drops results too."""
        if not any(map(_is_native, message.parts)):
            return super().rewrite(message, schemas)
        if message.role != "tool":
            return message
        results = [
            replace(part, content=tuple(map(self.defused, part.content)))
            if type(part) is ToolResult
            else part
            for part in map(readable, message.parts)
        ]
        return Message("tool", tuple(results))

    def reader(self, request: Request, emit: Emit | None) -> Reader | None:
        unforced = replace(request, forced_tool=None)
        return _HybridReader(self.scanner, unforced, emit, self.quoting) if request.tools else None


class _HybridReader(MarkupReader):
    def show(self, piece: Piece) -> None:
        if isinstance(piece, str):  # A written call waits: a native twin may follow it.
            super().show(piece)

    def finish(self, reply: Reply) -> Reply:
        reply = super().finish(reply)
        native: dict[str, list[Any]] = {}
        for call in reply.tool_calls:
            if _is_native(call):
                native.setdefault(call.name, []).append(self._meaning(call))
        parts = []
        for part in reply.parts:
            if type(part) is ToolCall and not _is_native(part):
                twins = native.get(part.name, ())
                if twins and (part.arguments is None or self._meaning(part) in twins):
                    continue
                if self.emit:
                    super().show(part)
            parts.append(part)
        return replace(reply, parts=tuple(parts))

    def _meaning(self, call: ToolCall) -> dict[str, Any] | None:
        """The arguments, less the differences that two spellings of one call can have."""
        if call.arguments is None:
            return None
        schema = self.schemas.get(call.name, {})
        declared = schema.get("properties", {}).items()
        values = {name: each.get("default") for name, each in declared if isinstance(each, dict)}
        for name, value in call.arguments.items():
            types = parameter_types(schema, name)
            values[name] = read_value(value.strip(), types) if isinstance(value, str) else value
        return {name: value for name, value in values.items() if value is not None}


def _is_native(part: Part) -> bool:
    if type(part) is ToolCall:
        return not part.id.startswith(ID_PREFIX)
    return type(part) is ToolResult and not part.call_id.startswith(ID_PREFIX)
