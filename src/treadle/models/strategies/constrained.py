"""Tools in prose, and each reply decoded under a JSON Schema, so that its calls are well formed.

Asked whether to call or to answer, a small model answers, and makes the facts up. It is far better
at choosing among names. So a reply is `{"reply": [{"tool": NAME, "arguments": ...}, ...]}`, and an
answer is the choice of the tool "none". After results, it may be a bare `{"answer": ...}`.

Such a model also names tools that have nothing to do with the request. So the schema makes it say
whether the tool is related before it writes any arguments, and answer if it is not.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from treadle.models.request import Request
from treadle.models.schemas import portable, with_local_refs
from treadle.models.strategies import Reader, remembered
from treadle.models.strategies.constrained_scanner import (
    NO_TOOL,
    RELATED,
    ReplyScanner,
    TypedReplyScanner,
)
from treadle.models.strategies.history import Quoting, TextStrategy, merged
from treadle.models.strategies.markup import MarkupReader
from treadle.models.strategies.prose import as_json, describe_tools
from treadle.models.toolset import ToolSet
from treadle.types.live import Emit
from treadle.types.messages import Message, Text, ToolCall, ToolResult
from treadle.types.schemas import Schema
from treadle.types.settings import ToolSpec

# Small models are swayed by each word here, the keys too: measure any change with
# benchmarks/strategies.
HOW_TO_REPLY = """\
Reply in JSON. You know nothing of the present moment or of the user's affairs except through \
tools. If a tool does exactly what the user needs, reply \
{"reply": [{"tool": NAME, "is_related_to_request": ..., "arguments": ...}]}, \
with an item for each thing that was asked. \
If every tool is for something else, or for small talk and general knowledge, reply \
{"reply": [{"tool": "none", "answer": "..."}]}."""
# Without this, a small model makes the same call again and again.
AFTER_RESULTS = """
If a part of the request is still to do, call the tool for it. Otherwise reply {"answer": "..."}."""

_ENFORCED = (
    *("type", "enum", "const", "required", "format", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_MAX_COUNT = 100  # A grammar has a rule for each repeat, and llama.cpp refuses thousands.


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
        arguments = self.quoting.mark(call.arguments or {})
        return as_json({"tool": call.name, RELATED: True, "arguments": arguments})

    def result_frame(self, result: ToolResult) -> tuple[str, str]:
        outcome = "failed" if result.is_error else "returned"
        return f"<tool_response>\n{self.defuse(result.name)} {outcome}: ", "\n</tool_response>"

    def rewrite(self, message: Message, schemas: dict[str, Schema]) -> Message:
        if message.role != "assistant":
            given = super().rewrite(message, schemas)
            if message.role == "tool" and schemas:
                return replace(given, content=merged((*given.parts, Text(AFTER_RESULTS))))
            return given
        items = [self.write_call(part, {}) for part in message.parts if type(part) is ToolCall]
        if not items and not schemas:
            return message
        if message.text or not items:
            items.insert(0, f'{{"tool": "{NO_TOOL}", "answer": {_answer(message.text)}}}')
        states = (part.state for part in message.parts if type(part) is Text and part.state)
        others = [part for part in message.parts if not isinstance(part, Text | ToolCall)]
        written = Text(f'{{"reply": [{", ".join(items)}]}}', next(states, None))
        return replace(message, content=(*others, written))

    def encode(self, request: Request) -> Request:
        encoded = super().encode(request)
        return replace(encoded, output_schema=self._schema(request)) if request.tools else encoded

    def reader(self, request: Request, emit: Emit | None) -> Reader | None:
        scanner = ReplyScanner if request.output_schema is None else TypedReplyScanner
        return MarkupReader(scanner, request, emit, self.quoting) if request.tools else None

    def _schema(self, request: Request) -> Schema:
        if request.forced_tool is None and request.output_schema is None:
            return ToolSet.of(request.tools).derived(reply_schema, None, None)
        basis = (request.tools, request.forced_tool, request.output_schema)
        return remembered(request, (self, "schema"), basis, lambda: reply_schema(*basis))


def _answer(text: str) -> str:
    """A past answer as JSON. A typed one is JSON already."""
    try:
        if text.startswith(("{", "[")):
            return as_json(msgspec.json.decode(text))
    except (ValueError, RecursionError):
        pass
    return as_json(text)


def reply_schema(tools: Sequence[ToolSpec], forced: str | None, output: Schema | None) -> Schema:
    """Calls or an answer. Both are optional fields, since some APIs refuse a root `anyOf`."""
    definitions: dict[str, Schema] = {}

    def embedded(root: Schema, prefix: str) -> Schema:
        """Each schema has definitions of its own, whose names may clash with another's."""
        for name, definition in root.get("$defs", {}).items():
            definitions[prefix + name] = _decodable(definition, prefix)
        return _decodable(root, prefix)

    calls = [
        _closed(
            **_choice([tool.name], is_related=True),
            arguments=embedded(portable(tool.parameters), f"tool{place}-"),
        )
        for place, tool in enumerate(tools)
        if forced in (None, tool.name)
    ]
    listed = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if forced:
        schema = _closed(reply=listed)
    else:
        text = {"type": "string"}
        answer = text if output is None else embedded(with_local_refs(output), "output-")
        unrelated = _choice([tool.name for tool in tools], is_related=False)
        none = {"tool": text | {"enum": [NO_TOOL]}}
        answers = [_closed(**opening, answer=answer) for opening in (none, unrelated)]
        direct = listed | {"items": {"anyOf": answers}, "maxItems": 1}
        schema = _closed(reply={"anyOf": [listed, direct]}, answer=answer) | {"required": []}
    return schema | {"$defs": definitions} if definitions else schema


def _choice(names: list[str], *, is_related: bool) -> dict[str, Schema]:
    return {
        "tool": {"type": "string", "enum": names},
        RELATED: {"type": "boolean", "enum": [is_related]},
    }


def _closed(**fields: Schema) -> Schema:
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


def _decodable(node: Any, prefix: str) -> Schema:
    """The part of a schema that decoders can follow. Validation catches what this lets through."""
    if not isinstance(node, dict):
        return {}
    options = node.get("anyOf") or node.get("oneOf") or node.get("allOf") or ()
    if options or "$ref" in node:
        # Decoders cannot hold a value to two schemas at once.
        if "properties" in node or len(node.get("allOf", ())) > 1:
            return {"type": node["type"]} if "type" in node else {}
        if "$ref" in node:
            return {"$ref": node["$ref"].replace("#/$defs/", f"#/$defs/{prefix}", 1)}
        return {"anyOf": [_decodable(option, prefix) for option in options]}
    kept = {key: node[key] for key in _ENFORCED if key in node}
    kept |= {key: node[key] for key in _COUNTS if key in node and node[key] <= _MAX_COUNT}
    if "properties" in node:
        fields = {name: _decodable(field, prefix) for name, field in node["properties"].items()}
        undeclared: Schema = {name: {} for name in node.get("required", ()) if name not in fields}
        kept |= {"properties": fields | undeclared, "additionalProperties": False}
    if node.get("patternProperties"):
        kept["additionalProperties"] = True
    elif extra := node.get("additionalProperties"):
        kept["additionalProperties"] = _decodable(extra, prefix) or True
    if "prefixItems" not in node:
        if "items" in node:
            kept["items"] = _decodable(node["items"], prefix)
    elif not node.get("items"):
        kept["prefixItems"] = [_decodable(item, prefix) for item in node["prefixItems"]]
    return kept
