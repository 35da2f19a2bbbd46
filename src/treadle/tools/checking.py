"""Checks JSON against a JSON Schema: lax where the meaning is plain, and strict elsewhere."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import msgspec

from treadle.errors import ConfigError, ToolError
from treadle.tools.corrections import JSON_TYPES, Invalid, Problem, problems_in
from treadle.tools.plain import canonical, if_plain, jsonable, levels
from treadle.tools.schemas import is_tangled, overlap, parts_of
from treadle.types.data import encodable
from treadle.types.schemas import Schema, modernised, rewritten, subschemas

MAX_NESTING, MAX_ITEMS = 64, 1_000_000
MAY_HAVE_ALIASES = "x-aliases"
"""Marks an object whose library may take other keys for its fields."""
_MENDING_ROUNDS = 8
_SCALARS = ("string", "integer", "number", "boolean", "null")
_NOTES = {"description", "default", "title", "examples", "format", "$schema", MAY_HAVE_ALIASES}


class Given(dict[str, Any]):
    """Validated arguments."""

    __slots__ = ("sent",)
    sent: dict[str, Any]
    """The JSON that they were made from: mended, and with no defaults."""


class Checker:
    def __init__(self, schema: Schema, owner: str = "") -> None:
        self.schema = schema
        self._owner = owner
        self._flat = _flat_fields(schema)
        self._required = set(schema.get("required", ())) if self._flat is not None else set()

    @classmethod
    def for_arguments(cls, schema: Schema, owner: str) -> Self:
        """For a schema that someone wrote. A mistake in it is a `ConfigError`, now."""
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise ConfigError(
                f'{owner}: parameters must be a JSON Schema with "type": "object", as a dict.'
            )
        checker = cls({"type": "object", **jsonable(schema or {"properties": {}})}, owner)
        if checker._flat is None:
            _ = checker._compiled
        return checker

    @property
    def names(self) -> list[str]:
        return list(self.schema.get("properties", ()))

    def convert(self, value: Any) -> Given:
        """Like `check`, with the schema's defaults filled in."""
        checked = self.check(value)
        filled = self.with_defaults(checked)
        # Schemas in the wild have defaults that they themselves refuse.
        given = Given(filled if filled == checked or self.accepts(filled) else checked)
        given.sent = checked
        return given

    plain = staticmethod(canonical)

    def check(self, value: Any) -> Any:
        """A copy that fits the schema. A `ToolError` says what to correct."""
        value, problems = self.mended(value)
        if problems:
            raise Invalid(*problems)
        return value

    def mended(self, value: Any) -> tuple[Any, list[Problem]]:
        """A copy with its slips mended, and what is still wrong with that."""
        if self.fits_flat(value):
            return dict(value), []
        for _ in range(_MENDING_ROUNDS):
            value = _copied(value)
            if self.accepts(value):
                return value, []
            if is_tangled(value, self._overlap):
                return value, [Problem((), "does not fit, and is nested too deeply to say where")]
            validator, schema = self._compiled
            problems, holder = problems_in(validator.iter_errors(value), schema), [value]
            if not sum(problem.mend(holder) for problem in problems if not problem.text):
                break
            value = holder[0]
        return value, problems

    def accepts(self, value: Any) -> bool:
        return self.fits_flat(value) or bool(self._compiled[0].is_valid(value))

    def with_defaults(self, value: Any) -> Any:
        """A copy of checked JSON with the schema's defaults, or itself if the schema has none."""
        if self._has_defaults:
            value = msgspec.json.decode(msgspec.json.encode(value))
            _fill([value], self.schema, self.schema)
        return value

    def fits_flat(self, value: Any) -> bool:
        """Most tools take a few scalars, and get them right. They never load the validator."""
        if (fields := self._flat) is None or type(value) is not dict:
            return False
        for name, item in value.items():
            kind = type(item)
            if kind not in fields.get(name, ()):
                return False
            if kind is str and not item.isascii() and encodable(item) != item:
                return False
            if kind is float and not math.isfinite(item):
                return False
        return value.keys() >= self._required

    @cached_property
    def _compiled(self) -> tuple[Any, Schema]:
        schema = rewritten(self.schema, _for_validator)
        try:
            return _validator_for(schema), schema
        except ValueError as error:
            # Many schemas are in an older draft without saying so, or refer to other documents.
            # An older draft's validator would take them, and ignore every newer keyword.
            with suppress(ValueError):
                return _validator_for(modern := modernised(schema)), modern
            place = "/".join(map(str, getattr(error, "instance_path", ()))) or "its root"
            cause = str(error).partition("\n")[0]
            raise ConfigError(
                f"{self._owner or 'A type'} has an invalid JSON Schema, at {place}: {cause}"
            ) from None

    @cached_property
    def _overlap(self) -> int:
        return overlap(self.schema, "anyOf", "oneOf")

    @cached_property
    def _has_defaults(self) -> bool:
        return any("default" in part for part in subschemas(self.schema))


def _fill(values: list[Any], schema: Any, root: Schema) -> None:
    """Add the defaults to all the values that stand at one place of a schema."""
    for part in parts_of(schema, root) if values else ():
        if "items" in part:
            _fill([item for it in values if type(it) is list for item in it], part["items"], root)
        fields = part["properties"] if type(part.get("properties")) is dict else {}
        records = sure = [it for it in values if type(it) is dict]
        if MAY_HAVE_ALIASES in part:  # An unknown key may stand for a field that has a default.
            sure = [it for it in records if it.keys() <= fields.keys()]
        for name, field in fields.items():
            if type(field) is not dict:
                continue
            if field.get("type") not in _SCALARS:
                _fill([it[name] for it in records if name in it], field, root)
            default = field.get("default")
            if default is not None or ("default" in field and type(field.get("type")) is not str):
                is_shared = type(default) in (dict, list)
                for record in sure:  # A tool may change what it is given.
                    record.setdefault(name, jsonable(default) if is_shared else default)


def _for_validator(part: Schema) -> Schema:
    if "propertyNames" in part:  # Judged one by one, each bad key's error would copy the object.
        together = {"not": {"not": {"propertyNames": part.pop("propertyNames")}}}
        part["allOf"] = [*part.get("allOf", ()), together]
    if part.get("nullable") is True:  # OpenAPI's word, which many schemas carry
        if type(kind := part.get("type")) is str and kind != "null":
            part["type"] = [kind, "null"]
        if type(choices := part.get("enum")) is list and None not in choices:
            part["enum"] = [*choices, None]
    return part


def _validator_for(schema: Schema) -> Any:
    from jsonschema_rs import validator_for

    return validator_for(schema, offline=True, validate_formats=False, mask="it")


def _copied(value: Any) -> Any:
    """Plain JSON that a tool may change without changing the history that it came from."""
    if not (found := levels(value, MAX_NESTING, MAX_ITEMS)):
        raise ToolError(
            f"The value is nested more than {MAX_NESTING} levels deep, or has more than "
            f"{MAX_ITEMS:,} items."
        )
    return msgspec.json.decode(encoded) if (encoded := if_plain(found)) else jsonable(value)


def _flat_fields(schema: Schema) -> dict[str, set[type]] | None:
    """The Python types of each field, if the schema asks for nothing but scalars."""
    simple = {"type", "properties", "required", "additionalProperties"}
    fields, required = schema.get("properties"), schema.get("required", [])
    if schema.get("type") != "object" or schema.keys() - _NOTES - simple:
        return None
    if type(fields) is not dict or type(required) is not list:
        return None
    kinds = {name: _scalar_types(field) for name, field in fields.items()}
    return kinds if all(kinds.values()) and all(type(name) is str for name in required) else None


def _scalar_types(schema: Any) -> set[type]:
    rules = schema.keys() - _NOTES if type(schema) is dict else None
    if rules == {"anyOf"} and type(schema["anyOf"]) is list:
        members = [_scalar_types(member) for member in schema["anyOf"]]
        return set().union(*members) if all(members) else set()
    if rules == {"type"} and schema["type"] in _SCALARS:
        return set(JSON_TYPES[schema["type"]])
    return set()
