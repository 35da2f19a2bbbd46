"""A running turn, as the loop, the pipeline and plugins see it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from treadle.concurrency.tasks import LoopTask
from treadle.errors import ConfigError
from treadle.models import Model, Request
from treadle.prompts.render import Rendered, render_instructions
from treadle.runtime.access import grants
from treadle.runtime.host import AroundRequest, resolved, tell
from treadle.runtime.requests import build_request
from treadle.sessions import Claim, SessionState, Store
from treadle.sessions.state import CallState, TurnState
from treadle.tools import Context, Tool, ToolRegistry
from treadle.types import CallId, LiveEvent, Principal, Reply, SessionId, Settings, ToolSpec
from treadle.types import events as log
from treadle.types.live import Emit, Listener
from treadle.types.settings import Setup
from treadle.types.usage import Charge

if TYPE_CHECKING:
    from treadle.runtime.config import Approver
    from treadle.runtime.core import OpenSession, Runtime

_CACHING = Settings(cache=True)


class Caller(Struct, kw_only=True, eq=False):
    """What the program that runs a turn brings to it, beyond what is in the log."""

    principal: Principal | None = None
    deps: Any = None
    approver: "Approver | None" = None
    can_wait: bool = True
    """The session outlives this run, so others can follow it, add to it and decide in it."""
    background: bool = False
    """Nobody awaits the turn."""
    parent: "Turn | None" = None
    model: Any = None
    listener: Listener | None = None
    should_yield: Callable[[], bool] | None = None

    def yields(self) -> bool:
        """Whether a worker wants to stop, and leave the rest to another."""
        return bool(self.should_yield and self.should_yield())


class Turn:
    def __init__(
        self,
        runtime: "Runtime",
        session: "OpenSession",
        claim: Claim,
        principal: Principal | None,
        caller: Caller,
    ) -> None:
        self.runtime = runtime
        self.config = runtime.config
        self.hooks = runtime.hooks
        self.log = session.log
        self.state = session.log.state
        self.principal = principal
        self.caller = caller
        self.deps = self.config.deps if caller.deps is None else caller.deps
        self.loop = asyncio.get_running_loop()
        self._above: tuple[Turn, ...] = caller.parent.lineage if caller.parent else ()
        self.running: dict[CallId, Tool] = {}
        """The calls that this process has started."""
        self.unentered: set[CallId] = set()
        """Calls that are being logged as started, whose body has not begun."""
        self.sub_agents: list[SessionState] = []
        """On the topmost turn: the states of all the sub-agents that are running below it."""
        self.streaming = False
        self.task: LoopTask | None = None
        self.memo = session.memo
        """Scratch space that lasts while this process has the session open. Only a cache."""
        self._claim = claim
        self._channel = session.log.channel
        self.instructions = runtime.instructions or Rendered()
        self._own_tools = ToolRegistry()
        self._system = ""
        self._setup: tuple[object, Setup] | None = None
        self._model: Model | None = None

    @staticmethod
    def of(context: Context) -> "Turn":
        """The turn that a tool is running in."""
        if not isinstance(context.turn, Turn):
            raise ConfigError("This tool works only inside an agent. Give its plugin to an Agent.")
        return context.turn

    @property
    def lineage(self) -> tuple["Turn", ...]:
        """This turn, and those of the agents that it works for."""
        return (self, *self._above)

    @property
    def session(self) -> SessionId:
        return self.log.id

    @property
    def store(self) -> Store:
        return self.log.store

    @property
    def shared_store(self) -> Store:
        """Where effects are recorded across sessions, also for a run that has none."""
        return self.lineage[-1].runtime.counters

    @property
    def progress(self) -> TurnState:
        """This turn's part of the state."""
        return self.state.turns[-1]

    @property
    def model(self) -> Model:
        if self._model is None:
            chosen = self.caller.model or self.config.model or self.instructions.model
            parent = self.caller.parent
            self._model = parent.model if parent and not chosen else self.runtime.model(chosen)
        return self._model

    @property
    def is_cancelled(self) -> bool:
        """Whether the task that awaits the loop has been cancelled, even if a tool hid that."""
        assert self.task
        return self.task.awaiter_is_cancelled

    def record(self, *events: log.Event, durable: bool = False) -> Awaitable[object]:
        return self.log.append(events, claim=self._claim, durable=durable)

    async def spend(self, charge: Charge, source: str, *, step: bool = False) -> None:
        """Count a request that was made on this turn's behalf, here and in those above."""
        for turn in self.lineage:
            await turn.record(log.Spent(charge, source, step))

    def sender(self, model: Model, emit: Emit | None) -> Callable[[Request], Awaitable[Reply]]:
        """The way to a model, through the `around_request` hooks."""
        send: Callable[[Request], Awaitable[Reply]] = partial(model.complete, emit=emit)
        for hook in reversed(self.hooks.around_request):
            send = partial(_through, hook, self, send)
        return send

    async def ask(self, request: Request, model: Model | None = None) -> Reply:
        """Make a plugin's own request, which hooks see and the turn pays for."""
        model, purpose = model or self.model, request.purpose or "plugin"
        request = replace(request, agent=self.config.name, purpose=purpose, model=model.ref)
        reply = await self.sender(model, None)(request)
        await self.spend(reply.charge(time.time()), purpose)
        return reply

    async def reveal(self, *names: str) -> None:
        """Offer deferred tools for the rest of the session."""
        if not self.state.revealed.issuperset(names):
            await self.record(log.ToolsRevealed(names))

    def emit(self, event: LiveEvent) -> None:
        """Show a live event. Every token passes through here."""
        channel = self._channel
        shown = channel.current
        if shown is None:
            shown = channel.begin(self.state.seq)
        shown.append(event)
        if channel.followers:
            for wake in channel.followers:
                wake()
        if listener := self.caller.listener:
            listener(event)
        if self.hooks.on_stream:
            tell(self.hooks.on_stream, self.log.id, event)

    def context(self) -> Context:
        return Context(principal=self.principal, deps=self.deps, session=self.log.id, turn=self)

    def find(self, name: str) -> Tool | None:
        return self._own_tools.get(name) or self.runtime.tools.get(name)

    def tool_of(self, call: CallState) -> Tool | None:
        """The tool that a call ran on, even if it has been unloaded since."""
        return self.running.get(call.id) or self.find(call.call.name)

    def tools(self) -> list[Tool]:
        """The tools that this turn may use, deferred ones included."""
        return [tool for tool in (*self.runtime.tools, *self._own_tools) if self.may_use(tool)]

    def offered_tools(self) -> list[Tool]:
        """Those that the model is shown."""
        revealed = self.state.revealed
        return [tool for tool in self.tools() if not tool.deferred or tool.name in revealed]

    def may_use(self, tool: Tool) -> bool:
        return all(permits(turn.runtime, self.principal, tool) for turn in self.lineage)

    async def refresh_principal(self) -> None:
        if self.principal and self.config.refresh_principal and not self.caller.parent:
            current = await resolved(self.config.refresh_principal(self.principal))
            self.principal = current or Principal(self.principal.id)

    async def read_instructions(self) -> None:
        if self.runtime.instructions is None:
            tree = await resolved(self.config.instructions(self.context()))
            self.instructions = render_instructions(tree)
            self._own_tools = ToolRegistry(self.instructions.tools_beside(self.runtime.tools))
            if self._own_tools:
                ToolRegistry([*self.runtime.tools, *self._own_tools])  # Refuses a name used twice.
        sections = [self.instructions.system]
        for section in self.hooks.prompt:
            text: str | None = (
                section if isinstance(section, str) else await resolved(section(self))
            )
            sections.append(text or "")
        self._system = "\n\n".join(filter(None, sections))

    @property
    def setup(self) -> Setup:
        """What the next request has in front of its history."""
        key = (self.runtime.tools.version, self.state.revealed)
        if self._setup is None or self._setup[0] != key:
            model, given, options = self.model, self.instructions, self.progress.input.options
            own_strategy = model.strategy if isinstance(model.strategy, str) else None
            settings = _CACHING if model.settings.cache is None else Settings()
            setup = Setup(
                model=replace(model.ref, strategy=own_strategy, settings=model.settings),
                system=self._system,
                preamble=given.messages,
                tools=self._offer(key),
                output_schema=self.runtime.output.schema if self.runtime.output else None,
                strategy=options.strategy or self.config.strategy or given.strategy,
                settings=settings | given.settings | self.config.settings | options.settings,
            )
            logged = self.state.setup
            self._setup = key, logged if logged and logged == setup else setup
        return self._setup[1]

    def request(self) -> Request:
        """The next request, as history stands now."""
        progress = self.progress
        forced = progress.input.options.force_tool
        if forced and any(result.name == forced for result in progress.results):
            forced = None  # It has been called, so the model is free to answer.
        return build_request(self.state, self.setup, forced, self.config.name, self.memo)

    def _offer(self, key: object) -> tuple[ToolSpec, ...]:
        offers = self.runtime.offers
        scopes = self.principal and self.principal.scopes
        key = (key, scopes, *(turn.runtime for turn in self.lineage[1:]))
        if self._own_tools or key not in offers:
            offer = tuple(tool.spec for tool in self.offered_tools())
            if self._own_tools or len(offers) >= 1024:
                return offer
            offers[key] = offer
        return offers[key]


def _through(hook: AroundRequest, turn: Turn, send: Any, request: Request) -> Awaitable[Reply]:
    return hook(turn, request, send)


def permits(runtime: "Runtime", principal: Principal | None, tool: Tool) -> bool:
    """Whether the run target, the agent's scopes and the principal's all allow a tool."""
    config = runtime.config
    return (
        (config.allowed_targets is None or tool.target in config.allowed_targets)
        and (config.scopes is None or grants(tuple(config.scopes), tool))
        and (principal is None or grants(tuple(principal.scopes), tool))
    )
