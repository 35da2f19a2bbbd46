"""Types that hold others: unions, arrays, tuples and dictionaries."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import repeat
from typing import Any

from treadle.errors import ToolError
from treadle.tools.checking import Checker
from treadle.tools.corrections import Invalid
from treadle.tools.leaves import NULL, Node, same
from treadle.tools.schemas import Schema

LateChecker = Callable[[], Checker]


def union(members: list[Node], checker_of: Callable[[Node], LateChecker], exact: set[type]) -> Node:
    """The first member that takes the value builds it, unless its own type is in `exact`."""
    if len(members) == 1:
        return members[0]
    others = [node for node in members if node is not NULL]
    checkers = list(map(checker_of, others)) if len(others) > 1 else []

    def build(value: Any) -> Any:
        if type(value) in exact:
            return value
        if len(others) == 1:
            return others[0].build(value)
        failures = []
        for node, checker in zip(others, checkers, strict=True):
            if checker().accepts(value):
                try:
                    return node.build(value)
                except Invalid as invalid:
                    failures.append(invalid)
        raise failures[0]

    return Node({"anyOf": [each for node in members for each in _choices(node.schema)]}, build)


def array(make: Callable[[Any], Any], item: Node) -> Node:
    def build(value: list[Any]) -> Any:
        items = value if item.build is same else _each(repeat(item.build), enumerate(value))
        try:
            return make(items)
        except TypeError:  # A set
            raise Invalid("should hold no arrays or objects") from None

    return Node({"type": "array", "items": item.schema}, build)


def fixed_tuple(items: list[Node]) -> Node:
    schemas, builds = [item.schema for item in items], [item.build for item in items]
    alike = all(schema == schemas[0] for schema in schemas)
    layout: Schema = {"items": schemas[0]} if alike else {"prefixItems": schemas}
    schema = {"type": "array", **layout, "minItems": len(items), "maxItems": len(items)}
    return Node(schema, lambda value: tuple(_each(builds, enumerate(value))))


def mapping(key: Node, key_checker: LateChecker, item: Node) -> Node:
    schema: Schema = {"type": "object", "additionalProperties": item.schema or True}
    if key.schema.get("type") == "integer":
        schema["propertyNames"] = {"pattern": "^-?[0-9]+$"}
    elif key.schema.get("type") == "string" and len(key.schema) > 1:
        schema["propertyNames"] = key.schema
    keys_are_text = key == Node({"type": "string"})

    def build_key(name: str) -> Any:
        with suppress(ToolError):
            return key.build(key_checker().check(name))
        raise Invalid("is not a valid key")

    def build(value: dict[str, Any]) -> Any:
        keys = value if keys_are_text else _each(repeat(build_key), ((n, n) for n in value))
        built = dict(zip(keys, _each(repeat(item.build), value.items()), strict=True))
        if len(built) < len(value):
            raise Invalid("has one key in two spellings")
        return built

    return Node(schema, build)


def _each(builds: Iterable[Callable[[Any], Any]], items: Iterable[tuple[Any, Any]]) -> list[Any]:
    built = []
    for build, (step, item) in zip(builds, items, strict=False):
        try:
            built.append(build(item))
        except Invalid as invalid:
            raise invalid.under(step) from None
    return built


def _choices(schema: Schema) -> list[Schema]:
    return schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
