"""Putting the JSON Schemas of types together, and taking them apart."""

import json
from collections import Counter
from typing import Any

from treadle.tools.plain import levels
from treadle.types.schemas import Schema, recursive, references, referent, rewritten, subschemas


def parts_of(first: Any, root: Schema) -> list[Schema]:
    """A schema, and the others that certainly describe the same object or array."""
    parts: dict[int, Schema] = {}
    for schema in (waiting := [first]):
        if type(schema) is dict and id(schema) not in parts:
            parts[id(schema)] = schema
            members = [member for member in schema.get("anyOf", ()) if member != {"type": "null"}]
            waiting += [*schema.get("allOf", ()), *(members if len(members) == 1 else ())]
            waiting.append(referent(schema, root))
    return list(parts.values())


def inlined(schema: Schema) -> Any:
    """With each definition written out in place, unless it holds itself."""
    definitions, cyclic = schema.get("$defs", {}), recursive(schema)

    def write_out(part: Schema) -> Any:
        name = part.get("$ref", "").rpartition("/")[2]
        if name in definitions and name not in cyclic:
            del part["$ref"]
            return rewritten(definitions[name], write_out) | part
        return part

    body = {key: it for key, it in schema.items() if key != "$defs"}
    return rewritten(body | {"$defs": cyclic} if cyclic else body, write_out)


def rooted(schema: Schema) -> Schema:
    """A copy with no `$ref` at its root."""
    return (referent(schema, schema) or {}) | {k: it for k, it in schema.items() if k != "$ref"}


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
        records = [referent(it, schema) or it for it in members if isinstance(it, dict)]
        layouts = (record.get("properties", {}).items() for record in records)
        shared = Counter(name for layout in layouts for name, it in layout if references(it))
        most = max([most, *shared.values()])
    return most


def is_tangled(value: Any, ways: int) -> bool:
    """Whether trying that many `ways` for each object, at each level, would take too long."""
    found = levels(value) if ways > 1 else None
    counts = list(filter(None, ([*map(type, items)].count(dict) for items, _ in found or ())))
    tries: int = sum(count * ways**depth for depth, count in enumerate(counts))
    return tries > 100 * sum(counts) + 20_000
