"""A Python type or a list of parameters as a JSON Schema, and the way back from JSON."""

from collections import abc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING
from enum import Enum
from functools import cached_property, lru_cache
from itertools import combinations
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, LiteralString, Union, get_args, get_origin

import msgspec

from treadle.errors import ConfigError
from treadle.tools.annotations import (
    aliases_of,
    fields_of,
    is_field_info,
    named_in,
    replaced,
    spellings_in,
)
from treadle.tools.checking import MAY_HAVE_ALIASES, Checker, Given
from treadle.tools.context import Context
from treadle.tools.corrections import Invalid, Problem
from treadle.tools.descriptions import describe
from treadle.tools.libraries import Reader, is_pydantic, msgspec_reader, pydantic_reader
from treadle.tools.plain import canonical, jsonable
from treadle.tools.redaction import holds_secret, is_write_only
from treadle.tools.schemas import hoisted, inlined, look_alike, rooted
from treadle.types.schemas import Schema, rewritten

_SCALARS = {str: "string", bool: "boolean", int: "integer", float: "number", NoneType: "null"}
_SHOWN_DEFAULTS = (str, int, float, Enum, list, tuple, dict)
# A time or a UUID that was made at import differs from process to process.
_NOT_CONSTANT = ("__next__", "isoformat", "urn", "get_secret_value")
_NOISE: Any = [("default", None), ("default", []), ("default", {}), ("required", [])]
_NOISE += [("format", "decimal"), ("uniqueItems", True)]
_DECIMAL = {"type": "string", "format": "decimal"}


class Field(msgspec.Struct):
    name: str
    annotation: Any
    default: Any = MISSING
    description: str = ""


class Shape:
    """For any type that a parameter may have. One that JSON cannot express is a `ConfigError`."""

    def __init__(self, annotation: Any, *, for_result: bool = False) -> None:
        self._use(_reader(annotation, for_result))

    def _use(self, reader: Reader) -> None:
        self._written, self._build = rooted(reader.schema), reader.build
        self.schema: Schema = rewritten(self._written, _for_model)

    @cached_property
    def _checker(self) -> Checker:
        return Checker(rewritten(self._written, _for_checking))

    def convert(self, value: Any) -> Any:
        """The typed value for some JSON. A `ToolError` says what to correct."""
        return self._build(*self._checker.mended(value))


class Parameters(Shape):
    """Named values, such as a function's arguments. Each goes to its own type's library."""

    def __init__(self, fields: list[Field], owner: str) -> None:
        self.names = [field.name for field in fields]
        self._readers: dict[str, tuple[Field, Reader]] = {}
        """By the key in the JSON, which may be an alias."""
        self._aliases: dict[str, str] = {}
        self._makers: dict[str, Callable[[], Any]] = {}
        """What gives the default of each key that has one."""
        self._defaults: dict[str, Any] = {}
        """Those that are part of a call's identity, as JSON."""
        for field in fields:
            with naming(owner, field.name):
                self._add(field)
        schemas, definitions = hoisted([reader.schema for _, reader in self._readers.values()])
        schema = {
            "type": "object",
            "properties": dict(zip(self._readers, schemas, strict=True)),
            "required": [key for key in self._readers if key not in self._makers],
            "additionalProperties": False,
        }
        self._use(Reader(schema | definitions, self._typed))
        for key, plain in self._defaults.items():
            if isinstance(self._makers[key](), _SHOWN_DEFAULTS) and plain not in ([], {}):
                self.schema["properties"][key]["default"] = plain

    def convert(self, value: Any) -> Any:
        if self._aliases and isinstance(value, dict):
            renamed = {self._aliases.get(key, key): item for key, item in value.items()}
            value = renamed if len(renamed) == len(value) else value
        return self._typed(*self._checker.mended(value))

    def plain(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """What was sent, with constant defaults. A typed value may mask a field, or make one up."""
        sent = arguments.sent if isinstance(arguments, Given) else canonical(arguments)
        plain: dict[str, Any] = canonical(self._defaults | self._checker.with_defaults(sent))
        return plain

    def spellings(self) -> Iterator[tuple[list[str], bool]]:
        """The names under which each field may be sent, and whether its type is a secret."""
        return spellings_in({field.name: field.annotation for field, _ in self._readers.values()})

    def _add(self, field: Field) -> None:
        annotation, default, key = field.annotation, field.default, field.name
        if is_field_info(default):
            annotation, default = Annotated[annotation, default], MISSING
        notes, factory = getattr(annotation, "__metadata__", ()), None
        for info in filter(is_field_info, notes):
            key, *others = aliases_of(info) or [key]
            self._aliases |= dict.fromkeys(others, key)
            if default is MISSING and not info.is_required():
                default, factory = info.default, info.default_factory
        schema, build = _reader(annotation, False)
        if field.description and not any(getattr(it, "description", _text_of(it)) for it in notes):
            schema = schema | {"description": field.description}
        self._readers[key] = Field(field.name, annotation), Reader(schema, build)
        if default is not MISSING:
            self._makers[key] = factory or (lambda: default)
            is_constant = not (factory or any(hasattr(default, mark) for mark in _NOT_CONSTANT))
            if is_constant and not holds_secret(key, plain := jsonable(default)):
                self._defaults[key] = plain

    def _typed(self, sent: dict[str, Any], problems: list[Problem]) -> Given:
        if problems and any(len(it.path) < 2 and it.is_about_keys for it in problems):
            raise Invalid(*problems)
        typed, failures = Given(), []
        typed.sent = sent
        for key, (field, reader) in self._readers.items():
            if key not in sent:
                typed[field.name] = self._makers[key]()
            elif (kind := type(value := sent[key])) is field.annotation and kind in _SCALARS:
                typed[field.name] = value
            else:
                own = problems and [it.at(it.path[1:]) for it in problems if it.path[0] == key]
                try:
                    typed[field.name] = reader.build(value, own)
                except Invalid as invalid:
                    failures += [it.at((key, *it.path)) for it in invalid.problems]
        if failures:
            raise Invalid(*failures)
        return typed


@contextmanager
def naming(owner: str, parameter: str) -> Iterator[None]:
    """Say in a `ConfigError` which parameter it is about."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{owner}, parameter {parameter!r}: {error}") from None


def _reader(annotation: Any, for_result: bool) -> Reader:
    """Tools share most of their types. Equal types may differ in order, which their text shows."""
    try:
        return _known_reader(annotation, repr(annotation), for_result)
    except TypeError:  # Its metadata cannot be hashed.
        return _known_reader.__wrapped__(annotation, "", for_result)


@lru_cache(512)
def _known_reader(annotation: Any, _: str, for_result: bool) -> Reader:
    """From pydantic if the type names anything of pydantic's, or if msgspec does not take it."""
    annotation = replaced(NoneType if annotation is None else annotation, _as_libraries_know_it)
    parts = named_in(annotation)
    if Context in (part for part in parts if isinstance(part, type)):
        raise ConfigError("a Context must be a parameter of its own.")
    base, *notes = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    is_union = get_origin(base) in (Union, UnionType) and all(map(_text_of, notes))
    members = get_args(base) if is_union else ()
    classes = [part for part in parts if fields_of(part)]
    # msgspec reads a named tuple only from an array, where a model would see no names.
    needs_pydantic = any(map(is_pydantic, parts)) or (
        any(issubclass(cls, tuple) for cls in classes) and not any(map(_is_msgspec, classes))
    )
    reader = None if needs_pydantic else msgspec_reader(annotation, parts)
    if not reader and members:
        reader = _union(members, for_result)
    else:
        reader = reader or pydantic_reader(annotation, parts, for_result=for_result)
        reader = reader._replace(schema=_tidied(reader.schema, parts, classes))
    texts = list(filter(None, map(_text_of, notes)))
    return reader._replace(schema=reader.schema | {"description": texts[-1]}) if texts else reader


def _union(members: tuple[Any, ...], for_result: bool) -> Reader:
    """The first member that takes a value builds it. Those that look alike get a field to say."""
    readers = [_reader(member, for_result) for member in members]
    pairs = combinations(enumerate(rooted(reader.schema) for reader in readers), 2)
    alike = {n for (i, a), (j, b) in pairs if not for_result and look_alike(a, b) for n in (i, j)}
    for index in alike:
        readers[index] = _tagged(readers[index], members[index].__name__)
    checkers = [Checker(rewritten(reader.schema, _for_checking)) for reader in readers]

    def build(value: Any, problems: list[Problem]) -> Any:
        failures = []
        for reader, checker in zip(readers, checkers, strict=True):
            if problems or checker.accepts(value):
                try:
                    return reader.build(*checker.mended(value))
                except Invalid as invalid:
                    failures.append(invalid)
        raise Invalid(*problems) if problems else failures[0]

    schemas, definitions = hoisted([reader.schema for reader in readers])
    choices = [it for each in schemas for it in (each["anyOf"] if {*each} == {"anyOf"} else [each])]
    return Reader({"anyOf": choices} | definitions, build)


def _tagged(reader: Reader, name: str) -> Reader:
    schema, tag = rooted(reader.schema), "type"
    while tag in schema["properties"]:
        tag += "_"
    schema["properties"] = {tag: {"type": "string", "enum": [name]}} | schema["properties"]
    schema["required"] = [tag, *schema.get("required", ())]

    def build(value: Any, problems: list[Problem]) -> Any:
        if type(value) is not dict or value.get(tag) != name:
            raise Invalid(*problems)
        return reader.build({key: it for key, it in value.items() if key != tag}, problems)

    return Reader(schema, build)


def _tidied(written: Schema, parts: list[Any], classes: list[type]) -> Schema:
    """What a library wrote, with only what a model needs, and closed to unknown fields."""
    lists = [get_args(part) for part in parts if get_origin(part) is Literal]
    lists += [tuple(part) for part in parts if isinstance(part, type) and issubclass(part, Enum)]
    orders = {frozenset(map(repr, options)): options for options in map(jsonable, lists)}
    by_name = {cls.__name__: cls for cls in classes}

    def tidy(part: Schema) -> Schema:
        part = {key: it for key, it in part.items() if key not in ("title", "discriminator")}
        part = {"anyOf" if key == "oneOf" else key: it for key, it in part.items()}
        if "enum" in part:  # msgspec sorts the options, and gives them no type.
            options = orders.get(frozenset(map(repr, part["enum"]))) or part["enum"]
            kind, *others = {_SCALARS.get(type(option)) for option in options} or [None]
            part = ({"type": kind} if kind and not others else {}) | part | {"enum": options}
        if part.get("format") == "decimal":
            rest = {key: it for key, it in part.items() if key not in _DECIMAL}
            return {"anyOf": [{"type": "number"}, _DECIMAL]} | rest
        for name, field in part.get("properties", {}).items():
            is_made_up = field.get("format") in ("date", "time", "date-time", "uuid")
            if is_made_up or is_write_only(field) or holds_secret(name, field.get("default")):
                field.pop("default", None)
        return part | {"additionalProperties": False} | part if "properties" in part else part

    for name, definition in written.get("$defs", {}).items():
        if cls := by_name.get(name):
            _describe_record(cls, definition)
    schema: Schema = rewritten(inlined(written), tidy)
    return rewritten(schema, _refuse_twins)  # type: ignore[no-any-return]


def _describe_record(cls: Any, schema: Schema) -> None:
    """Add what neither library reads off a class."""
    if hasattr(cls, "_field_defaults"):  # A named tuple
        items = schema.get("prefixItems", ())
        required = [name for name in cls._fields if name not in cls._field_defaults]
        schema.clear()
        schema |= {"type": "object", "properties": dict(zip(cls._fields, items, strict=False))}
        schema["required"] = required
    summary, described = describe(cls)
    schema |= {"description": summary} if summary and "description" in schema else {}
    properties, declared = schema.get("properties", {}), getattr(cls, "__dataclass_fields__", {})
    for name, annotation in fields_of(cls).items():
        field = declared.get(name)
        texts: list[Any] = [*map(_text_of, getattr(annotation, "__metadata__", ()))]
        texts += [field and field.metadata.get("description"), described.get(name)]
        if field and not field.init:
            properties.pop(name, None)
            schema["required"] = [it for it in schema.get("required", ()) if it != name]
        elif name in properties and any(texts):
            properties[name].setdefault("description", next(filter(None, texts)))


def _refuse_twins(part: Schema) -> Schema:
    layouts = filter(None, (member.get("properties") for member in part.get("anyOf", ())))
    for one, other in combinations([{"properties": it, "required": it} for it in layouts], 2):
        if look_alike(one, other):
            names = ", ".join(one["required"])
            raise ConfigError(
                f"two members of a union have the same fields ({names}), so the second "
                'could never be chosen. Give each a field such as `kind: Literal["refund"]`.'
            )
    return part


def _for_model(part: Schema) -> Schema:
    """Empty defaults only cost tokens, and no provider knows the format of a decimal."""
    return dict(pair for pair in part.items() if pair not in _NOISE)


def _for_checking(part: Schema) -> Schema:
    """A pattern is in its library's own dialect, and a set may be sent with repeats."""
    kept = {key: it for key, it in part.items() if key not in ("pattern", "uniqueItems")}
    kept |= {MAY_HAVE_ALIASES: True} if "properties" in part else {}
    return kept | {"pattern": r"^[-+.\deE]+$"} if part == _DECIMAL else kept  # Not NaN


def _as_libraries_know_it(part: Any) -> Any:
    if (get_origin(part) or part) is abc.Iterable:  # pydantic would validate it only as it is read.
        return list[get_args(part) or Any]  # type: ignore[misc]
    return Any if part is object else str if part is LiteralString else part


def _is_msgspec(cls: type) -> bool:
    return issubclass(cls, msgspec.Struct) or hasattr(cls, "__attrs_attrs__")


def _text_of(note: object) -> str:
    """The description in `Annotated[int, "text"]` or `Annotated[int, Doc("text")]`."""
    return text if isinstance(text := getattr(note, "documentation", note), str) else ""
