"""Reading a JSON Schema, and rewriting it for the validator. The model sees the original."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
_ORIGINAL = "as-written"


def parts_of(schemas: list[Any], root: Schema) -> list[Schema]:
    """These schemas, and the others that certainly describe the same object or array."""
    parts: dict[int, Schema] = {}
    for schema in (waiting := list(schemas)):
        if type(schema) is dict and id(schema) not in parts:
            parts[id(schema)] = schema
            members = [member for member in schema.get("anyOf", ()) if member != {"type": "null"}]
            waiting += [*schema.get("allOf", ()), *(members if len(members) == 1 else ())]
            waiting.append(_referent(schema, root))
    return list(parts.values())


def subschemas(schema: Any) -> Iterator[Schema]:
    """A schema and all the objects in it."""
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list):
        for item in schema.values() if isinstance(schema, dict) else schema:
            yield from subschemas(item)


def _referent(schema: Schema, root: Schema) -> Schema | None:
    """What a schema's `$ref` points at, if that is within the same document."""
    pointer = schema.get("$ref")
    if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
        return None
    found: Any = root
    with suppress(LookupError, TypeError, ValueError):
        for step in unquote(pointer).split("/")[1:]:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name) if type(found) is list else name]
        return found if type(found) is dict else None
    return None


def modernised(schema: Any) -> Any:
    """In today's draft, without links to other documents, which are never fetched."""

    def change(part: Schema) -> Schema:
        for key in ("$ref", "$schema", "$id"):
            # An `$id` is the other way round: older drafts let it be a bare fragment.
            if isinstance(link := part.get(key), str) and link.startswith("#") == (key == "$id"):
                del part[key]
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if type(part.get(flag)) is bool and part.pop(flag) and bound in part:
                part[flag] = part.pop(bound)
        if isinstance(part.get("items"), list):
            part |= {"prefixItems": part["items"], "items": part.pop("additionalItems", True)}
        return part

    return _rewritten(schema, change)


def opened(schema: Any) -> Any:
    """The schema with unknown fields allowed everywhere."""
    closed = ("additionalProperties", False)
    return _rewritten(schema, lambda part: dict(pair for pair in part.items() if pair != closed))


def for_explaining(schema: Schema) -> Any:
    """The same meaning, in a form whose errors the validator lists quickly."""

    def judge_keys_together(part: Schema) -> Schema:
        if "propertyNames" in part:  # The error of each bad key would hold a copy of the object.
            together = {"not": {"not": {"propertyNames": part.pop("propertyNames")}}}
            part["allOf"] = [*part.get("allOf", ()), together]
        return part

    schema = _rewritten(schema, judge_keys_together)
    return _with_guarded_unions(schema) if "$ref" in repr(schema) else schema


def _with_guarded_unions(root: Schema) -> Any:
    """Otherwise the errors of a recursive union take exponential time to list.

    A member is entered only if its outline fits. If no member of an `anyOf` takes a value and
    several outlines fit, only the first that may lead deeper is entered.
    """

    def whole(member: Any) -> Schema:
        return (_referent(member, root) or member) if isinstance(member, dict) else {}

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
