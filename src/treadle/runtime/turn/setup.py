"""Building a turn's requests. Each is a function of the log, so a past one can be built again."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from treadle.errors import StoreError
from treadle.models import Model, Request, ScriptedModel
from treadle.models.secrets import hidden
from treadle.prompts.render import Rendered
from treadle.runtime.runtime import Runtime
from treadle.sessions import SessionState, fold
from treadle.tools import Tool, ToolRegistry
from treadle.types import Event, Principal, Replied, Settings, ToolSpec
from treadle.types.settings import Setup

_CACHING = Settings(cache=True)


class Prefix:
    """What comes before history in one turn's requests: its system prompt, tools and settings."""

    logged: Setup
    """The latest `setup`, as the log may hold it."""

    def __init__(self, runtimes: Sequence[Runtime], principal: Principal | None) -> None:
        """`runtimes` are the turn's own, and then those of the agents that it works for."""
        self.principal = principal
        self.instructions = runtimes[0].instructions or Rendered()
        self._runtime, self._runtimes = runtimes[0], runtimes
        self._own_tools: ToolRegistry | None = None
        self._system = ""
        self._setup: tuple[object, Setup] | None = None

    def take_instructions(self, instructions: Rendered) -> None:
        """Use instructions that were made for this turn, with the tools that they bring."""
        self.instructions = instructions
        if own := instructions.tools_beside(self._runtime.tools):
            self.add_tools(own)

    def add_tools(self, tools: Iterable[Tool]) -> None:
        own = {tool.name: tool for tool in (*(self._own_tools or ()), *tools)}.values()
        ToolRegistry([*self._runtime.tools, *own])  # Refuses a name that is used twice.
        self._own_tools, self._setup = ToolRegistry(own), None

    def take_sections(self, sections: Iterable[str | None]) -> None:
        self._system = "\n\n".join(filter(None, [self.instructions.system, *sections]))

    def find(self, name: str) -> Tool | None:
        return (self._own_tools and self._own_tools.get(name)) or self._runtime.tools.get(name)

    def may_use(self, tool: Tool) -> bool:
        return all(runtime.permits(self.principal, tool) for runtime in self._runtimes)

    def tools(self) -> list[Tool]:
        return list(filter(self.may_use, (*self._runtime.tools, *(self._own_tools or ()))))

    def offered_tools(self, state: SessionState) -> list[Tool]:
        """Those that the model is shown."""
        return [tool for tool in self.tools() if not tool.deferred or tool.name in state.revealed]

    def setup(self, state: SessionState, model: Model) -> Setup:
        runtime = self._runtime
        key = (runtime.tools.version, state.revealed)
        if self._setup is None or self._setup[0] != key:
            config, given = runtime.config, self.instructions
            options = state.turns[-1].input.options
            own_strategy = model.strategy if isinstance(model.strategy, str) else None
            settings = _CACHING if model.settings.cache is None else Settings()
            setup = Setup(
                model=replace(model.ref, strategy=own_strategy, settings=model.settings),
                system=self._system,
                preamble=given.messages,
                tools=self._offer(state, key),
                output_schema=runtime.output.schema if runtime.output else None,
                strategy=options.strategy or config.strategy or given.strategy,
                settings=settings | given.settings | config.settings | options.settings,
            )
            logged = _without_secrets(setup)
            self.logged = state.setup if state.setup and state.setup == logged else logged
            self._setup = key, self.logged if logged is setup else setup
        return self._setup[1]

    def _offer(self, state: SessionState, key: object) -> tuple[ToolSpec, ...]:
        offers = self._runtime.offers
        key = (key, self.principal and self.principal.scopes, *self._runtimes[1:])
        if self._own_tools or key not in offers:
            offered = self.offered_tools(state)
            offer = tuple(tool.spec_among(offered) for tool in offered)
            if self._own_tools or len(offers) >= 1024:
                return offer
            offers[key] = offer
        return offers[key]


def _without_secrets(setup: Setup) -> Setup:
    own, given = setup.model.settings, setup.settings
    if not (own.options or own.hosted_tools or given.options or given.hosted_tools):
        return setup
    return replace(setup, model=replace(setup.model, settings=hidden(own)), settings=hidden(given))


def build_request(
    state: SessionState,
    setup: Setup,
    forced_tool: str | None,
    agent: str = "",
    memo: dict[Any, Any] | None = None,
) -> Request:
    return Request(
        messages=[*setup.preamble, *state.history],
        system=setup.system,
        tools=setup.tools,
        forced_tool=forced_tool,
        output_schema=setup.output_schema,
        strategy=setup.strategy,
        settings=setup.settings,
        stale_before=state.stale_before and len(setup.preamble) + state.stale_before,
        agent=agent,
        memo=memo,
    )


def past_request(events: Sequence[Event], step: int) -> tuple[Model, Request]:
    """The model and request of a session's step, counted from 1. `model.prepare` encodes it."""
    replies = [event for event in events if type(event) is Replied]
    if not 1 <= step <= len(replies):
        raise StoreError(f"There is no step {step}: the session has {len(replies)}.")
    replied = replies[step - 1]
    state = fold(events[: replied.seq - 1])
    assert state.setup and state.started
    request = build_request(state, state.setup, replied.forced_tool, state.started.agent)
    ref = state.setup.model
    absent = ScriptedModel()  # An adapter is code, which a log does not hold.
    absent.name = ref.name
    model = Model.from_ref(ref) if ref.protocol else Model(absent)
    return model.replace(strategy=ref.strategy, **asdict(ref.settings)), request
