"""Typed output: the schema that the model is given, and reading its answer."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from treadle.errors import ToolError
from treadle.models.arguments import read_arguments
from treadle.tools.checking import Checker
from treadle.tools.lossless import lossless
from treadle.tools.plain import jsonable
from treadle.tools.shapes import Shape
from treadle.types import PartialOutput

_KEY = "value"
_FENCE = re.compile(r"\A\s*```[\w-]*+|```\s*\Z")  # A model may leave out the closing one.


class _Written(Checker):
    """A JSON Schema that the user wrote, in place of a type."""

    def __init__(self, schema: dict[str, Any]) -> None:
        super().__init__(jsonable(schema), "`output`")
        _ = self._compiled  # A mistake in it shows now.

    def convert(self, value: Any) -> Any:
        return self.check(value)


class TypedOutput:
    def __init__(self, kind: Any) -> None:
        self._shape = _Written(kind) if isinstance(kind, dict) else Shape(kind)
        self.kind = Any if isinstance(kind, dict) else kind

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
        return self._shape.convert(self._unwrapped(_parsed(text)))

    def bare(self, text: str) -> str:
        """An answer that `read` takes, as the JSON of the output alone: no wrapper, no fence."""
        value = self._unwrapped(parsed := _parsed(text))
        if self._unwrapped(value) is not value:  # The output has just the wrapper's own key.
            value = parsed
        with suppress(msgspec.DecodeError):
            if value is parsed and msgspec.json.decode(text, type=msgspec.Raw):
                return text
        return msgspec.json.encode(value).decode()

    def rewritten(self, text: str, output: Any) -> str:
        """The answer, once checks have left `output` of it. They may have changed it in place."""
        data, name = lossless(output, in_order=True), type(output).__name__
        for member in self._shape.schema.get("anyOf", ()):
            fields = member.get("properties", {})
            if tag := next((key for key in fields if fields[key].get("enum") == [name]), None):
                data = {tag: name} | data  # It tells apart members of a union that look alike.
        written = msgspec.json.encode(data).decode()
        with suppress(ToolError):
            if self.read(written) == output:
                return written
        # A validator that changes its value must not do so twice.
        return text if self.read(text) == output else written

    def so_far(self, text: str) -> PartialOutput | None:
        """What the start of an answer holds."""
        from pydantic_core import from_json

        try:
            data = from_json(_FENCE.sub("", text), allow_partial="trailing-strings")
        except ValueError:
            return None
        if self._wrapped and data == {}:
            return None
        try:
            return PartialOutput(data := self._unwrapped(data), self._shape.convert(data))
        except ToolError:
            return PartialOutput(data)

    def _unwrapped(self, value: Any) -> Any:
        is_wrapper = self._wrapped and isinstance(value, dict) and value.keys() == {_KEY}
        return value[_KEY] if is_wrapper else value


def _parsed(text: str) -> Any:
    text = _FENCE.sub("", text)
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        if not text.strip() or (value := read_arguments(text)) is None:
            raise ToolError("It is not JSON.") from None
        return value
