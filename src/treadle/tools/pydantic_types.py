"""Types that only pydantic understands. It is imported only if the user's code has done so."""

from collections.abc import Callable
from typing import Any

import msgspec

from treadle.errors import ConfigError
from treadle.tools.corrections import Invalid, Problem
from treadle.tools.leaves import Node
from treadle.tools.records import Habits
from treadle.tools.redaction import holds_secret, is_write_only
from treadle.tools.schemas import Schema

Define = Callable[[object, str, Callable[[], Node]], Node]
_HOLDS_NAMED = ("properties", "patternProperties")
_HOLDS_LISTED = ("anyOf", "oneOf", "allOf", "prefixItems")
_HOLDS_ONE = ("items", "additionalProperties", "propertyNames", "not")


def is_field_info(value: object) -> bool:
    """What pydantic's `Field(...)` returns, or FastAPI's `Query(...)`."""
    return any(base.__name__ == "FieldInfo" for base in type(value).__mro__)


def is_pydantic(annotation: Any) -> bool:
    return isinstance(annotation, type) and (
        hasattr(annotation, "__get_pydantic_core_schema__")
        or hasattr(annotation, "__pydantic_validator__")
    )


def pydantic_node(annotation: Any, define: Define, habits: Habits) -> Node:
    """`define` inlines a named schema unless it is cyclic."""
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(annotation)
        written = adapter.json_schema()
    except Exception as error:  # Its own errors, its core's, and that of a missing extra.
        cause = getattr(error, "message", error)
        raise ConfigError(f"pydantic has no JSON Schema for it: {cause}") from None
    definitions = written.pop("$defs", {})
    habits.differs_from_json = True  # A serializer may mask a value, as that of a secret does.

    def tidy(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        tidied: Schema = {}
        for key, value in schema.items():
            if key == "$ref" and (name := value.rpartition("/")[2]) in definitions:
                named = define((adapter, name), name, lambda: Node(tidy(definitions[name])))  # noqa: B023
                tidied = named.schema | tidied
            elif key in _HOLDS_NAMED:
                tidied[key] = {name: tidy(field) for name, field in value.items()}
            elif key in _HOLDS_LISTED:
                tidied["anyOf" if key == "oneOf" else key] = [tidy(member) for member in value]
            elif key not in ("title", "discriminator") and (key, value) != ("default", None):
                tidied[key] = tidy(value) if key in _HOLDS_ONE else value
        if "properties" in schema:
            tidied.setdefault("additionalProperties", False)
            for name, field in tidied["properties"].items():
                if holds_secret(name, field.get("default")) or is_write_only(field):
                    field.pop("default", None)
        return tidied

    def build(value: Any) -> Any:
        try:
            # As JSON, because a strict model takes a string for a date only from JSON.
            return adapter.validate_json(msgspec.json.encode(value))
        except pydantic.ValidationError as error:
            found = error.errors(include_input=False, include_url=False)
            raise Invalid(
                *(Problem(e["loc"], f"is not valid: {e['msg']}") for e in found)
            ) from None

    return Node(tidy(written), build)
