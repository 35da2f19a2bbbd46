"""Checks JSON against a JSON Schema: lax where the meaning is plain, and strict elsewhere."""

import math
from contextlib import suppress
from functools import cached_property, reduce
from operator import getitem
from typing import Any, Self

import msgspec

from treadle.errors import ConfigError, ToolError
from treadle.tools.corrections import JSON_TYPES, UNMENDED, Problem, correction, problems_in
from treadle.tools.plain import if_plain, jsonable
from treadle.tools.schemas import Schema, for_explaining, modernised, parts_of
from treadle.types.data import encodable

MAX_NESTING = 64
_MENDING_ROUNDS = 8
_NOTES = {"description", "default", "title", "examples", "format", "$schema"}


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
            checker.compile()
        return checker

    def compile(self) -> None:
        """Find any mistake in the schema now, rather than at the first call."""
        _ = self._compiled

    def convert(self, value: Any) -> Any:
        """Like `check`, with the schema's defaults filled in."""
        checked = self.check(value)
        filled = self.with_defaults(checked)
        # Schemas in the wild have defaults that they themselves refuse.
        return filled if filled == checked or self.accepts(filled) else checked

    def check(self, value: Any) -> Any:
        """A copy that fits the schema. A `ToolError` says what to correct."""
        if self._fits_flat(value):
            return dict(value)
        for _ in range(_MENDING_ROUNDS):
            value = _copied(value)
            if self.accepts(value):
                return value
            explainer, schema = self._explainer
            problems = problems_in(explainer.iter_errors(value), schema)
            holder = [value]
            if not sum(_mend(holder, problem) for problem in problems):
                break
            value = holder[0]
        raise correction(problems)

    def accepts(self, value: Any) -> bool:
        return self._fits_flat(value) or bool(self._compiled[0].is_valid(value))

    def with_defaults(self, value: Any) -> Any:
        return self._filled(value, [self.schema]) if self._has_defaults else value

    @cached_property
    def _has_defaults(self) -> bool:
        return "'default'" in repr(self.schema)

    def _fits_flat(self, value: Any) -> bool:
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
        try:
            return _validator_for(self.schema), self.schema
        except ValueError as error:
            # Many schemas are in an older draft without saying so, or refer to other documents.
            # An older draft's validator would take them, and ignore every newer keyword.
            with suppress(ValueError):
                return _validator_for(modern := modernised(self.schema)), modern
            place = "/".join(map(str, getattr(error, "instance_path", ()))) or "its root"
            cause = str(error).partition("\n")[0]
            raise ConfigError(
                f"{self._owner or 'A type'} has an invalid JSON Schema, at {place}: {cause}"
            ) from None

    @cached_property
    def _explainer(self) -> tuple[Any, Schema]:
        """The validator that lists errors, and the schema that their paths are in."""
        with suppress(ValueError):  # A reference that points into a member of a union.
            return _validator_for(schema := for_explaining(self._compiled[1])), schema
        return self._compiled

    def _filled(self, value: Any, schemas: list[Any]) -> Any:
        if type(value) not in (dict, list) or not (parts := parts_of(schemas, self.schema)):
            return value
        if type(value) is list:
            items = [part.get("items") for part in parts]
            return [self._filled(item, items) for item in value]
        layouts = [part["properties"] for part in parts if type(part.get("properties")) is dict]
        filled = dict(value)
        for name, item in value.items():
            if type(item) in (dict, list):
                filled[name] = self._filled(item, [fields.get(name) for fields in layouts])
        for fields in layouts:
            for name, field in fields.items():
                if name in filled or type(field) is not dict or "default" not in field:
                    continue
                if field["default"] is not None or type(field.get("type")) is not str:
                    filled[name] = jsonable(field["default"])
        return filled


def _validator_for(schema: Schema) -> Any:
    from jsonschema_rs import validator_for

    return validator_for(schema, offline=True, validate_formats=False, mask="it")


def _mend(holder: list[Any], problem: Problem) -> bool:
    if problem.text:
        return False
    *steps, last = (0, *problem.path)
    try:
        parent: Any = reduce(getitem, steps, holder)
        if parent[last] is None and problem.is_field:
            del parent[last]
            return True
    except (LookupError, TypeError):  # Another problem at the same place was mended first.
        return False
    if (mended := problem.mended()) is not UNMENDED:
        parent[last] = mended
    return mended is not UNMENDED


def _copied(value: Any) -> Any:
    """Plain JSON that a tool may change without changing the history that it came from."""
    if found := if_plain(value, MAX_NESTING) or if_plain(jsonable(value), MAX_NESTING):
        return msgspec.json.decode(found[0])
    raise ToolError(f"The value is nested more than {MAX_NESTING} levels deep.")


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
    if rules == {"type"} and schema["type"] in ("string", "integer", "number", "boolean", "null"):
        return set(JSON_TYPES[schema["type"]])
    return set()
