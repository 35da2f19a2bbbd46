"""Tools in prose, and each reply decoded under a JSON Schema, so that its calls are well formed.

A reply is `{"calls": [{"name": ..., "arguments": ...}, ...]}` or `{"answer": ...}`.
"""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from treadle.models.offers import once_an_offer
from treadle.models.request import Request
from treadle.models.strategies.base import Reader, remembered
from treadle.models.strategies.constrained_scanner import ReplyScanner, TypedReplyScanner
from treadle.models.strategies.constrained_schema import reply_schema
from treadle.models.strategies.history import TextStrategy
from treadle.models.strategies.markup import MarkupReader
from treadle.models.strategies.prose import as_json, describe_tools
from treadle.models.strategies.quoting import Quoting
from treadle.models.strategies.schemas import Schema
from treadle.types.live import Emit
from treadle.types.messages import Message, Text, ToolCall, ToolResult
from treadle.types.settings import ToolSpec

# Small models are swayed by each word here, the keys too: measure any change with
# benchmarks/strategies. "tool_calls" and "function_calls" make them call tools that do not fit.
HOW_TO_REPLY = """\
Reply in JSON. If a tool does exactly what the user asks, reply \
{"calls": [{"name": ..., "arguments": ...}]}. \
If no tool does, or for small talk and general knowledge, reply {"answer": "..."}."""


class Constrained(TextStrategy):
    quoting: Quoting = Quoting("<", r"\s{0,16}/?\s{0,16}tool_response")

    def instructions(self, tools: Sequence[ToolSpec]) -> str:
        return f"You have these tools:\n\n{describe_tools(tools)}\n\n{HOW_TO_REPLY}"

    def system_text(self, request: Request) -> str:
        text = super().system_text(replace(request, output_schema=None))
        if request.output_schema is None:
            return text
        # A schema steers decoding, but the model is not shown it.
        shape = f"The answer is JSON that matches this schema:\n{as_json(request.output_schema)}"
        return f"{text}\n\n{shape}".lstrip()

    def write_call(self, call: ToolCall, schema: Schema) -> str:
        return as_json({"name": call.name, "arguments": self.quoting.mark(call.arguments or {})})

    def result_frame(self, result: ToolResult) -> tuple[str, str]:
        outcome = "failed" if result.is_error else "returned"
        return f"<tool_response>\n{self.defuse(result.name)} {outcome}: ", "\n</tool_response>"

    def rewrite(self, message: Message, schemas: dict[str, Schema]) -> Message:
        if message.role != "assistant":
            return super().rewrite(message, schemas)
        calls = [self.write_call(part, {}) for part in message.parts if type(part) is ToolCall]
        if not calls and not schemas:
            return message
        fields = [f'"answer": {_answer(message.text)}'] if message.text or not calls else []
        if calls:
            fields.append(f'"calls": [{", ".join(calls)}]')
        states = (part.state for part in message.parts if type(part) is Text and part.state)
        others = [part for part in message.parts if not isinstance(part, Text | ToolCall)]
        written = Text(f"{{{', '.join(fields)}}}", next(states, None))
        return replace(message, content=(*others, written))

    def encode(self, request: Request) -> Request:
        encoded = super().encode(request)
        return replace(encoded, output_schema=self._schema(request)) if request.tools else encoded

    def reader(self, request: Request, emit: Emit | None) -> Reader | None:
        scanner = ReplyScanner if request.output_schema is None else TypedReplyScanner
        return MarkupReader(scanner, request, emit, self.quoting) if request.tools else None

    def _schema(self, request: Request) -> Schema:
        if request.forced_tool is None and request.output_schema is None:
            return _usual_schema(request.tools)
        basis = (request.tools, request.forced_tool, request.output_schema)
        return remembered(request, (self, "schema"), basis, lambda: reply_schema(*basis))


@once_an_offer
def _usual_schema(tools: Sequence[ToolSpec]) -> Schema:
    return reply_schema(tools, None, None)


def _answer(text: str) -> str:
    """A past answer as JSON. A typed one is JSON already."""
    try:
        if text.startswith(("{", "[")):
            return as_json(msgspec.json.decode(text))
    except (ValueError, RecursionError):
        pass
    return as_json(text)
