"""Reading a JSON Schema, and rewriting it for the validator. The model sees the original."""

from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

Schema = dict[str, Any]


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
    """The same meaning, but a member of a union is entered only if its outline fits.

    Otherwise the errors of every member are listed at every level, which for a recursive union,
    such as a filter of `and`, `or` and `not`, takes exponential time.
    """

    def guarded(member: Any) -> Any:
        whole = (referent(member, root) or member) if isinstance(member, dict) else {}
        if "properties" not in whole:
            return member
        outline = _only(whole, "type", "required")
        outline["properties"] = {
            name: _only(field, "const", "enum") for name, field in whole["properties"].items()
        }
        if whole.get("additionalProperties") is False and "patternProperties" not in whole:
            outline["additionalProperties"] = False
        return {"if": outline, "then": member, "else": outline}

    def guard_members(part: Schema) -> Schema:
        unions = [key for key in ("anyOf", "oneOf") if isinstance(part.get(key), list)]
        return part | {key: list(map(guarded, part[key])) for key in unions}

    return _rewritten(root, guard_members)


def _only(schema: Any, *keys: str) -> Schema:
    return {key: schema[key] for key in keys if isinstance(schema, dict) and key in schema}


def _rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    if isinstance(schema, list):
        return [_rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return change({key: _rewritten(item, change) for key, item in schema.items()})
