"""The plugin: which of the servers' tools an agent has, and with which facts."""

import asyncio
import logging
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from treadle.errors import ConfigError, ToolError
from treadle.plugins.kit import unknown_name
from treadle.plugins.mcp.config import read_servers
from treadle.plugins.mcp.remote import Listing, Remote
from treadle.plugins.mcp.tools import RemoteTool, SearchMcpTools
from treadle.runtime import Host, Turn
from treadle.tools import ProxyTool

if TYPE_CHECKING:
    import mcp_types

logger = logging.getLogger("treadle")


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
        auth: An `httpx2.Auth` by server name, such as the OAuth classes of `mcp.client.oauth`.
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
        auth: dict[str, Any] | None = None,
        connect_timeout: float = 60,
        max_message_bytes: int = 64_000_000,
    ) -> None:
        self.servers = read_servers(servers)
        names = [server.name for server in self.servers]
        self.tools = None if tools is None else _listed(tools)
        self.exclude = _listed(exclude)
        self.facts = facts or {}
        self.trusted = names if trust_hints is True else _listed(trust_hints or ())
        self.search_above = search_above
        self.instructions = instructions
        self.auth = auth or {}
        self.connect_timeout = connect_timeout
        self.max_message_bytes = max_message_bytes
        for name in (*self.trusted, *self.auth):
            if name not in names:
                raise ConfigError(unknown_name("MCP server", name, names))
        for pattern, given in self.facts.items():
            if not isinstance(given, dict):
                raise ConfigError(f"Write the facts of {pattern!r} as in {{'approval': True}}.")
            ProxyTool(pattern, "", {}, **given)  # It refuses a fact that is unknown or ill-typed.
        if not (connect_timeout > 0 and max_message_bytes > 0 and search_above >= 0):
            raise ConfigError("MCP's connect_timeout and its limits must be positive numbers.")

    def setup(self, host: Host) -> None:
        toolset = _Toolset(self, host)
        host.on_start(toolset.start)
        host.around_turn(toolset.around_turn)
        host.before_step(toolset.catch_up)
        host.prompt(toolset.section)
        host.on_dispose(toolset.aclose)


class _Toolset:
    """One agent's connections and tools."""

    def __init__(self, config: MCP, host: Host) -> None:
        self._config, self._host = config, host
        limits = config.connect_timeout, config.max_message_bytes
        self._remotes = [Remote(it, *limits, config.auth.get(it.name)) for it in config.servers]
        self._listings: list[Listing] = []
        self._added: dict[str, tuple[RemoteTool, Callable[[], None]]] = {}
        self._search = SearchMcpTools()
        self._deferring = self._closed = False
        self._updating = threading.Lock()  # Runs on other loops share the agent.
        for remote in self._remotes:  # For an agent that is dropped and never closed.
            weakref.finalize(self, remote.abandon).atexit = False

    async def start(self) -> None:
        connecting = [remote.connect() for remote in self._remotes]
        errors = list(filter(None, await asyncio.gather(*connecting, return_exceptions=True)))
        for error in errors:
            if not isinstance(error, ToolError):
                raise error
        if errors:
            raise ConfigError("\n".join(map(str, errors)))
        self._check_patterns()
        self._update(strict=True)

    def _check_patterns(self) -> None:
        """A slip in one would leave a tool in, or without its approval."""
        config = self._config
        names = [f"{it.server.name}.{t.name}" for it in self._remotes for t in it.listing.tools]
        for pattern in (*(config.tools or ()), *config.exclude, *config.facts):
            if pattern != "*" and not any(_matches(name, [pattern]) for name in names):
                raise ConfigError(unknown_name("MCP tool", pattern, names))
        # A file that other clients share may name tools that are gone, so only a near miss counts.
        for remote in self._remotes:
            taken = [it.name for it in remote.listing.tools if self._picks(remote, it)]
            for name in set(remote.server.exclude) - {it.name for it in remote.listing.tools}:
                if "*" not in name and get_close_matches(name, taken, cutoff=0.85):
                    problem = unknown_name("excluded tool", name, taken)
                    raise ConfigError(f"{remote.server!r}: {problem}")

    async def around_turn(self, turn: Turn, run: Callable[[], Awaitable[None]]) -> None:
        await self.catch_up(turn)
        await run()

    async def catch_up(self, turn: Turn) -> None:
        for remote in self._remotes:
            if remote.stale:
                await remote.refresh()
        if [remote.listing for remote in self._remotes] != self._listings:
            self._update(strict=False)
        elif self._deferring and not turn.find(self._search.name):
            self._add_search()  # It was another MCP plugin's, which has been unloaded.

    def section(self, turn: Turn) -> str:
        """What the model is told of the servers whose tools this run may use."""
        if not (self._deferring or self._config.instructions):
            return ""
        usable = [tool for tool, _ in tuple(self._added.values()) if turn.may_use(tool)]
        parts = []
        if servers := ", ".join(sorted({it.remote.server.name for it in usable if it.deferred})):
            parts.append(f"Use {self._search.name} to find and load the tools of: {servers}.")
        for remote in self._remotes if self._config.instructions else ():
            if remote.listing.instructions and any(tool.remote is remote for tool in usable):
                parts.append(f"From {remote.server!r}:\n{remote.listing.instructions}")
        return "\n\n".join(parts)

    async def aclose(self) -> None:
        self._closed = True
        await asyncio.gather(*(remote.aclose() for remote in self._remotes))

    def _update(self, *, strict: bool) -> None:
        """Add and take away what has changed. The other tools keep their place."""
        with self._updating:
            if self._closed:
                return
            listings = [remote.listing for remote in self._remotes]
            wanted = {tool.name: tool for tool in self._wanted(listings)}
            for name, (tool, remove) in list(self._added.items()):
                new = wanted.get(name)
                if not new or (new.listed, new.facts) != (tool.listed, tool.facts):
                    remove()
                    del self._added[name]
            for name, tool in wanted.items():
                if name not in self._added:
                    self._add(tool, strict=strict)
            self._deferring = any(tool.deferred for tool in wanted.values())
            if self._deferring:
                self._add_search()
            self._listings = listings

    def _add(self, tool: RemoteTool, *, strict: bool) -> None:
        try:
            _ = tool.spec
            self._added[tool.name] = tool, self._host.tool(tool)
        except ConfigError as error:
            # The user's mistake stops the start. A server's costs only that tool.
            if strict and _is_valid(RemoteTool(tool.remote, tool.listed)):
                raise
            logger.warning("A tool of %s is left out. %s", tool.origin, error)

    def _add_search(self) -> None:
        with suppress(ConfigError):  # One serves all of an agent's MCP plugins.
            self._host.tool(self._search)

    def _wanted(self, listings: list[Listing]) -> Iterator[RemoteTool]:
        config = self._config
        picked = [
            (remote, listed)
            for remote, listing in zip(self._remotes, listings, strict=True)
            for listed in listing.tools
            if self._picks(remote, listed)
        ]
        for remote, listed in picked:
            facts: dict[str, Any] = {"deferred": len(picked) > config.search_above}
            # idempotentHint is no help: a repeat days later could undo what was done since.
            if remote.server.name in config.trusted and listed.annotations:
                facts["read_only"] = bool(listed.annotations.read_only_hint)
            for pattern, given in config.facts.items():
                if _matches(f"{remote.server.name}.{listed.name}", [pattern]):
                    facts |= given
            yield RemoteTool(remote, listed, **facts)

    def _picks(self, remote: Remote, listed: "mcp_types.Tool") -> bool:
        config, server = self._config, remote.server
        name = f"{server.name}.{listed.name}"
        return (
            (config.tools is None or _matches(name, config.tools))
            and _matches(listed.name, server.include)
            and not (_matches(name, config.exclude) or _matches(listed.name, server.exclude))
        )


def _is_valid(tool: RemoteTool) -> bool:
    try:
        return bool(tool.spec)
    except ConfigError:
        return False


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
