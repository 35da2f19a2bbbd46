"""What a tool's JSON Schema says of its parameters, for strategies that spell them out."""

from collections.abc import Iterator
from typing import Any

from treadle.models.schemas import JSON_TYPES, choices, resolve_ref

Schema = dict[str, Any]


def branches(schema: Any, root: Schema, seen: set[int] | None = None) -> Iterator[Schema]:
    """The schema and all that it refers to or combines, each once."""
    seen = set() if seen is None else seen
    waiting = [schema]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            for keyword in ("allOf", "oneOf", "anyOf"):
                if keyword in node:
                    waiting += reversed(node[keyword])
            if "$ref" in node:
                waiting.append(resolve_ref(root, str(node["$ref"])))


def types_of(schema: Any, root: Schema) -> list[str]:
    """The JSON types that a schema allows. An empty list means any."""
    found: list[str] = []
    for node in branches(schema, root):
        named = node.get("type") or [JSON_TYPES.get(type(v), "string") for v in choices(node)]
        found += [named] if isinstance(named, str) else named
    return list(dict.fromkeys(found))


def declarations(root: Schema, name: str) -> list[Any]:
    """The schemas that the branches of the root give to one argument."""
    nodes = list(branches(root, root))
    named = [node["properties"][name] for node in nodes if name in node.get("properties", ())]
    return named or [n["additionalProperties"] for n in nodes if "additionalProperties" in n]


def parameter_types(root: Schema, name: str) -> list[str]:
    return types_of({"anyOf": declarations(root, name)}, root)
