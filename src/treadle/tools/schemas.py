"""Reading a JSON Schema, and rewriting it for the validator. The model sees the original."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

Schema = dict[str, Any]
_ORIGINAL = "as-written"


def referent(schema: Schema, root: Schema) -> Schema | None:
    """What a schema's `$ref` points at, if that is within the same document."""
    pointer = schema.get("$ref")
    if isinstance(pointer, str) and pointer.startswith("#"):
        with suppress(LookupError, TypeError):
            found: Any = reduce(getitem, pointer.split("/")[1:], root)
            return found if isinstance(found, dict) else None
    return None


def without_remote_links(schema: Any) -> Any:
    """What other documents describe goes unchecked, since they are never fetched."""
    return _rewritten(
        schema,
        lambda part: {
            key: item
            for key, item in part.items()
            if key not in ("$ref", "$schema") or not isinstance(item, str) or item.startswith("#")
        },
    )


def opened(schema: Any) -> Any:
    """The schema with unknown fields allowed everywhere."""
    closed = ("additionalProperties", False)
    return _rewritten(schema, lambda part: dict(pair for pair in part.items() if pair != closed))


def with_guarded_unions(root: Schema) -> Any:
    """The same meaning, but the errors of a recursive union take no exponential time to list.

    A member is entered only if its outline fits. If no member of an `anyOf` takes a value and
    several outlines fit, only the first that may lead deeper is entered.
    """

    def whole(member: Any) -> Schema:
        return (referent(member, root) or member) if isinstance(member, dict) else {}

    def guarded(member: Any) -> Any:
        outline = _outline(whole(member))
        return {"if": outline, "then": member, "else": outline} if outline else member

    def deep_outline(member: Any) -> Schema | None:
        return _outline(whole(member)) if "$ref" in repr(whole(member)) else None

    def first_deep(members: list[Any]) -> Iterator[Any]:
        earlier: list[Schema] = []
        for member in members:
            outline = deep_outline(member)
            if outline and earlier:  # As `null`, it is not taken for the one that was meant.
                yield {"if": {"anyOf": earlier}, "then": {"type": "null"}, "else": guarded(member)}
            else:
                yield guarded(member)
            earlier = [*earlier, outline] if outline else earlier

    def guard_members(part: Schema) -> Schema:
        members = part.get("anyOf")
        if isinstance(members, list) and len([*filter(deep_outline, members)]) > 1:
            taken = {"anyOf": _rewritten(members, _to_original)}
            explained = {"if": taken, "else": {"anyOf": list(first_deep(members))}}
            part = part | {"allOf": [*part.get("allOf", ()), explained]}
            del part["anyOf"]
        unions = [key for key in ("anyOf", "oneOf") if isinstance(part.get(key), list)]
        return part | {key: list(map(guarded, part[key])) for key in unions}

    rewritten = _rewritten(root, guard_members)
    original = {key: it for key, it in root.items() if key not in ("$id", "$schema")}
    definitions = rewritten.get("$defs", {}) | {_ORIGINAL: _rewritten(original, _to_original)}
    return rewritten | {"$defs": definitions}


def _to_original(part: Schema) -> Schema:
    pointer, base = part.get("$ref"), f"#/$defs/{_ORIGINAL}"
    is_local = isinstance(pointer, str) and pointer.partition("/")[0] == "#"
    return (
        part | {"$ref": base + part["$ref"][1:]} if is_local and base not in part["$ref"] else part
    )


def _outline(schema: Schema) -> Schema | None:
    """What can be asked of an object without looking into its fields."""
    if "properties" not in schema:
        return None
    outline = _only(schema, "type", "required")
    outline["properties"] = {
        name: _only(field, "const", "enum") for name, field in schema["properties"].items()
    }
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        outline["additionalProperties"] = False
    return outline


def _only(schema: Any, *keys: str) -> Schema:
    return {key: schema[key] for key in keys if isinstance(schema, dict) and key in schema}


def _rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    if isinstance(schema, list):
        return [_rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return change({key: _rewritten(item, change) for key, item in schema.items()})
