"""Everything that can be set on an agent, and what one run may override."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Any, Generic, Protocol, TypedDict, get_args

import msgspec
from typing_extensions import TypeForm, TypeVar

from treadle.concurrency.callbacks import Maybe
from treadle.errors import ConfigError, unknown_name
from treadle.models import Model, ModelAdapter
from treadle.models.secrets import hidden
from treadle.models.strategies import get_strategy
from treadle.runtime.access import RateLimit
from treadle.runtime.budgets import Budget
from treadle.runtime.hooks import Plugin, Policy
from treadle.sessions import Store
from treadle.tools.base import Target, Tool
from treadle.tools.context import Context
from treadle.types import AgentId, Message, Pending, Principal, Reply, SessionId, Settings
from treadle.types.settings import Limits, RunOptions

Output = TypeVar("Output", default=str)
Deps = TypeVar("Deps", default=Any)
DEFAULT_TOOL_TIMEOUT = 300
_NO_DEPS: Any = None
"""Typed so that a checker lets the runs of an agent with no `deps` bring any."""
Approver = Callable[[Pending], Maybe[bool | str]]
"""Decides in place. Only `True` approves; a string is the reason for rejecting."""


UNSHARED = "Workers cannot see a store in memory. Use PostgreSQL or, on one machine, SQLite."


class Dispatcher(Protocol):
    """Hands turns to workers, which call `Session.work`. `dispatch` may also take `store=`."""

    async def dispatch(self, agent: AgentId, session: SessionId) -> None:
        """Return once some worker is sure to look at the session after this moment."""


class AgentLike(Protocol):
    def as_tool(self) -> Tool: ...


@dataclass(eq=False, repr=False, frozen=True)
class Config(Generic[Output, Deps]):
    """The arguments of `Agent`."""

    model: Model | ModelAdapter | str | None = None
    """By default `TREADLE_MODEL`, the first provider with a key, or the embedded model."""
    _: KW_ONLY
    name: str = "agent"
    description: str = ""
    """What it is for, as another agent is told."""
    instructions: Any = None
    """Text, prompt components, or a function of the run's `Context` that returns them."""
    tools: Sequence[Tool | Callable[..., Any] | AgentLike] = ()
    """Functions, `Tool`s and other agents."""
    handoffs: Sequence[AgentLike] | Callable[[], Sequence[AgentLike]] = ()
    """Agents that may take the conversation over. A function that lists them allows cycles."""
    on_handoff: Callable[[Context[Deps]], object] | None = None
    """Runs when this agent is handed a conversation. A `ToolError` refuses that."""
    handoff_filter: Callable[[list[Message]], Maybe[Sequence[Message]]] | None = None
    """Gives what this agent's model sees of the messages from before it took over."""
    plugins: Sequence[Plugin] = ()
    output: TypeForm[Output] = str  # type: ignore[assignment]
    """The type of `Result.output`, or a JSON Schema. A union here would spoil inference."""
    store: Store | str | PathLike[str] | None = None
    strategy: str | None = None
    settings: Settings | None = None
    deps: Deps = _NO_DEPS
    """`Context.deps`, unless a run or a session brings its own."""

    deps_for: Callable[[Principal | None], Maybe[Deps]] | None = None
    """Gives `deps` for a turn's principal, wherever the turn runs or goes on."""

    scopes: Sequence[str] | None = None
    """The most that any run may use. A principal's scopes narrow it further."""
    policies: Sequence[Policy] = ()
    check_input: Sequence[Callable[..., Any] | AgentLike] = ()
    """Each gets a message's text, and returns `None` or a replacement, or raises `Blocked`."""
    check_output: Sequence[Callable[..., Any] | AgentLike] = ()
    """The same for the typed output. A `ToolError` sends the model back."""
    check_result: Sequence[Callable[..., Any] | AgentLike] = ()
    """The same for what each tool returns. A `ToolError` takes the place of the result."""
    rate_limits: Sequence[RateLimit] = ()
    budgets: Sequence[Budget] = ()
    allowed_targets: Collection[Target] | None = None
    approver: Approver | None = None
    on_approval: Callable[[Pending], Maybe[object]] | None = None
    """Hears of each request, to notify people."""
    approval_ttl: float = 7 * 24 * 3600
    refresh_principal: Callable[[Principal], Maybe[Principal | None]] | None = None
    """Gives a logged principal's rights as they are now, when a turn is taken up from the log."""

    max_steps: int | None = 100
    max_total_tokens: int | None = None
    max_seconds: float | None = None
    """Time that a turn spends paused does not count, and the clock starts anew after it."""
    max_cost: float | None = None
    max_corrections: int = 3
    """How often in a row the model may get its calls or its typed output wrong."""
    max_continuations: int = 5
    continue_when: Callable[[Reply], bool] | None = None
    """Whether a reply with no calls goes on. By default, when its provider paused it."""

    parallel_tools: bool = False
    tool_timeout: float | None = DEFAULT_TOOL_TIMEOUT
    max_result_chars: int = 30_000
    busy_timeout: float = 300
    """How long a run waits for another writer, before `SessionBusy`."""
    dispatcher: Dispatcher | None = None

    def __post_init__(self) -> None:
        for name in _LISTS:
            given = () if name == "handoffs" and callable(self.handoffs) else getattr(self, name)
            if isinstance(given, str) or not isinstance(given, Collection | None):
                raise ConfigError(f"`{name}` takes a list, not {given!r}.")
        for name in _PLAIN:
            if (given := getattr(self, name)) is not getattr(Config, name):
                object.__setattr__(self, name, checked(name, given, Config.__annotations__[name]))
        if self.dispatcher and self.store == "memory":
            raise ConfigError(UNSHARED)
        for target in self.allowed_targets or ():
            if target not in get_args(Target):
                raise ConfigError(unknown_name("run target", target, get_args(Target)))
        if self.strategy not in (None, "auto") and not self.plugins:  # One might register it.
            get_strategy(self.strategy or "")


_LISTS = [
    *("scopes", "allowed_targets", "tools", "handoffs", "plugins", "policies"),
    *("check_input", "check_output", "check_result", "rate_limits", "budgets"),
]
_PLAIN = [
    name
    for name, kind in Config.__annotations__.items()
    if kind in (int, float, int | None, float | None, Settings | None)
]


class Options(TypedDict, total=False):
    id: str | None
    """Names the input, so that sending it again does not run it again."""
    force_tool: str | None
    """The model must call this tool first."""
    strategy: str | None
    settings: Settings | None
    max_steps: int | None
    max_total_tokens: int | None
    max_seconds: float | None
    max_cost: float | None
    surface: str
    """Where the input came from, for the audit trail."""
    self_approval: bool
    """`False` keeps the run's own principal from approving its calls."""


class RunArguments(Options, Generic[Deps], total=False):
    """Objects are not logged, so whoever carries the turn on may have to bring these again."""

    deps: Deps
    model: Model | ModelAdapter | str | None


def logged_options(given: Options) -> RunOptions:
    if unknown := given.keys() - RunArguments.__annotations__.keys():
        raise ConfigError(unknown_name("run option", min(unknown), RunArguments.__annotations__))
    if (strategy := given.get("strategy")) and strategy != "auto":
        get_strategy(strategy)
    values: dict[str, Any] = dict(given)
    limits = Limits(**{name: values.get(name) for name in Limits.__struct_fields__})
    kept = {name: values[name] for name in RunOptions.__struct_fields__ if name in values}
    asked = RunOptions(limits=limits, **kept)
    options: RunOptions = checked("the run's options", asked, RunOptions)
    if options.settings and (shown := hidden(options.settings)) != options.settings:
        raise ConfigError(
            f"A run's settings are logged, and these hold a secret: {shown!r:.300}. Put it on the "
            "model, as in run(..., model=model.replace(options=...)), or in the agent's settings."
        )
    return options


def checked(name: str, value: Any, kind: Any) -> Any:
    """A setting as its declared type, which is what the log can hold: 1e6 as an int, say."""
    try:
        return msgspec.convert(msgspec.to_builtins(value), kind, strict=False)
    except (TypeError, msgspec.ValidationError) as error:
        raise ConfigError(f"`{name}` cannot be {value!r:.200}: {error}.") from None
