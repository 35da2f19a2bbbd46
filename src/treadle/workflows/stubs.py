"""Tools as the typed functions that a script calls."""

import keyword
import re
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.tools import Tool
from treadle.tools.hints import Types

_TYPING = ("Any", "Literal", "NotRequired", "TypeAlias", "TypedDict")
HEADER = f"from typing import {', '.join(_TYPING)}\nToolError = RuntimeError\n"


def python_names(names: Iterable[str]) -> dict[str, str]:
    """Each name under one that Python takes. A name that is valid as it stands is kept."""
    found: dict[str, str] = {}
    for name in sorted(names, key=lambda it: (not it.isidentifier() or keyword.iskeyword(it), it)):
        plain = re.sub(r"\W", "_", name, flags=re.ASCII)
        plain = plain if plain[:1].isalpha() else f"x{plain}"  # A stub's `_name` is private.
        while plain in found or keyword.iskeyword(plain):
            plain += "_"
        found[plain] = name
    return found


def parameters(tool: Tool) -> dict[str, str]:
    """Its parameters by their Python names, in the schema's order with the required ones first."""
    schema = tool.spec.parameters
    declared = sorted(schema.get("properties", ()), key=lambda it: it not in _required(schema))
    plain = {name: spelled for spelled, name in python_names(declared).items()}
    return {plain[name]: name for name in declared}


def stubs(functions: Mapping[str, Tool]) -> str:
    """They have no descriptions, since the model has those with the tools themselves."""
    types, lines = Types({*_TYPING, "ToolError", *functions}), []
    for name, tool in functions.items():
        try:
            lines.append(f"async def {name}{_signature(name, tool, types)}: ...")
        except (TypeError, AttributeError, RecursionError):  # A server's odd schema
            lines.append(f"async def {name}(**arguments: Any) -> Any: ...")
    return "\n".join([*types.definitions, *lines])


def _signature(name: str, tool: Tool, types: Types) -> str:
    schema, result, taken = tool.spec.parameters, tool.data_schema or tool.output_schema, []
    for plain, field in parameters(tool).items():
        hint = types.hint(f"{name}_{plain}", schema["properties"][field], schema)
        taken.append(f"{plain}: {hint}" + ("" if field in _required(schema) else " = ..."))
    if schema.get("additionalProperties", not taken):
        taken.append("**_more: Any")
    gives = types.hint(f"{name}_result", result, result or {})
    return f"({', '.join(taken)}) -> {gives}"


def _required(schema: dict[str, Any]) -> Any:
    return schema.get("required") or ()
