"""Reading and rewriting JSON Schemas."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from treadle.tools.plain import levels

Schema = dict[str, Any]
_MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_DATA = ("default", "const", "enum", "examples", "discriminator")


def rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy with `change` applied to each subschema, from the inside out."""
    if isinstance(schema, list):
        return [rewritten(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _MAPS and isinstance(value, dict):
            copy[key] = {name: rewritten(item, change) for name, item in value.items()}
        elif key not in _DATA:
            copy[key] = rewritten(value, change)
    return change(copy)


def subschemas(schema: Any) -> list[Schema]:
    found: list[Schema] = []
    rewritten(schema, lambda part: found.append(part) or part)  # type: ignore[func-returns-value]
    return found


def fields_in(schema: Schema) -> list[tuple[str, Any]]:
    """The name and the schema of each field, at any depth."""
    layouts = (part.get("properties") for part in subschemas(schema))
    return [pair for layout in layouts if isinstance(layout, dict) for pair in layout.items()]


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

    return rewritten(schema, change)


def inlined(schema: Schema) -> Any:
    """With each definition written out in place, unless it holds itself."""
    definitions, cyclic = schema.get("$defs", {}), {}
    for name, definition in definitions.items():
        reached = _references(definition)
        for other in reached:  # It grows as definitions refer to others.
            reached += {*_references(definitions.get(other))}.difference(reached)
        if name in reached:
            cyclic[name] = definition

    def write_out(part: Schema) -> Any:
        name = part.get("$ref", "").rpartition("/")[2]
        if name in definitions and name not in cyclic:
            del part["$ref"]
            return rewritten(definitions[name], write_out) | part
        return part

    body = {key: it for key, it in schema.items() if key != "$defs"}
    return rewritten(body | {"$defs": cyclic} if cyclic else body, write_out)


def _references(schema: Any) -> list[str]:
    return [str(part["$ref"]).rpartition("/")[2] for part in subschemas(schema) if "$ref" in part]


def rooted(schema: Schema) -> Schema:
    """A copy with no `$ref` at its root."""
    return (_referent(schema, schema) or {}) | {k: it for k, it in schema.items() if k != "$ref"}


def hoisted(schemas: list[Schema]) -> tuple[list[Schema], Schema]:
    """The schemas without their `$defs`, and those for the schema that will hold them all."""
    bodies: list[Schema] = []
    known: Schema = {}
    for schema in schemas:
        if any(known.get(name, it) != it for name, it in schema.get("$defs", {}).items()):
            start = f"{len(bodies)}_"  # Two types of one name
            schema = json.loads(json.dumps(schema).replace('"#/$defs/', f'"#/$defs/{start}'))
            schema["$defs"] = {start + name: it for name, it in schema["$defs"].items()}
        known |= schema.get("$defs", {})
        bodies.append({key: it for key, it in schema.items() if key != "$defs"})
    return bodies, {"$defs": known} if known else {}


def look_alike(one: Schema, other: Schema) -> bool:
    """Whether these are records, and one could be written just as the other is."""
    if "properties" not in one or "properties" not in other:
        return False
    first, second = (it["properties"] for it in (one, other))
    needed = {*one.get("required", ()), *other.get("required", ())}
    needed |= {name for name, it in first.items() if "const" in it or len(it.get("enum", ())) == 1}

    def rules(field: Any) -> Any:
        return rewritten(field, lambda part: part | {"description": "", "default": None})

    return all(it in first and rules(first[it]) == rules(second.get(it)) for it in needed)


def overlap(schema: Schema, *unions: str) -> int:
    """The most members of one union that a validator may follow into the same nested field."""
    most = 1
    for members in (part.get(key, ()) for part in subschemas(schema) for key in unions):
        records = [_referent(it, schema) or it for it in members if isinstance(it, dict)]
        layouts = (record.get("properties", {}).items() for record in records)
        shared = Counter(name for layout in layouts for name, it in layout if _references(it))
        most = max([most, *shared.values()])
    return most


def is_tangled(value: Any, ways: int) -> bool:
    """Whether trying that many `ways` for each object, at each level, would take too long."""
    found = levels(value) if ways > 1 else None
    counts = list(filter(None, ([*map(type, items)].count(dict) for items, _ in found or ())))
    tries: int = sum(count * ways**depth for depth, count in enumerate(counts))
    return tries > 100 * sum(counts) + 20_000
