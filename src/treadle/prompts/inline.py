"""A tool that is declared in a prompt, parameter by parameter."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Unpack

import msgspec

from treadle.errors import ConfigError
from treadle.prompts.components import flatten
from treadle.tools.base import Arguments, Facts, Tool
from treadle.tools.context import Context
from treadle.tools.proxy import ProxyTool
from treadle.tools.signature import is_context, parameters_of

_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object")


class Param:
    """A parameter of an `InlineTool`.

    Args:
        type: A type such as `int` or `list[str]`, the name of a JSON type, or a JSON Schema.
        enum: The only values that it, or each item of a list, may have.
    """

    def __init__(
        self,
        name: str,
        type: Any = str,
        description: str = "",
        *,
        required: bool = True,
        enum: Iterable[Any] | None = None,
    ) -> None:
        self.name = name
        self.required = required
        self.schema = _schema_of(name, type)
        if description:
            self.schema["description"] = description
        if enum is not None:
            choices = [] if isinstance(enum, str) else msgspec.to_builtins(list(enum))
            if not choices:
                raise ConfigError(f"Param {name!r}: enum must be a list of values, not {enum!r}.")
            if self.schema.get("type") == "array":
                self.schema["items"] = {**self.schema.get("items", {}), "enum": choices}
            else:
                self.schema["enum"] = choices


class InlineTool(ProxyTool):
    """`InlineTool("forecast", "Tomorrow's weather.", Param("city"), handler=look_up)`.

    Args:
        handler: Gets the arguments by keyword, as JSON values. `call` needs none; in an agent,
            a call with no handler waits until a client hands in its result.
    """

    def __init__(
        self,
        name: str,
        description: str = "",
        *params: Param | Iterable[Any] | bool | None,
        handler: Callable[..., Any] | None = None,
        **facts: Unpack[Facts],
    ) -> None:
        if not isinstance(description, str):
            raise ConfigError(f"Tool {name!r}: give a description before the Params.")
        if isinstance(handler, Tool):  # A tool's facts, such as `approval`, would be lost.
            raise ConfigError(f"Tool {name!r}: the handler is a tool already. Use it as it is.")
        declared = flatten(params)
        properties = {param.name: param.schema for param in declared if isinstance(param, Param)}
        if len(properties) != len(declared):
            raise ConfigError(f"Tool {name!r}: after the description, give Params of unique names.")
        schema = {
            "type": "object",
            "properties": properties,
            "required": [param.name for param in declared if param.required],
            "additionalProperties": False,
        }
        super().__init__(name, description, schema, handler, **facts)

    def _for_callback(self, arguments: Arguments, context: Context) -> tuple[list[Any], Arguments]:
        return [], arguments | dict.fromkeys(self._contexts, context)

    @cached_property
    def _contexts(self) -> list[str]:
        assert self.callback is not None
        parameters = parameters_of(self.callback).values()
        return [each.name for each in parameters if is_context(each.annotation)]


def _schema_of(name: str, kind: Any) -> dict[str, Any]:
    if isinstance(kind, dict):
        return dict(kind)
    if isinstance(kind, str):
        if kind not in _JSON_TYPES:
            raise ConfigError(
                f"Param {name!r}: {kind!r} is not a type. The type comes before the description; "
                f"give a Python type or one of {', '.join(_JSON_TYPES)}."
            )
        return {"type": kind}
    try:
        (schema,), definitions = msgspec.json.schema_components([kind])
    except TypeError:
        definitions = {"unsupported": kind}
    if definitions:
        raise ConfigError(
            f"Param {name!r}: {kind!r} is not a plain JSON type. "
            "Give a JSON Schema, or write the tool as a typed function."
        )
    return schema
