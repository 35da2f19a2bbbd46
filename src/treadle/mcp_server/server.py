"""The two MCP methods, whatever the transport."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import Any

import anyio
import mcp_types as mcp
from mcp.server import Server
from mcp.server.context import ServerRequestContext

from treadle.agent import Agent
from treadle.errors import ConfigError
from treadle.mcp_server.calls import Calls, Progress
from treadle.mcp_server.wire import Listing
from treadle.tools import Tool
from treadle.types import Principal

Request = ServerRequestContext[Any]


class ToolServer:
    def __init__(
        self,
        agent: Agent[Any],
        caller: Callable[[Request], Principal],
        *,
        replay_seconds: float,
        cancels_side_effects: bool,
        place: str = "",
    ) -> None:
        _check(agent)
        self._agent = agent
        self._caller = caller
        self._cancels_side_effects = cancels_side_effects
        self._calls = Calls(agent, replay_seconds, place)
        self._listing: tuple[int, Listing] | None = None
        self.sdk: Server[Any] = Server(
            agent.name,
            description=agent.description or None,
            on_list_tools=self._list,
            on_call_tool=self._call,
        )

    async def _usable(self, principal: Principal) -> tuple[list[Tool], Listing]:
        tools, registry = await self._agent.available_tools(principal), self._agent.runtime.tools
        if self._listing is None or self._listing[0] != registry.version:
            self._listing = registry.version, Listing(list(registry))
        return tools, self._listing[1]

    async def _list(self, request: Request, _: object) -> mcp.ListToolsResult:
        tools, listing = await self._usable(self._caller(request))
        # Those that need no grant, such as todos, serve a conversation of the agent's own.
        return mcp.ListToolsResult(tools=[listing[tool] for tool in tools if not tool.granted])

    async def _call(self, request: Request, call: mcp.CallToolRequestParams) -> mcp.CallToolResult:
        principal = self._caller(request)
        tools, listing = await self._usable(principal)
        name = listing.real_name(call.name)
        tool = next((tool for tool in tools if tool.name == name), None)
        progress = _progress(request) if tool and not tool.redact_result else None
        # In a task of its own: the SDK cancels over and over, which would break into clean-up.
        work = asyncio.create_task(
            self._calls.make(principal, name, tool, call.arguments or {}, progress)
        )
        try:
            return listing.result(tool, await asyncio.shield(work))
        except asyncio.CancelledError:
            if self._cancels_side_effects or (tool and tool.read_only):
                work.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([work])
            raise


def _progress(request: Request) -> Progress | None:
    if not request.meta or request.meta.get("progress_token") is None:
        return None
    steps = count(1)
    return lambda text: request.session.report_progress(next(steps), message=text)


def _check(agent: Agent[Any]) -> None:
    if not isinstance(agent, Agent):
        raise ConfigError(f"Serve an agent, such as Agent(tools=[...]), not {agent!r:.80}.")
    runtime = agent.runtime
    runtime.check_scopes(None)
    gated = [tool.name for tool in runtime.reachable_tools() if tool.approval]
    if gated and runtime.store is None and not agent.approver:
        raise ConfigError(
            f"Calls of {', '.join(gated)} need approval, and have nowhere to wait for it. "
            'Give the agent a store, such as store="sessions.db".'
        )
