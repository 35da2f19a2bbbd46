"""The JSON Schema that a reply of the `constrained` strategy is held to."""

from collections.abc import Sequence
from typing import Any

from treadle.models.schemas import Schema, portable, with_local_refs
from treadle.types.settings import ToolSpec

_ENFORCED = (
    *("type", "enum", "const", "required", "format", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
)
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_MAX_COUNT = 100  # A grammar has a rule for each repeat, and llama.cpp refuses thousands.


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
            name={"type": "string", "enum": [tool.name]},
            arguments=embedded(portable(tool.parameters), f"tool{place}-"),
        )
        for place, tool in enumerate(tools)
        if forced in (None, tool.name)
    ]
    listed = {"type": "array", "items": {"anyOf": calls}, "minItems": 1}
    if forced:
        schema = _closed(calls=listed)
    else:
        text = {"type": "string"}
        answer = text if output is None else embedded(with_local_refs(output), "output-")
        schema = _closed(calls=listed, answer=answer) | {"required": []}
    return schema | {"$defs": definitions} if definitions else schema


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
