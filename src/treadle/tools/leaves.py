"""Types that hold no others, and the bounds that `Annotated` may put on a type."""

import json
import operator
from collections.abc import Callable, Iterable, Sized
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


def _integer(number: int | float) -> int:
    if type(number) is float and abs(number) >= 2**53:  # Its last digits have been lost.
        raise Invalid("should be written in digits alone, with no point or exponent")
    return int(number)


def _formatted(format: str, parse: Callable[[Any], Any], wanted: str) -> Node:
    return _parsed({"type": "string", "format": format}, parse, wanted)


NULL = Node({"type": "null"})
BUILT_IN: dict[type, Node] = {
    object: Node({}),
    type(None): NULL,
    str: Node({"type": "string"}),
    bool: Node({"type": "boolean"}),
    int: Node({"type": "integer"}, _integer),
    float: _parsed({"type": "number"}, float, "a smaller number"),
    date: _formatted("date", date.fromisoformat, "a real date, written like 2030-01-31"),
    time: _formatted("time", time.fromisoformat, "a time, written like 14:30:00"),
    datetime: _formatted(
        "date-time", datetime.fromisoformat, "a date and time, written like 2030-01-31T14:30:00Z"
    ),
    timedelta: _formatted(
        "duration",
        lambda text: msgspec.convert(text, timedelta),
        "a duration, written like PT1H30M",
    ),
    bytes: _parsed(
        {"type": "string", "contentEncoding": "base64"},
        lambda text: msgspec.convert(text, bytes),
        "base64",
    ),
}
# For each attribute of `msgspec.Meta` and of annotated-types: the schema's keyword, and the test.
_BOUNDS = {
    "ge": ("minimum", operator.ge),
    "le": ("maximum", operator.le),
    "gt": ("exclusiveMinimum", operator.gt),
    "lt": ("exclusiveMaximum", operator.lt),
    "multiple_of": ("multipleOf", lambda value, step: not value % step),
    "min_length": ("minLength", lambda value, n: not isinstance(value, Sized) or len(value) >= n),
    "max_length": ("maxLength", lambda value, n: not isinstance(value, Sized) or len(value) <= n),
}
_UNITS = {"string": "Length", "array": "Items", "object": "Properties"}
CONSTRAINTS = (*_BOUNDS, "tz", "pattern", "description", "examples")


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
        case "ipaddress", name:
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
    # The length of base64 is not that of its bytes.
    types = {each.get("contentEncoding") or each.get("type") for each in members} - {None, "null"}
    schema = dict(node.schema)
    # What a schema cannot bound: a date, a Decimal sent as text, a set less its repeats.
    tests: list[tuple[Callable[[Any, Any], Any], Any, str]] = []
    for fact, limit in facts.items():
        if fact in _BOUNDS:
            keyword, holds = _BOUNDS[fact]
            if fact.endswith("_length"):
                schema |= {fact[:3] + unit: limit for name, unit in _UNITS.items() if name in types}
            elif isinstance(limit, int | float):
                schema[keyword] = limit
            if keyword not in schema or not types or not types <= {"integer", "number"}:
                tests.append((holds, limit, RULES[keyword].format(limit)))
        elif fact == "tz":
            wanted = "end in a time zone, like Z or +01:00" if limit else "have no time zone"
            tests.append((lambda value, aware: bool(value.tzinfo) is aware, bool(limit), wanted))
        else:
            schema[fact] = jsonable(getattr(limit, "pattern", limit))

    def build(value: Any) -> Any:
        built = node.build(value)
        for holds, limit, wanted in tests if built is not None else ():
            if type(limit) is float and type(built).__name__ == "Decimal":
                limit = type(built)(str(limit))  # The float 0.1 is a little more than a tenth.
            try:
                is_within = holds(built, limit)
            except (TypeError, ArithmeticError, AttributeError):  # They cannot be compared.
                is_within = False
            if not is_within:
                raise Invalid(f"should {wanted}")
        return built

    return Node(schema, build if tests else node.build)


def _finite(number: Any) -> Any:
    if not number.is_finite():
        raise ValueError(number)
    return number
