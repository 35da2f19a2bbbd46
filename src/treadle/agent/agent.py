"""The public `Agent`."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from contextvars import Context, ContextVar
from copy import copy
from inspect import signature
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

from treadle.agent.built_in_tools import Transfer, WithdrawRequest
from treadle.agent.stack import Stack
from treadle.agent.sub_agent import SubAgent
from treadle.concurrency.blocking import run_blocking
from treadle.errors import ConfigError, Forbidden
from treadle.models import Model, ModelAdapter
from treadle.plugins.compaction import Compaction
from treadle.plugins.recall import Recall
from treadle.prompts.messages import UserInput
from treadle.runtime import MCP_PREFIX as MCP_PREFIX
from treadle.runtime import Approver, Call, Hooks, Host, Plugin, RunStream, Session
from treadle.runtime.calls.audit import shown_arguments
from treadle.runtime.config import Config, Deps, Output, RunArguments
from treadle.runtime.hooks import Command, Registrations
from treadle.runtime.runtime import Runtime
from treadle.runtime.session.runners import Sessions
from treadle.runtime.session.waking import AT_ONCE, Waker, Woken
from treadle.runtime.turn.loop import Driver
from treadle.runtime.turn.turn import Caller
from treadle.sessions import SessionInfo, Store, open_store, pending_requests
from treadle.sessions.effects import check_session_id
from treadle.sessions.manage import unsettled_calls
from treadle.sessions.store import Selection, place_of
from treadle.sessions.stores.memory import MemoryStore
from treadle.tools import Tool
from treadle.tools.base import Facts
from treadle.types import Pending, Principal, Result, SessionId, Unsettled
from treadle.types.data import new_id

being_loaded: ContextVar["list[Agent[Any]] | None"] = ContextVar("being_loaded", default=None)
"""While a loader runs a user's files, it collects the agents that they build."""
_DEFAULT_PLUGINS = (Compaction, Recall)
"""Every agent has these, unless it is given its own of the same class."""

if TYPE_CHECKING:  # To a type checker, an agent has the arguments and attributes of its config.
    from treadle.runtime.config import Config as _Configured
else:

    class _Configured(Generic[Output, Deps]):
        def __init__(self, *model, **arguments):
            self._build(Config(*model, **arguments))

        def __getattr__(self, name):
            if name not in Config.__dataclass_fields__:
                raise AttributeError(f"An agent has no attribute {name!r}.")
            return getattr(self.config, name)

        def __setattr__(self, name, value):
            if name in Config.__dataclass_fields__:
                raise ConfigError(f"An agent's `{name}` is fixed. Use agent.replace({name}=...).")
            vars(self)[name] = value

        __init__.__signature__ = signature(Config.__init__)


class Agent(_Configured[Output, Deps]):
    """A model, its instructions, tools and plugins. One agent serves many runs at once.

    Its arguments are the fields of its `config`. They can be read as attributes, and are fixed.
    """

    _principal: Principal | None = None
    _driver = Driver()

    def __repr__(self) -> str:
        return f"Agent({self.model!r}, name={self.name!r})"

    async def __aenter__(self) -> Self:
        """Open it again if it was closed, as when a test suite starts an app many times."""
        self._open_again()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @property
    def config(self) -> Config[Output, Deps]:
        """The arguments that it was built with."""
        return self._runtime.config

    @property
    def principal(self) -> Principal | None:
        """Who a view that `bind` has made acts for."""
        return self._principal

    async def run(
        self,
        prompt: UserInput,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments[Deps]],
    ) -> Result[Output]:
        """Answer a message: text, content blocks or both. With no `session`, nothing is kept."""
        return await self._session(session, principal, options).run(prompt, **options)

    def run_sync(
        self,
        prompt: UserInput,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments[Deps]],
    ) -> Result[Output]:
        """`run`, for code that is not async."""
        return run_blocking(self.run(prompt, session=session, principal=principal, **options))

    def stream(
        self,
        prompt: UserInput,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments[Deps]],
    ) -> RunStream[Output]:
        """`run` with its events: `async with agent.stream(...) as run: async for event in run`."""
        return self._session(session, principal, options).stream(prompt, **options)

    async def call(
        self,
        tool: str,
        arguments: dict[str, Any] | None = None,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments[Deps]],
    ) -> Result[Any]:
        """Run one tool through the pipeline, with no model. Its outcome is in `result.calls`."""
        return await self._session(session, principal, options).call(tool, arguments, **options)

    def session(
        self,
        id: str | None = None,
        *,
        principal: Principal | None = None,
        deps: Deps | None = None,
        model: Model | ModelAdapter | str | None = None,
        approver: Approver | None = None,
        store: Store | None = None,
    ) -> Session[Output, Deps]:
        """A handle on a stored session or, with no `id`, on a scratch conversation in memory.

        With `store`, the session is kept there. Only the agent's own store lets a turn wait.
        """
        approver = approver or self.approver
        caller = Caller(deps=deps, model=model, approver=approver, can_wait=store is None)
        return self._handle(id, principal, caller, store)

    def bind(self, principal: Principal) -> Self:
        """A view of this agent that acts only for `principal`, with the scopes that both have."""
        bound = copy(self)
        bound._principal = self._acting_for(principal)
        self._runtime.check_scopes(principal)
        return bound

    def replace(self, **changes: Any) -> Self:
        """A new agent with some arguments changed. It sets its plugins up anew, so close it too.

        Unless `store` is among the changes, it has the same sessions.
        """
        other = copy(self)
        changes.setdefault("store", self.open_store)
        other._build(dataclasses.replace(self.config, **changes))
        return other

    @property
    def open_store(self) -> Store | None:
        """The `Store` that its `store` argument names."""
        return self._runtime.store

    @property
    def current_model(self) -> Model:
        """The `Model` that its runs use unless they choose another."""
        return self._runtime.model()

    @property
    def closing(self) -> bool:
        """`aclose` has been called. Runs are refused once it is `closed`."""
        return self._sessions.background.closing

    @property
    def closed(self) -> bool:
        """Whether it has closed, and so refuses runs."""
        return self._runtime.closed

    async def start(self) -> None:
        """Let its plugins do their slow set-up now, and not before the first turn."""
        await self._runtime.start()

    def all_tools(self, *, below: bool = False) -> list[Tool]:
        """The tools that it has at this moment and, if `below`, those of its sub-agents."""
        return list(self._runtime.reachable_tools() if below else self._runtime.tools)

    def may_use(self, tool: Tool, principal: Principal | None = None) -> bool:
        """Whether its run targets and scopes, and those of the principal, all allow a tool."""
        return self._runtime.permits(self._acting_for(principal), tool)

    async def available_tools(self, principal: Principal | None = None) -> list[Tool]:
        """The tools that a principal may use, those that plugins find at their start included."""
        await self.start()
        self._runtime.check_scopes(self._acting_for(principal))
        # A tool that is both granted and deferred has a use only inside a conversation.
        listed = (tool for tool in self._runtime.tools if not (tool.granted and tool.deferred))
        return [tool for tool in listed if self.may_use(tool, principal)]

    async def sessions(
        self, *, limit: int | None = None, after: str | None = None, mcp: bool = False
    ) -> list[SessionInfo]:
        """This agent's stored sessions, last updated first: if it is bound, its principal's.

        Args:
            after: The `cursor` of the last row of the page before.
            mcp: List those that hold the calls of MCP clients too.
        """
        wanted = Selection(
            owner=self.principal.id if self.principal else None,
            agent=self.name,
            limit=limit,
            after=place_of(after) if after else None,
            not_prefixed=None if mcp else MCP_PREFIX,
        )
        return await self._store().select(wanted)

    async def pending(self, *, claims: dict[str, Any] | None = None) -> list[Pending]:
        """The open requests of all those sessions, oldest first.

        Args:
            claims: List only those of principals who have these, such as `{"tenant": "acme"}`.
        """
        owner = self.principal.id if self.principal else None
        return await pending_requests(self._store(), owner=owner, agent=self.name, claims=claims)

    async def unsettled(self, *, claims: dict[str, Any] | None = None) -> list[Unsettled]:
        """The calls of all those sessions that may have had their effect, oldest first."""
        owner = self.principal.id if self.principal else None
        found = await unsettled_calls(self._store(), owner=owner, agent=self.name, claims=claims)
        await self.start()
        return [
            Unsettled(
                session=info.id,
                call_id=call.call_id,
                tool=call.name,
                arguments=shown_arguments(self._runtime, call),
                principal=info.owner,
                started_at=call.at,
            )
            for info, call in found
        ]

    async def wake(self) -> Woken:
        """Carry on every turn that is due, or that a crash has left, and wait for them.

        Any number of processes may do so at once. `keep_waking` does it all the time.
        """
        self._runtime.check_open()
        owner = self.principal.id if self.principal else None
        return await Waker(self._sessions, self._store()).wake(owner)

    def keep_waking(self, *, concurrency: int = AT_ONCE) -> None:
        """From now until the agent closes, start each turn in the background when it is due."""
        background = self._sessions.background
        if not (background.closing or (background.waker and not background.waker.done())):
            waker = Waker(self._sessions, self._store(), concurrency)
            background.waker = asyncio.create_task(waker.keep_waking(), context=Context())

    def as_tool(
        self,
        name: str | None = None,
        description: str | None = None,
        *,
        input: Any = None,
        max_depth: int = 3,
        **facts: Unpack[Facts],
    ) -> Tool:
        """This agent as a sub-agent. Putting an agent in `tools` does the same.

        Args:
            input: The type of its task: by default text, or a workflow's input. It is given any
                but a string as JSON.
        """
        if self.principal:
            raise ConfigError("A sub-agent acts for its parent's principal. Pass it unbound.")
        name = name or self.name
        description = description or self.description or f"Hand a task to the {name} agent."
        return SubAgent(
            self._sessions, name, description, input or self._driver.input_type, max_depth, **facts
        )

    @property
    def services(self) -> Mapping[str, Any]:
        """What its plugins provide, by name."""
        return self._runtime.shared.services

    @property
    def commands(self) -> Mapping[str, Command]:
        """The slash commands that plugins have added."""
        return self._runtime.shared.commands

    def load(self, *plugins: Plugin) -> None:
        """Add plugins, all or none. Their tools are offered from the next step on."""
        self._stack.load(plugins)

    async def unload(self, plugin: Plugin) -> None:
        """Undo all that a plugin registered, after unloading those that need its services."""
        await self._stack.unload(plugin)

    async def aclose(self, grace: float = 10) -> None:
        """Give background turns `grace` seconds and end the rest as failed; flush, and close."""
        await self._sessions.background.aclose(grace)
        self._runtime.closed = True
        await self._stack.aclose()
        await self._sessions.checkpoint()
        await self._runtime.aclose()
        self._sessions.forget()

    async def rehearsal(self, store: Store, adapt: Callable[[Hooks], None], **changes: Any) -> Self:
        """For test kits: a view with the same tools and plugins, on a store of its own.

        `adapt` may change its copy of the hooks. Each sub-agent that it calls is such a view too.
        """
        self._runtime.check_open()
        changes |= {"store": store, "dispatcher": None}

        async def rehearse(original: Sessions) -> Sessions:
            await original.runtime.start()
            # Nobody is to be called about a test, and its approvals must not pass for real ones.
            hooks = dataclasses.replace(original.runtime.hooks, on_approval=(), on_audit=())
            adapt(hooks)
            hooks.around_call += (into_sub_agents,)
            config = dataclasses.replace(original.runtime.config, **changes)
            shared = dataclasses.replace(original.runtime.shared, hooks=hooks)
            runtime = Runtime(config, shared)
            runtime.handoffs = original.runtime.handoffs
            runtime.silenced = ("on_approval", "on_audit", *changes)
            return Sessions(runtime, original.driver)

        async def into_sub_agents(call: Call, run: Callable[[], Any]) -> Any:
            if not isinstance(call.tool, SubAgent):
                return await run()
            tool = copy(call.tool)
            tool.sessions = await rehearse(tool.sessions)
            return await tool.execute(call.arguments, call.context)

        view = copy(self)
        view._sessions = await rehearse(self._sessions)
        return view

    @property
    def _runtime(self) -> Runtime:
        return self._sessions.runtime

    def _build(self, config: Config[Output, Deps]) -> None:
        if (built := being_loaded.get()) is not None:
            built.append(self)
        shared = Registrations(services={"agent": self})
        self._sessions = Sessions(Runtime(config, shared), self._driver)
        self._stack = Stack(shared)
        self._set_up()

    def _set_up(self) -> None:
        defaults = [
            default()
            for default in _DEFAULT_PLUGINS
            if not any(isinstance(plugin, default) for plugin in self.plugins)
        ]
        self._stack.load([self._own_parts, *self.plugins, *defaults, self._withdrawing])
        runtime = self._runtime
        for tool in runtime.instructions.tools if runtime.instructions else ():
            if tool.name not in runtime.tools:  # Skill tools that no plugin has provided.
                runtime.tools.add(tool)
        runtime.first_tools = list(runtime.tools)

    def _open_again(self) -> None:
        if self.closed:
            self._set_up()
            self._runtime.closed = self._sessions.background.closing = False

    def _override(self, **changes: Any) -> None:
        """For loaders, whose agents' plugins are set up already: change where it runs."""
        self._runtime.config = dataclasses.replace(self.config, **changes)
        if "store" in changes:
            self._runtime.store = open_store(changes["store"])

    def _own_parts(self, host: Host) -> None:
        rendered = self._runtime.instructions
        given = rendered.tools_beside(rendered.skill_tools) if rendered else ()
        for tool in (*self.tools, *given):
            host.tool(tool.as_tool() if isinstance(tool, Agent) else tool)

        def add_handoffs() -> None:
            listed = self.handoffs() if callable(self.handoffs) else self.handoffs
            for other in listed:
                if not (isinstance(other, Agent) and other._driver.converses) or other.principal:
                    raise ConfigError(f"A handoff goes to an unbound Agent, not to {other!r:.80}.")
                if other.name == self.name:
                    raise ConfigError(f"Two agents of a team are named {self.name!r}. Set `name`.")
                host.tool(Transfer(other.config))
                self._runtime.handoffs.append(other._runtime)

        self._runtime.handoffs.clear()
        host.on_start(add_handoffs) if callable(self.handoffs) else add_handoffs()
        for policy in self.policies:
            host.policy(policy)
        if self.on_approval:
            host.on_approval(self.on_approval)

    def _withdrawing(self, host: Host) -> None:
        """Any tool may come to keep a request. The model is shown this one only once one has."""
        tools = self._runtime.tools
        if WithdrawRequest.name not in tools or any(it.on_message == "keep" for it in tools):
            host.tool(WithdrawRequest())

    def _session(
        self, id: str | None, principal: Principal | None, options: RunArguments[Any]
    ) -> Session[Output, Deps]:
        if id is None and options.get("id") is not None:
            raise ConfigError("An `id` prevents a repeat only within a session. Pass session= too.")
        return self._handle(id, principal, Caller(approver=self.approver, can_wait=id is not None))

    def _handle(
        self,
        id: str | None,
        principal: Principal | None,
        caller: Caller,
        store: Store | None = None,
    ) -> Session[Output, Deps]:
        if id is not None:
            check_session_id(id)
        store = store or (MemoryStore() if id is None else self._store())
        caller.principal = self._acting_for(principal)
        return Session(self._sessions.runner(store, SessionId(id or new_id()), caller))

    def _store(self) -> Store:
        if self._runtime.store is None:
            raise ConfigError(
                'A named session needs a store. Pass store="sessions.db" to the agent, or '
                'store="memory" if it may be lost when the process ends.'
            )
        return self._runtime.store

    def _acting_for(self, principal: Principal | None) -> Principal | None:
        if not isinstance(principal, Principal | None):
            raise ConfigError(f"Pass Principal(id, scopes=[...]), not {principal!r}.")
        if self.principal and principal not in (None, self.principal):
            raise Forbidden(f"This agent is bound to {self.principal.id!r}.")
        return principal or self.principal
