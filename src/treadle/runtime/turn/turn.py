"""A running turn, as plugins, the loop and the pipeline see it."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import replace

from treadle.concurrency.callbacks import resolved, tell
from treadle.errors import ConfigError
from treadle.models import Model, Request
from treadle.prompts.render import render_instructions
from treadle.runtime.budgets import within_budgets
from treadle.runtime.config import Approver
from treadle.runtime.hooks import Hook, Hooks
from treadle.runtime.runtime import Runtime
from treadle.runtime.turn.setup import Prefix, build_request
from treadle.sessions import Claim, SessionState, Store
from treadle.sessions.log import Log
from treadle.sessions.state import TurnState
from treadle.tools import Context, Tool
from treadle.types import CallId, Event, LiveEvent, Message, Principal, Reply, SessionId
from treadle.types import events as log
from treadle.types.live import Emit, Listener
from treadle.types.reply import Charge
from treadle.types.settings import Setup


class Caller(Struct, kw_only=True, eq=False):
    """What the program that runs a turn brings to it, beyond what is in the log."""

    principal: Principal | None = None
    deps: Any = None
    approver: Approver | None = None
    can_wait: bool = True
    """The session outlives this run, so others can follow it, add to it and decide in it."""
    parent: "Turn | None" = None
    payer: "Turn | None" = None
    """The turn from within which this run was made, by a tool or a check."""
    model: Any = None
    listener: Listener | None = None
    should_yield: Callable[[], bool] | None = None

    def yields(self) -> bool:
        """Whether a worker wants to stop, and leave the rest to another."""
        return bool(self.should_yield and self.should_yield())


class CallMaker(Protocol):
    async def log_reply(self, replied: log.Replied) -> None: ...

    async def make(
        self, tool: Tool | str, arguments: dict[str, Any], key: str, parent: CallId | None
    ) -> log.CallFinished: ...


class Turn:
    """The answering of one input, from the moment that a writer takes it up until it stops."""

    pipeline: CallMaker
    progress: TurnState
    """This turn's part of the state, once its start is in the log."""

    def __init__(
        self, runtime: Runtime, log: Log, claim: Claim | None, memo: dict[Any, Any], caller: Caller
    ) -> None:
        self.runtime = runtime
        self.config = runtime.config
        self.log = log
        self.state = log.state
        if log.state.turns:
            self.progress = log.state.turns[-1]
        self.caller = caller
        self.deps = self.config.deps if caller.deps is None else caller.deps
        self.memo = memo
        """Scratch space that lasts while this process has the session open. Only a cache."""
        self._above: tuple[Turn, ...] = caller.parent.lineage if caller.parent else ()
        self.prefix = Prefix([turn.runtime for turn in self.lineage], caller.principal)
        self.sub_agents: list[SessionState] = caller.parent.sub_agents if caller.parent else []
        """The states of all the sub-agents that are running under the topmost turn."""
        above = caller.parent or caller.payer
        self.hooks: Hooks = runtime.hooks.under(above.hooks) if above else runtime.hooks
        """Its agent's, and those that the plugins above it pass down."""
        self.active = True
        self.held: list[Event] = []
        """Events that go into the log ahead of the next that are recorded, to save an append."""
        self._claim = claim
        self._channel = log.channel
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
        """The id of its session."""
        return self.log.id

    @property
    def agent(self) -> str:
        """The name of the agent that runs it, which after a handoff is a member of the team."""
        return self.config.name

    @property
    def store(self) -> Store:
        """The store that holds its log."""
        return self.log.store

    @property
    def shared_store(self) -> Store:
        """Where records that span sessions are kept, also for a run that has no session."""
        return self.lineage[-1].runtime.counters

    @property
    def payers(self) -> list["Turn"]:
        """The turns whose limits it counts against: itself, those above, and any that runs it."""
        above = self.caller.parent or self.caller.payer
        return [self, *above.payers] if above and above.active else [self]

    @property
    def principal(self) -> Principal | None:
        """Who it acts for, or `None` for the program itself."""
        return self.prefix.principal

    @property
    def model(self) -> Model:
        """The run's model, or else its agent's, or else that of a sub-agent's parent."""
        if self._model is None:
            chosen = self.caller.model or self.config.model or self.prefix.instructions.model
            parent = self.caller.parent
            self._model = parent.model if parent and not chosen else self.runtime.model(chosen)
        return self._model

    @property
    def setup(self) -> Setup:
        """What the next request has in front of its history."""
        return self.prefix.setup(self.state, self._model or self.model)

    def request(self) -> Request:
        """The next request, as history stands now."""
        progress = self.progress
        forced = progress.input.options.force_tool
        if forced and progress.replies and not self.find(forced):
            forced = None  # A hosted tool may have run within that reply, and left no result.
        elif forced and any(result.name == forced for result in progress.results):
            forced = None  # It has been called, so the model is free to answer.
        return build_request(self.state, self.setup, forced, self.config.name, self.memo)

    def find(self, name: str) -> Tool | None:
        """The tool with this name, if the turn has one."""
        return self.prefix.find(name)

    def tools(self) -> list[Tool]:
        """The tools that this turn may use, deferred ones included."""
        return self.prefix.tools()

    def add_tools(self, *tools: Tool) -> None:
        """Give tools to this turn alone, such as its principal's own, until it ends or pauses."""
        self.prefix.add_tools(tools)

    def may_use(self, tool: Tool) -> bool:
        """Whether the turn's scopes and run targets allow a tool."""
        return self.prefix.may_use(tool)

    def context(self) -> Context:
        """A `Context` for code that runs in this turn, outside any call."""
        return Context(principal=self.principal, deps=self.deps, session=self.log.id, turn=self)

    def record(self, *events: log.Event, durable: bool = False) -> Awaitable[object]:
        """Append events to the log. With `durable`, they outlast a power cut."""
        if self.held:
            held = self.held[:]
            del self.held[: len(held)]  # Another thread may be adding to it.
            events = (*held, *events)
        return self.log.append(events, claim=self._claim, durable=durable)

    async def call(
        self,
        tool: Tool | str,
        arguments: dict[str, Any],
        *,
        key: str,
        within: Context | None = None,
    ) -> log.CallFinished:
        """Make a call of your own, through the whole pipeline. The model does not see it.

        A call that must wait for a person raises `Parked`. Let that through: your code is run
        again after the decision, and a `key` that has finished then gives its logged result.

        Args:
            key: Names this call within the turn, or within the tool that makes it.
            within: The context of the tool that makes the call, if a tool does.
        """
        parent = within.call_id if within else None
        return await self.pipeline.make(tool, arguments, f"{parent or ''}/{key}", parent)

    async def ask(self, request: Request, model: Model | None = None) -> Reply:
        """Make a plugin's own request, which hooks see and the turn pays for."""
        model, purpose = model or self.model, request.purpose or "plugin"
        request = replace(request, agent=self.config.name, purpose=purpose, model=model.ref)
        await self.log.load(request.messages)
        began, reply = time.time(), await sender(self, model, None)(request)
        await self.spend(reply.charge(now := time.time()), purpose, duration=now - began)
        return reply

    async def spend(
        self, charge: Charge, source: str, *, step: bool = False, duration: float = 0.0
    ) -> None:
        """Count a request that was made on this turn's behalf, here and in those above."""
        await self.record(log.Spent(charge, source, step, duration))
        await self.pass_up(charge, source, step, duration)

    async def pass_up(self, charge: Charge, source: str, step: bool, duration: float) -> None:
        """Count one of its own requests in the turns above it."""
        for turn in self.payers[1:]:
            if turn in self.lineage:
                await turn.record(log.Spent(charge, source, step, duration))
            else:  # It may be on another event loop.
                turn.held.append(log.Spent(charge, source, step, duration))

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
        if listeners := self.runtime.hooks.on_stream:
            tell(listeners, self.log.id, event)


running_turn: ContextVar[Turn | None] = ContextVar("running_turn", default=None)
"""The turn that this code runs in, so that an agent which it runs is counted there."""


async def find_deps(turn: Turn) -> None:
    if (deps_for := turn.config.deps_for) and turn.caller.deps is None:
        turn.deps = await resolved(deps_for(turn.principal))


async def find_instructions(turn: Turn) -> None:
    if turn.runtime.instructions is None:
        tree = await resolved(turn.config.instructions(turn.context()))
        turn.prefix.take_instructions(render_instructions(tree))


async def prepare(turn: Turn) -> None:
    """Find the turn's `deps`, and ask its instructions and plugins for its system prompt."""
    await find_deps(turn)
    await find_instructions(turn)
    sections = []
    for section in turn.runtime.hooks.prompt:
        sections.append(section if isinstance(section, str) else await resolved(section(turn)))
    turn.prefix.take_sections(sections)


def taking(turn: Turn, queued: log.InputQueued) -> list[Event]:
    """The events with which a turn takes an input."""
    unchecked = bool(queued.message and (turn.config.check_input or queued.checked_for))
    return [log.InputTaken(queued.id, unchecked), *queued.spent]


def sender(turn: Turn, model: Model, emit: Emit | None) -> Callable[[Request], Awaitable[Reply]]:
    """The way to a model, through the `around_request` hooks."""
    send: Callable[[Request], Awaitable[Reply]] = partial(model.complete, emit=emit)
    for hook in reversed(turn.hooks.around_request):
        send = partial(_through, hook, turn, send)
    if turn.config.budgets or turn.caller.parent or turn.caller.payer:
        payers = [it for it in turn.payers if it.config.budgets]
        budgets = [(b, it.shared_store, it.principal) for it in payers for b in it.config.budgets]
        send = partial(within_budgets, budgets, send) if budgets else send
    return partial(_filtered, turn, send) if turn.config.handoff_filter else send


async def _filtered(
    turn: Turn, send: Callable[[Request], Awaitable[Reply]], request: Request
) -> Reply:
    """Send a step with what its agent chooses to see of the history from before it took over."""
    state, choose = turn.state, turn.config.handoff_filter
    since = len(state.transcript) - state.handed_at.get(turn.agent, 0)
    count = len(state.history) - since
    if request.purpose or not choose or turn.agent not in state.handed_at or count <= 0:
        return await send(request)
    messages, start = list(request.messages), len(turn.setup.preamble)
    kept = await resolved(choose(messages[start : start + count]))
    if not (isinstance(kept, Sequence) and all(isinstance(it, Message) for it in kept)):
        raise ConfigError(f"The handoff_filter of {turn.agent!r} must return a list of Messages.")
    messages[start : start + count] = kept
    stale = max(request.stale_before, start + count) + len(kept) - count
    return await send(replace(request, messages=messages, stale_before=stale, memo=None))


def _through(hook: Hook, turn: Turn, send: Any, request: Request) -> Any:
    return hook(turn, request, send)
