"""What generated modules run. They add only types."""

from collections.abc import Mapping
from typing import Any, Self

import msgspec
from fastapi import FastAPI

from treadle.agent import Agent
from treadle.errors import ToolError
from treadle.routes.tool import RouteTool, route_tools
from treadle.types import Principal


class BaseGrants:
    """Scopes, added one at a time: given several at once, mypy would forget which they were."""

    def __init__(self, *scopes: str) -> None:
        self.scopes = scopes

    def tool(self, name: Any) -> Any:
        """Also grant this tool."""
        return self._with(f"tool:{name}")

    def prefix(self, prefix: Any) -> Any:
        """Also grant the tools under this prefix."""
        return self._with(f"tools:{prefix}.*")

    def read_only(self) -> Any:
        """Also grant the `read_only` tools."""
        return self._with("tools:read")

    def tools(self, app: FastAPI, name: Any, /, *names: Any, **options: Any) -> list[RouteTool]:
        """The app's routes with these names, as tools."""
        return route_tools(app, [name, *names], **options)

    def _with(self, scope: str) -> Self:
        return type(self)(*self.scopes, scope)


async def call(
    agent: Agent[Any], name: str, arguments: Mapping[str, Any], principal: Principal | None
) -> Any:
    """A route's decoded result. If the call is refused or fails, a `ToolError` says why."""
    finished = (await agent.call(name, dict(arguments), principal=principal)).calls[-1]
    if finished.is_error:
        raise ToolError(finished.text)
    text = finished.full_text or finished.text
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return text
