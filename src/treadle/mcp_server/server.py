"""The two MCP methods, whatever the transport."""

from collections.abc import Callable
from functools import lru_cache
from importlib.metadata import version
from itertools import count
from typing import Any

import mcp_types as mcp
from mcp import MCPError
from mcp.server import Server
from mcp.server.context import ServerRequestContext

from treadle.agent import Agent
from treadle.errors import ConfigError, unknown_name
from treadle.mcp_server.calls import Call, Calls, Progress
from treadle.mcp_server.wire import Listing
from treadle.types import Principal

Request = ServerRequestContext[Any]


class ToolServer:
    def __init__(
        self,
        agent: Agent[Any],
        caller: Callable[[Request], Principal],
        replay_seconds: float,
        folder: str | None = None,
    ) -> None:
        _check(agent)
        self._agent = agent
        self._caller = caller
        self._calls = Calls(agent, replay_seconds, folder)
        self._listing_of = lru_cache(1)(Listing)
        self.sdk: Server[Any] = Server(
            agent.name,
            version=version("treadle"),
            description=agent.description or None,
            get_tool_input_schema=self._input_schema,  # Or each call would list every tool.
            on_list_tools=self._list,
            on_call_tool=self._call,
        )

    @property
    def _listing(self) -> Listing:
        return self._listing_of(tuple(self._agent.all_tools()))

    def _input_schema(self, name: str) -> dict[str, Any] | None:
        tool = self._listing.by_name.get(name)
        return tool.spec.parameters if tool else None

    async def _list(
        self, request: Request, page: mcp.PaginatedRequestParams | None
    ) -> mcp.ListToolsResult:
        if page and page.cursor:
            raise MCPError(mcp.INVALID_PARAMS, "The list has one page. Ask without a cursor.")
        usable = await self._agent.available_tools(self._caller(request))
        return mcp.ListToolsResult(tools=self._listing.described(usable))

    async def _call(self, request: Request, asked: mcp.CallToolRequestParams) -> mcp.CallToolResult:
        principal = self._caller(request)
        await self._agent.start()
        agent, listing = self._agent.bind(principal), self._listing
        if not (tool := listing.by_name.get(asked.name)):
            names = [listed.name for listed in listing.described(await agent.available_tools())]
            raise MCPError(mcp.INVALID_PARAMS, unknown_name("tool", asked.name[:200], names))
        progress = None if tool.redact_result else _progress(request)
        call = Call(principal, tool, asked.arguments or {}, progress)
        return listing.result(tool, await self._calls.make(call))


def _progress(request: Request) -> Progress | None:
    if not request.meta or request.meta.get("progress_token") is None:
        return None
    steps = count(1)
    return lambda text: request.session.report_progress(next(steps), message=text)


def _check(agent: Agent[Any]) -> None:
    if not isinstance(agent, Agent):
        raise ConfigError(f"Serve an agent, such as Agent(tools=[...]), not {agent!r:.80}.")
    agent.bind(agent.principal or Principal("anyone"))  # This reports mistakes in its scopes.
    gated = [tool.name for tool in agent.all_tools(below=True) if tool.approval]
    if gated and agent.store is None and not agent.approver:
        raise ConfigError(
            f"Calls of {', '.join(gated)} need approval, and have nowhere to wait for it. "
            'Give the agent a store, such as store="sessions.db".'
        )
