"""Walking a JSON Schema, for tools and models alike."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
_MAPS = (
    "properties",
    "patternProperties",
    "dependentSchemas",
    "dependencies",
    "$defs",
    "definitions",
)
_DATA = ("default", "const", "enum", "example", "examples", "dependentRequired", "discriminator")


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
        elif type(value) is not str and key not in _DATA:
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


def referent(schema: Schema, root: Schema) -> Schema | None:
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


def references(schema: Any) -> list[str]:
    return [str(part["$ref"]).rpartition("/")[2] for part in subschemas(schema) if "$ref" in part]


def reachable(schema: Any, definitions: Schema) -> Schema:
    """The definitions that a schema refers to, itself or through others."""
    found: Schema = {}
    for name in (names := references(schema)):  # It grows as definitions refer to others.
        if name in definitions and name not in found:
            found[name] = definitions[name]
            names += references(found[name])
    return found


def recursive(schema: Schema) -> Schema:
    """Those of a schema's definitions that hold themselves."""
    definitions = schema.get("$defs", {})
    return {name: it for name, it in definitions.items() if name in reachable(it, definitions)}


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
