"""Types that hold no others, and the bounds that `Annotated` may put on a type."""

import json
import operator
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta
from enum import Enum
from typing import Any, NamedTuple

import msgspec

from treadle.tools.corrections import JSON_TYPES, RULES, Invalid
from treadle.tools.plain import jsonable
from treadle.tools.schemas import Schema


def same(value: Any) -> Any:
    return value


class Node(NamedTuple):
    """A type's schema, and how its value is built from JSON that fits the schema."""

    schema: Schema
    build: Callable[[Any], Any] = same


def _parsed(schema: Schema, parse: Callable[[Any], Any], wanted: str) -> Node:
    def build(value: Any) -> Any:
        try:
            return parse(value)
        except (ValueError, ArithmeticError, msgspec.ValidationError):
            raise Invalid(f"should be {wanted}") from None

    return Node(schema, build)


def _formatted(format: str, parse: Callable[[Any], Any], wanted: str) -> Node:
    return _parsed({"type": "string", "format": format}, parse, wanted)


NULL = Node({"type": "null"})
BUILT_IN: dict[type, Node] = {
    object: Node({}),
    type(None): NULL,
    str: Node({"type": "string"}),
    bool: Node({"type": "boolean"}),
    int: Node({"type": "integer"}, int),
    float: _parsed({"type": "number"}, float, "a smaller number"),
    date: _formatted("date", date.fromisoformat, "a real date, written like 2030-01-31"),
    time: _formatted("time", time.fromisoformat, "a time, written like 14:30:00"),
    datetime: _formatted(
        "date-time", datetime.fromisoformat, "a date and time, written like 2030-01-31T14:30:00Z"
    ),
    timedelta: _formatted(
        "duration",
        lambda text: msgspec.convert(text, timedelta, strict=False),
        "a duration, written like PT1H30M",
    ),
    bytes: _parsed(
        {"type": "string", "contentEncoding": "base64"},
        lambda text: msgspec.convert(text, bytes),
        "base64",
    ),
}
# The schema's keyword for each attribute of `msgspec.Meta` and of annotated-types.
_BOUNDS = {
    "ge": ("minimum", operator.ge),
    "le": ("maximum", operator.le),
    "gt": ("exclusiveMinimum", operator.gt),
    "lt": ("exclusiveMaximum", operator.lt),
    "multiple_of": ("multipleOf", lambda value, step: not value % step),
}
CONSTRAINTS = (*_BOUNDS, "min_length", "max_length", "pattern", "description", "examples")


def leaf(cls: Any) -> Node | None:
    if issubclass(cls, Enum):
        return choice(cls)
    # Known by name, since a program that has no use for these modules should not load them.
    match cls.__module__.partition(".")[0], cls.__name__:
        case "decimal", "Decimal":
            either = {"anyOf": [{"type": "number"}, {"type": "string"}]}
            return _parsed(either, lambda value: _finite(cls(str(value))), "a number, like 19.99")
        case "uuid", "UUID":
            return _formatted("uuid", cls, "a UUID")
        case "pathlib", _:
            return _parsed({"type": "string"}, cls, "a path")
        case "ipaddress" | "fractions", name:
            return _parsed({"type": "string"}, cls, f"a valid {name}")
    for base in (str, int, float):
        if issubclass(cls, base):
            return _parsed(BUILT_IN[base].schema, cls, f"a valid {cls.__name__}")
    return None


def choice(members: Iterable[Any]) -> Node:
    """The members of an `Enum` or a `Literal`."""
    pairs = [(jsonable(member), member) for member in members]
    options = [option for option, _ in pairs]
    schema: Schema = {"enum": options}
    for name, kinds in JSON_TYPES.items():
        if all(type(option) in kinds for option in options):
            schema = {"type": name, **schema}
            break

    def key(option: Any) -> Any:
        if isinstance(option, list | dict | bool):  # Not hashable, or equal to 0 or 1.
            return (json.dumps(option, sort_keys=True),)
        return option

    by_key = {key(option): member for option, member in pairs}
    return Node(schema, lambda value: by_key[key(value)])


def constrained(node: Node, facts: dict[str, Any]) -> Node:
    """Add what is in `CONSTRAINTS` to a node."""
    members = [node.schema, *node.schema.get("anyOf", ())]
    types = {member.get("type") for member in members} - {None, "null"}
    units = {"string": "Length", "array": "Items", "object": "Properties"}
    schema = dict(node.schema)
    bounds = []
    for fact, limit in facts.items():
        if fact in _BOUNDS:
            keyword, holds = _BOUNDS[fact]
            if isinstance(limit, int | float):
                schema[keyword] = limit
            # A schema puts no bound on a date, or on a Decimal that comes as a string.
            if keyword not in schema or not types <= {"integer", "number"}:
                bounds.append((holds, limit, "should " + RULES[keyword].format(limit)))
        elif fact.endswith("_length"):
            schema |= {fact[:3] + unit: limit for name, unit in units.items() if name in types}
        else:
            schema[fact] = jsonable(getattr(limit, "pattern", limit))

    def build(value: Any) -> Any:
        built = node.build(value)
        for holds, limit, complaint in bounds if built is not None else ():
            try:
                if not holds(built, limit):
                    raise Invalid(complaint)
            except (TypeError, ArithmeticError):  # Such as a time with no zone against one with.
                raise Invalid(complaint) from None
        return built

    return Node(schema, build if bounds else node.build)


def _finite(number: Any) -> Any:
    if not number.is_finite():
        raise ValueError(number)
    return number
