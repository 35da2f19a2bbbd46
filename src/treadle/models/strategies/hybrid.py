"""Tools both in the API's field and as XML, for servers that may drop or mangle the former."""

from typing import Any

from msgspec.structs import replace

from treadle.models.arguments import holds
from treadle.models.history import readable
from treadle.models.request import Request
from treadle.models.strategies import Reader
from treadle.models.strategies.markup import MarkupReader
from treadle.models.strategies.parameters import parameter_types, read_value
from treadle.models.strategies.scanner import ID_PREFIX, Piece
from treadle.models.strategies.xml import XML
from treadle.types.live import Emit
from treadle.types.messages import Message, Part, ToolCall, ToolResult
from treadle.types.reply import Reply
from treadle.types.schemas import Schema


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
        if isinstance(piece, str):  # A written call waits: the same call may follow natively.
            super().show(piece)

    def finish(self, reply: Reply) -> Reply:
        reply = super().finish(reply)
        parts = list(reply.parts)
        native: dict[str, dict[int, ToolCall]] = {}
        for place, part in enumerate(parts):
            if type(part) is ToolCall and _is_native(part):
                native.setdefault(part.name, {})[place] = part
        repeats = set()
        for place, part in enumerate(reply.parts):
            if type(part) is not ToolCall or _is_native(part):
                continue
            others = native.get(part.name, {})
            if any(self._has_all(other, part) for other in others.values()):
                repeats.add(place)
            elif lacking := [at for at, other in others.items() if self._has_all(part, other)]:
                repeats.add(place)  # The server dropped arguments from the native call.
                parts[lacking[0]] = others[lacking[0]] = replace(
                    others[lacking[0]], arguments=part.arguments, raw_arguments=part.raw_arguments
                )
            elif self.emit:
                super().show(part)
        return replace(reply, parts=tuple(p for at, p in enumerate(parts) if at not in repeats))

    def _has_all(self, call: ToolCall, other: ToolCall) -> bool:
        """Whether `call` says all that `other` does. An unreadable call outweighs a bare one."""
        if call.arguments is None or other.arguments is None:
            return call.arguments != {} and not other.arguments
        return holds(
            self._meaning(call.name, call.arguments, True),
            self._meaning(call.name, other.arguments, False),
        )

    def _meaning(self, tool: str, arguments: dict[str, Any], with_defaults: bool) -> dict[str, Any]:
        """The arguments, less the differences that two spellings of one call can have."""
        schema = self.schemas.get(tool, {})
        declared = schema.get("properties", {}).items() if with_defaults else ()
        values = {name: each.get("default") for name, each in declared if isinstance(each, dict)}
        for name, value in arguments.items():
            types = parameter_types(schema, name)
            values[name] = read_value(value.strip(), types) if isinstance(value, str) else value
        return {name: value for name, value in values.items() if value is not None}


def _is_native(part: Part) -> bool:
    if type(part) is ToolCall:
        return not part.id.startswith(ID_PREFIX)
    return type(part) is ToolResult and not part.call_id.startswith(ID_PREFIX)
