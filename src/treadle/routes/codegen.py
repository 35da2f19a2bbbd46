"""The typed module for a set of route tools."""

from collections.abc import Sequence
from textwrap import indent

from treadle.tools import Tool
from treadle.tools.hints import Types, literal

HEADER = "Written by `treadle codegen`."

_RESERVED = {
    *("Agent", "Any", "BaseGrants", "FastAPI", "Generic", "Grants", "Literal", "Never"),
    *("NotRequired", "Principal", "RouteTool", "ToolName", "TypeAlias", "TypeVar", "TypedDict"),
}

_MODULE = '''\
"""The app's tools, as types. {header} Do not edit."""

# fmt: off
# ruff: noqa
# mypy: disable-error-code="no-any-return"

from typing import (
    TYPE_CHECKING, Any, Generic, Literal, Never, NotRequired, TypeAlias, TypedDict, TypeVar,
    overload,
)

from fastapi import FastAPI
from treadle import Agent, Principal
from treadle.routes import RouteTool
from treadle.routes.typed import BaseGrants, call as _call

ToolName: TypeAlias = {names}

_Name = TypeVar("_Name", bound=ToolName)
_Granted = TypeVar("_Granted", bound=ToolName)


{definitions}


class Grants(BaseGrants, Generic[_Granted]):
    """An agent's scopes, and the names of the tools that they grant."""

    if TYPE_CHECKING:
        def tool(self, name: _Name) -> "Grants[_Granted | _Name]": ...
        def read_only(self) -> {read_only}: ...
{prefix} ...
        def tools(
            self, app: FastAPI, name: _Granted, /, *names: _Granted, **options: Any
        ) -> list[RouteTool]: ...


grant: "Grants[Never]" = Grants()


{call}
    return await _call(agent, name, arguments, principal)
'''

_PREFIX = "def prefix(self, prefix: {}) -> {}:"
_CALL = """\
async def call(
    agent: Agent[Any], name: {}, arguments: {},
    *, principal: Principal | None = None,
) -> {}:"""


def generate(tools: Sequence[Tool]) -> str:
    """The same text for the same routes, whatever their order."""
    tools = sorted(tools, key=lambda tool: tool.name)
    types, calls = Types(_RESERVED), []
    prefixes: dict[str, list[str]] = {}
    for tool in tools:
        given, result = tool.spec.parameters, tool.output_schema or {}
        takes = types.define(f"{tool.name}.input", given, given)
        gives = types.define(f"{tool.name}.result", result, result)
        calls.append(_CALL.format(literal([tool.name]), takes, gives))
        parts = tool.name.split(".")
        for end in range(1, len(parts)):
            prefixes.setdefault(".".join(parts[:end]), []).append(tool.name)
    grants = [
        _PREFIX.format(literal([prefix]), _granting(names)) for prefix, names in prefixes.items()
    ]
    prefix = _overloads(grants or [_PREFIX.format("Never", "Any")], _PREFIX.format("Any", "Any"))
    return _MODULE.format(
        header=HEADER,
        names=literal([tool.name for tool in tools]),
        definitions="\n\n\n".join(types.definitions),
        read_only=_granting([tool.name for tool in tools if tool.read_only]),
        prefix=indent(prefix, " " * 8),
        call=_overloads(calls, _CALL.format("str", "Any", "Any")),
    )


def _overloads(signatures: list[str], general: str) -> str:
    """Up to the body of the implementation. One signature alone may not be an overload."""
    if len(signatures) == 1:
        return signatures[0]
    return "".join(f"@overload\n{signature} ...\n" for signature in signatures) + general


def _granting(names: list[str]) -> str:
    return repr(f"Grants[_Granted | {literal(names)}]")
