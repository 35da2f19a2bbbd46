"""Typed output: the schema that the model is given, and reading its answer."""

from functools import cached_property
from typing import Any

import msgspec

from treadle.errors import ToolError
from treadle.models.arguments import read_arguments
from treadle.tools.shapes import Shape

_KEY = "value"


class TypedOutput:
    def __init__(self, kind: Any) -> None:
        self._shape = Shape(kind)

    @cached_property
    def _wrapped(self) -> bool:
        return self._shape.schema.get("type") != "object"

    @cached_property
    def schema(self) -> dict[str, Any]:
        """Providers want an object at the root, so any other type goes inside one."""
        schema = dict(self._shape.schema)
        if not self._wrapped:
            return schema
        definitions = {"$defs": schema.pop("$defs")} if "$defs" in schema else {}
        root = {"type": "object", "properties": {_KEY: schema}, "required": [_KEY]}
        return root | {"additionalProperties": False} | definitions

    def read(self, text: str) -> Any:
        """The typed answer. A `ToolError` tells the model what to correct."""
        try:
            value = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError):
            value = read_arguments(text) if text.strip() else None
            if value is None:
                raise ToolError("It is not JSON.") from None
        if self._wrapped and isinstance(value, dict) and value.keys() == {_KEY}:
            value = value[_KEY]
        return self._shape.convert(value)
