"""One agent's connections: which of the servers' tools it has, and with which facts."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from treadle.errors import ConfigError, ToolError
from treadle.plugins.kit import on_erase, unknown_name
from treadle.plugins.mcp.remote import Listing, Remote, SignInNeeded, logger
from treadle.plugins.mcp.tools import RemoteTool, SearchMcpTools
from treadle.runtime import Host, Turn

if TYPE_CHECKING:
    import mcp_types

    from treadle.plugins.mcp.plugin import MCP


class Toolset:
    """One agent's connections and tools."""

    def __init__(self, config: "MCP", host: Host) -> None:
        self._config, self._host = config, host
        self._remotes = [Remote(it, config, config.auth.get(it.name)) for it in config.servers]
        self._unmatched = {*(config.tools or ()), *config.exclude, *config.facts} - {"*"}
        self._listings: list[Listing] = []
        self._added: dict[str, tuple[RemoteTool, Callable[[], None]]] = {}
        self._search = SearchMcpTools()
        self._deferring = self._closed = False
        self._updating = threading.RLock()  # Runs on other loops share the agent.
        for remote in self._remotes:  # For an agent that is dropped and never closed.
            weakref.finalize(self, remote.hang_up).atexit = False

    async def start(self) -> None:
        connecting = [remote.connect() for remote in self._remotes]
        errors = await asyncio.gather(*connecting, return_exceptions=True)
        problems = []
        for remote, error in zip(self._remotes, errors, strict=True):
            if not isinstance(error, ToolError | None):
                raise error
            if not error or isinstance(error, SignInNeeded):
                continue
            if remote.server.name in self._config.optional:
                logger.warning("%s\nIts tools are left out until it answers.", error)
            else:
                problems.append(str(error))
        if problems:
            raise ConfigError("\n".join(problems))
        self._check_patterns()
        self._update(strict=True)

    async def check(self) -> dict[str, str]:
        """Why each server that does not answer fails. The tools of those that do are added."""
        found = await asyncio.gather(*(remote.check() for remote in self._remotes))
        self._update(strict=False)
        return {it.server.name: why for it, why in zip(self._remotes, found, strict=True) if why}

    def _check_patterns(self) -> None:
        """A slip in one would leave a tool in, or without its approval."""
        names = [name for remote in self._remotes for name in self._note_matches(remote)]
        unseen = [it.server.name for it in self._remotes if not it.listing.known]
        for pattern in sorted(self._unmatched):
            servers = pattern.partition(".")[0]
            if not any(fnmatchcase(it, servers) for it in (*unseen, *self._config.left_out)):
                raise ConfigError(unknown_name("MCP tool", pattern, names))
        # A file that other clients share may name tools that are gone, so only a near miss counts.
        for remote in self._remotes:
            taken = [it.name for it in remote.listing.tools if self._picks(remote, it)]
            for name in set(remote.server.exclude) - {it.name for it in remote.listing.tools}:
                if "*" not in name and get_close_matches(name, taken, cutoff=0.85):
                    problem = unknown_name("excluded tool", name, taken)
                    raise ConfigError(f"{remote.server!r}: {problem}")

    def _note_matches(self, remote: Remote) -> list[str]:
        listed = remote.listing.tools if remote.listing.known else ()
        names = [f"{remote.server.name}.{it.name}" for it in listed]
        self._unmatched = {
            it for it in self._unmatched if not any(_matches(name, [it]) for name in names)
        }
        return names

    def _has_no_slip(self, remote: Remote) -> bool:
        """Check the patterns of a server that lists its tools after the start."""
        names, prefix = self._note_matches(remote), f"{remote.server.name}."
        slips = [it for it in self._unmatched if remote.listing.known and it.startswith(prefix)]
        for pattern in slips:
            problem = unknown_name("MCP tool", pattern, names)
            logger.error("The tools of %r are left out. %s", remote.server, problem)
        return not slips

    async def around_turn(self, turn: Turn, run: Callable[[], Awaitable[None]]) -> None:
        on_erase(turn.shared_store, self._config.sign_out)  # A team's member has its lead's store.
        for shared in self._remotes:
            on_erase(turn.shared_store, shared.forget)
            if not shared.listing.known:
                await shared.of(turn.principal).retry()
        await self.catch_up(turn)
        await run()

    async def catch_up(self, turn: Turn) -> None:
        personal = [own for it in self._remotes if (own := it.of(turn.principal)) is not it]
        for remote in (*self._remotes, *personal):
            if remote.changes != remote.listed:
                await remote.refresh()
        if [remote.listing for remote in self._remotes] != self._listings:
            self._update(strict=False)
        for remote in personal:
            self._add_personal(turn, remote)
        # Another MCP plugin may have given it, and since been unloaded.
        if self._deferring and not turn.find(self._search.name):
            self._add_search()

    def _add_personal(self, turn: Turn, remote: Remote) -> None:
        """Give the turn the tools that a server has listed for its principal alone."""
        if remote.offered[0] is not (listing := remote.listing):
            with self._updating:
                remote.offered = listing, self._wanted([remote], beside=len(self._added))
        own = [it for it in remote.offered[1] if it.name not in self._added]
        self._deferring |= any(it.deferred for it in own)
        if new := [it for it in own if turn.find(it.name) is not it]:
            turn.add_tools(*new)

    def section(self, turn: Turn) -> str:
        """What the model is told of the servers whose tools this run may use."""
        if not (self._deferring or self._config.instructions):
            return ""
        names = {remote.server.name for remote in self._remotes}
        usable = [
            it
            for it in turn.tools()
            if isinstance(it, RemoteTool) and it.remote.server.name in names
        ]
        parts = []
        if servers := ", ".join(sorted({it.remote.server.name for it in usable if it.deferred})):
            parts.append(f"Use {self._search.name} to find and load the tools of: {servers}.")
        for remote in sorted({it.remote for it in usable}, key=lambda it: it.server.name):
            if self._config.instructions and remote.listing.instructions:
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
            wanted = {tool.name: tool for tool in self._wanted(self._remotes, strict=strict)}
            for name, (tool, remove) in list(self._added.items()):
                new = wanted.get(name)
                if not new or (new.listed, new.facts) != (tool.listed, tool.facts):
                    remove()
                    del self._added[name]
            for name, tool in wanted.items():
                try:
                    if name not in self._added:
                        self._added[name] = tool, self._host.tool(tool)
                except ConfigError as error:  # The user's mistake stops only the start.
                    if strict:
                        raise
                    logger.warning("A tool of %s is left out. %s", tool.origin, error)
            self._deferring |= any(tool.deferred for tool in wanted.values())
            if self._deferring:
                self._add_search()
            self._listings = listings

    def _add_search(self) -> None:
        with suppress(ConfigError):  # One serves all of an agent's MCP plugins.
            self._host.tool(self._search)

    def _wanted(
        self, remotes: list[Remote], beside: int = 0, strict: bool = False
    ) -> list[RemoteTool]:
        config, tools = self._config, []
        picked = [
            (remote, listed)
            for remote in filter(self._has_no_slip, remotes)
            for listed in remote.listing.tools
            if not remote.listing.known or self._picks(remote, listed)
        ]
        for remote, listed in picked:
            facts: dict[str, Any] = {"deferred": len(picked) + beside > config.search_above}
            if listed.name in remote.listing.extras:
                facts["read_only"] = True
            # idempotentHint is no help: a repeat days later could undo what was done since.
            if remote.server.name in config.trusted and listed.annotations:
                facts["read_only"] = bool(listed.annotations.read_only_hint)
            for pattern, given in config.facts.items() if remote.listing.known else ():
                if _matches(f"{remote.server.name}.{listed.name}", [pattern]):
                    facts |= given
            tool = RemoteTool(remote, listed, **facts)
            if not (problem := _problem_of(tool)):
                tools.append(tool)
            elif strict and not _problem_of(RemoteTool(remote, listed)):
                raise problem  # It is the user's mistake, in `facts`.
            else:
                logger.warning("A tool of %s is left out. %s", tool.origin, problem)
        return tools

    def _picks(self, remote: Remote, listed: "mcp_types.Tool") -> bool:
        config, server = self._config, remote.server
        name = f"{server.name}.{listed.name}"
        return (
            (config.tools is None or _matches(name, config.tools))
            and _matches(listed.name, server.include)
            and not (_matches(name, config.exclude) or _matches(listed.name, server.exclude))
        )


def _problem_of(tool: RemoteTool) -> ConfigError | None:
    try:
        _ = tool.spec
    except ConfigError as error:
        return error
    return None


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
