"""The public `Agent`."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self, Unpack

from treadle.concurrency.blocking import run_blocking
from treadle.errors import ConfigError, Forbidden
from treadle.plugins.compaction import Compaction
from treadle.plugins.recall import Recall
from treadle.runtime import Host, Plugin, RunStream, Session
from treadle.runtime.audit import shown_arguments
from treadle.runtime.children import SubAgent
from treadle.runtime.config import Approver, Config, Output
from treadle.runtime.core import Runtime
from treadle.runtime.host import Command
from treadle.runtime.options import RunArguments
from treadle.runtime.turn import Caller, permits
from treadle.sessions import SessionInfo, Store, open_store, pending_requests
from treadle.sessions.effects import check_session_id
from treadle.sessions.manage import unsettled_calls
from treadle.sessions.stores.memory import MemoryStore
from treadle.tools import Tool
from treadle.tools.base import Facts
from treadle.types import Pending, Principal, Result, SessionId, Unsettled
from treadle.types.ids import MCP_PREFIX, new_id

_FIXED = {"instructions", "tools", "plugins", "output", "scopes", "policies", "on_approval"}
_DEFAULT_PLUGINS = (Compaction, Recall)
"""Every agent has these, unless it is given its own of the same class."""

serials = count()
"""Agents are numbered as they are built."""


@dataclass(eq=False, repr=False)
class Agent(Config[Output]):
    """A model, its instructions, tools and plugins. One agent serves many runs at once.

    Its arguments are the fields of `Config`.
    """

    principal: Principal | None = field(default=None, init=False)
    """Set on the copy that `bind` returns."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.serial = next(serials)
        self.runtime = Runtime(self)
        self._set_up()

    def _set_up(self) -> None:
        defaults = [
            default()
            for default in _DEFAULT_PLUGINS
            if not any(isinstance(plugin, default) for plugin in self.plugins)
        ]
        self.runtime.stack.load([self._own_parts, *self.plugins, *defaults])
        rendered = self.runtime.instructions
        for tool in rendered.tools if rendered else ():
            if tool.name not in self.runtime.tools:  # Skill tools that no plugin has provided.
                self.runtime.tools.add(tool)
        self.runtime.first_tools = list(self.runtime.tools)

    def _open_again(self) -> None:
        if self.runtime.closed:
            self._set_up()
            self.runtime.closed = self.runtime.closing = False

    def __setattr__(self, name: str, value: Any) -> None:
        built = "runtime" in vars(self)
        if built and name in _FIXED:
            raise ConfigError(
                f"An agent's `{name}` is fixed. Make another agent, or load a plugin."
            )
        if built and name in Config.__annotations__:  # A bound copy is a view of the original.
            vars(self.runtime.config)[name] = value
        if built and name == "store":
            self.runtime.store = None if value is None else open_store(value)
        vars(self)[name] = value

    def __repr__(self) -> str:
        return f"Agent({self.model!r}, name={self.name!r})"

    async def __aenter__(self) -> Self:
        """Open it again if it was closed, as when a test suite starts an app many times."""
        self._open_again()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def run(
        self,
        prompt: Any,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments],
    ) -> Result[Output]:
        """Answer a message: text, content blocks or both. With no `session`, nothing is kept."""
        return await self._session(session, principal, options).run(prompt, **options)

    def run_sync(
        self,
        prompt: Any,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments],
    ) -> Result[Output]:
        return run_blocking(self.run(prompt, session=session, principal=principal, **options))

    def stream(
        self,
        prompt: Any,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments],
    ) -> RunStream[Output]:
        return self._session(session, principal, options).stream(prompt, **options)

    async def call(
        self,
        tool: str,
        arguments: dict[str, Any] | None = None,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments],
    ) -> Result[Any]:
        """Run one tool through the pipeline, with no model. Its outcome is in `result.calls`."""
        return await self._session(session, principal, options).call(tool, arguments, **options)

    def session(
        self,
        id: str | None = None,
        *,
        principal: Principal | None = None,
        deps: Any = None,
        approver: Approver | None = None,
    ) -> Session[Output]:
        """A handle on a stored session or, with no `id`, on a scratch conversation in memory."""
        return self._handle(id, principal, Caller(deps=deps, approver=approver or self.approver))

    def bind(self, principal: Principal) -> Self:
        """A view of this agent that acts only for `principal`, with the scopes that both have."""
        bound = copy(self)
        bound.principal = self._acting_for(principal)
        self.runtime.check_scopes(principal)
        return bound

    async def available_tools(self, principal: Principal | None = None) -> list[Tool]:
        """The tools that a principal may use, those that plugins find at their start included."""
        principal, runtime = self._acting_for(principal), self.runtime
        await runtime.stack.start()
        runtime.check_scopes(principal)
        # What is both granted and deferred, as recall is, has a use only inside a conversation.
        listed = (tool for tool in runtime.tools if not (tool.granted and tool.deferred))
        return [tool for tool in listed if permits(runtime, principal, tool)]

    async def sessions(self, *, limit: int | None = None, mcp: bool = False) -> list[SessionInfo]:
        """This agent's stored sessions, last updated first: if it is bound, its principal's.

        With `mcp`, those that hold the calls of MCP clients are listed too.
        """
        owner, rows = self.principal.id if self.principal else None, limit
        while True:  # Other agents may share the store.
            found = await self._store().sessions(owner=owner, limit=rows)
            own = [info for info in found if info.agent == self.name]
            own = [info for info in own if mcp or not info.id.startswith(MCP_PREFIX)]
            if not rows or len(found) < rows or len(own) >= (limit or 0):
                return own[:limit]
            rows *= 4

    async def pending(self) -> list[Pending]:
        """The open requests of all those sessions, oldest first."""
        owner = self.principal.id if self.principal else None
        return await pending_requests(self._store(), owner=owner, agent=self.name)

    async def unsettled(self) -> list[Unsettled]:
        """The calls of all those sessions that may have had their effect, oldest first."""
        owner = self.principal.id if self.principal else None
        found = await unsettled_calls(self._store(), owner=owner, agent=self.name)
        await self.runtime.stack.start()
        return [
            Unsettled(
                session=info.id,
                call_id=call.call_id,
                tool=call.name,
                arguments=shown_arguments(self.runtime.reachable_tool(call.name), call.arguments),
                principal=info.owner,
                started_at=call.at,
            )
            for info, call in found
        ]

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        max_depth: int = 3,
        **facts: Unpack[Facts],
    ) -> Tool:
        """This agent as a sub-agent. Putting an agent in `tools` does the same."""
        if self.principal:
            raise ConfigError("A sub-agent acts for its parent's principal. Pass it unbound.")
        name = name or self.name
        description = description or self.description or f"Hand a task to the {name} agent."
        return SubAgent(self.runtime, name, description, max_depth, **facts)

    @property
    def services(self) -> Mapping[str, Any]:
        return self.runtime.stack.shared.services

    @property
    def commands(self) -> Mapping[str, Command]:
        """The slash commands that plugins have added."""
        return self.runtime.stack.shared.commands

    def load(self, *plugins: Plugin) -> None:
        """Add plugins, all or none. Their tools are offered from the next step on."""
        self.runtime.stack.load(plugins)

    async def unload(self, plugin: Plugin) -> None:
        """Undo all that a plugin registered, after unloading those that need its services."""
        await self.runtime.stack.unload(plugin)

    async def aclose(self, grace: float = 10) -> None:
        """Give background turns `grace` seconds and end the rest as failed; flush, and close."""
        await self.runtime.aclose(grace)

    def _own_parts(self, host: Host) -> None:
        rendered = self.runtime.instructions
        given = rendered.tools_beside(rendered.skill_tools) if rendered else ()
        for tool in (*self.tools, *given):
            host.tool(tool.as_tool() if isinstance(tool, Agent) else tool)
        for policy in self.policies:
            host.policy(policy)
        if self.on_approval:
            host.on_approval(self.on_approval)

    def _session(
        self, id: str | None, principal: Principal | None, options: RunArguments
    ) -> Session[Output]:
        if id is None and options.get("id") is not None:
            raise ConfigError("An `id` prevents a repeat only within a session. Pass session= too.")
        return self._handle(id, principal, Caller(approver=self.approver, can_wait=id is not None))

    def _handle(
        self, id: str | None, principal: Principal | None, caller: Caller
    ) -> Session[Output]:
        if id is not None:
            check_session_id(id)
        store = MemoryStore() if id is None else self._store()
        principal = self._acting_for(principal)
        return Session(self.runtime, store, SessionId(id or new_id()), principal, caller)

    def _store(self) -> Store:
        if self.runtime.store is None:
            raise ConfigError(
                'A named session needs a store. Pass store="sessions.db" to the agent, or '
                'store="memory" if it may be lost when the process ends.'
            )
        return self.runtime.store

    def _acting_for(self, principal: Principal | None) -> Principal | None:
        if not isinstance(principal, Principal | None):
            raise ConfigError(f"Pass Principal(id, scopes=[...]), not {principal!r}.")
        if self.principal and principal not in (None, self.principal):
            raise Forbidden(f"This agent is bound to {self.principal.id!r}.")
        return principal or self.principal
