"""The plugin and its options."""

import asyncio
import os
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from treadle.errors import ConfigError
from treadle.plugins.kit import needs_extra, on_erase, unknown_name
from treadle.plugins.mcp.config import read_servers
from treadle.plugins.mcp.remote import logger
from treadle.plugins.mcp.toolset import Toolset
from treadle.runtime import Host
from treadle.tools import ProxyTool
from treadle.types import Principal

if TYPE_CHECKING:
    from treadle.plugins.mcp.sign_in import Accounts


class MCP:
    """Gives an agent the tools of MCP servers, each named `SERVER.TOOL`.

    Args:
        servers: The path of an `mcpServers` JSON file, or the same as a dict. In place of an
            object, a server may be just its URL or its command line.
        tools: The tools to take, as names or patterns such as `"files.read_*"`. By default, all.
        exclude: Those to leave out.
        facts: What `@tool(...)` takes, by name or pattern: `{"files.write_*": {"approval": True}}`.
            Where several match, the later one wins.
        trust_hints: Whether to believe a server that calls a tool read-only: for all servers, or
            for those that are named.
        search_above: With more tools than this, the model gets a search tool in their place.
        instructions: Add each server's own instructions to the system prompt.
        resources: Add tools that list and read each server's resources.
        prompts: Add tools that list and get each server's prompts.
        optional: The servers that may be absent at the start, or `True` for all.
        shared: The servers whose one connection all principals use, or `True` for all. Otherwise
            each principal has their own to any that is a program, or that keeps a session.
        max_processes: How many principals' processes of one server are kept.
        auth: An `httpx2.Auth` by server name, which all principals share.
        tls: An `ssl.SSLContext` by server name, for a private authority or a client certificate.
        oauth: Arguments of the SDK's `OAuthApp`, such as `redirect_uri`, for principals' sign-ins.
        tokens: A folder for principals' tokens, or an `OAuthStore`. By default they stay in memory.
        connect_timeout: Seconds for a server to start and to list its tools.
        max_message_bytes: The largest message that a server may send.
    """

    def __init__(
        self,
        servers: str | os.PathLike[str] | dict[str, Any],
        *,
        tools: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
        facts: dict[str, dict[str, Any]] | None = None,
        trust_hints: bool | Sequence[str] = False,
        search_above: int = 30,
        instructions: bool = False,
        resources: bool = False,
        prompts: bool = False,
        optional: bool | Sequence[str] = False,
        shared: bool | Sequence[str] = False,
        max_processes: int = 32,
        auth: dict[str, Any] | None = None,
        tls: dict[str, Any] | None = None,
        oauth: dict[str, Any] | None = None,
        tokens: Any = None,
        connect_timeout: float = 60,
        max_message_bytes: int = 64_000_000,
    ) -> None:
        self.servers, self.left_out = read_servers(servers)
        for problem in self.left_out.values():
            logger.warning("%s It is left out.", problem.removesuffix(".") + ".")
        names = [*(server.name for server in self.servers), *self.left_out]
        self.tools = None if tools is None else _listed(tools)
        self.exclude = _listed(exclude)
        self.facts = facts or {}
        self.trusted = names if trust_hints is True else _listed(trust_hints or ())
        self.search_above = search_above
        self.instructions = instructions
        self.features = ["resources"] * resources + ["prompts"] * prompts
        self.optional = names if optional is True else _listed(optional or ())
        self.shared = names if shared is True else _listed(shared or ())
        self.max_processes = max_processes
        self.auth, self.tls = auth or {}, tls or {}
        self._toolsets = WeakSet[Toolset]()
        self._oauth, self._tokens = oauth or {}, tokens
        self._accounts: Accounts | None = None
        self._making = threading.Lock()
        if oauth or tokens:
            self.accounts()
        self.connect_timeout = connect_timeout
        self.max_message_bytes = max_message_bytes
        for name in (*self.trusted, *self.optional, *self.shared, *self.auth, *self.tls):
            if name not in names:
                raise ConfigError(unknown_name("MCP server", name, names))
        for pattern, given in self.facts.items():
            if not isinstance(given, dict):
                raise ConfigError(f"Write the facts of {pattern!r} as in {{'approval': True}}.")
            ProxyTool(pattern, "", {}, **given)  # It refuses a fact that is unknown or ill-typed.
        if not (min(connect_timeout, max_message_bytes, max_processes) > 0 and search_above >= 0):
            raise ConfigError("MCP's connect_timeout and its limits must be positive numbers.")

    def setup(self, host: Host) -> None:
        self._toolsets.add(toolset := Toolset(self, host))
        host.on_start(toolset.start)
        host.around_turn(toolset.around_turn)
        host.before_step(toolset.catch_up)
        host.prompt(toolset.section)
        host.on_dispose(toolset.aclose)
        host.on_dispose(lambda: self._toolsets.discard(toolset))
        if store := host.service("agent").open_store:
            on_erase(store, self.sign_out)

    async def check(self) -> dict[str, str]:
        """Reach each server now, connecting again if need be. Gives why each that fails does."""
        if not self._toolsets:
            raise ConfigError("No open agent has this MCP plugin, so it has no connections.")
        found = await asyncio.gather(*(toolset.check() for toolset in self._toolsets))
        return self.left_out | {name: why for each in found for name, why in each.items()}

    async def finish_sign_in(self, callback_url: str, principal: Principal | None) -> None:
        """Call this from the route at `redirect_uri`. It raises `ToolError` if the sign-in fails.

        Args:
            callback_url: The address that the browser asked for.
            principal: Who your app knows that browser to be. Never take it from the address.
        """
        await self.accounts().finish(callback_url, principal.id if principal else None)

    async def sign_out(self, owner: str | None) -> None:
        """Revoke and delete all the tokens of the principal with this id."""
        if self._accounts:
            await self._accounts.erase([it.url for it in self.servers if it.url], owner)

    def accounts(self) -> "Accounts":
        """Principals' tokens. They are made late, since the SDK is slow to import."""
        with needs_extra("mcp"):
            from treadle.plugins.mcp.sign_in import Accounts
        with self._making:
            self._accounts = self._accounts or Accounts(self._tokens, self._oauth)
        return self._accounts


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
