"""What a tool is."""

import re
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence, Sized
from enum import Enum
from functools import cached_property
from inspect import Parameter
from types import FunctionType
from typing import Any, Literal, TypedDict, get_args

from treadle.errors import ConfigError, unknown_name
from treadle.tools.calling import run_body
from treadle.tools.checking import Checker
from treadle.tools.context import Context
from treadle.tools.descriptions import describe
from treadle.tools.plain import exact
from treadle.tools.redaction import check_declared, is_write_only, redacted
from treadle.tools.results import ToolReturn
from treadle.tools.shapes import Parameters
from treadle.tools.signature import VARIADIC, Signature, is_context, parameters_of, signature_of
from treadle.types.events import Pending
from treadle.types.schemas import fields_in
from treadle.types.settings import ToolSpec

Target = Literal["tool", "bash", "background_bash"]
Arguments = dict[str, Any]
Getter = Callable[[Arguments, Context], Any]
Binding = Callable[[Arguments, Context], Awaitable[Any]]


class _Outcome(Enum):
    NOT_DONE = "NOT_DONE"


NOT_DONE = _Outcome.NOT_DONE
"""What `reconcile` returns when it is sure that the call had no effect."""


class Parked(Exception):
    """The call waits for someone else: a client's answer, or a sub-agent's approvals."""

    def __init__(self, requests: tuple[Pending, ...] = ()) -> None:
        super().__init__()
        self.requests = requests


class Facts(TypedDict, total=False):
    """The attributes of `Tool` that may be given as keywords."""

    read_only: bool
    idempotent: bool
    approval: bool | Callable[..., Any]
    summary: Callable[..., Any] | None
    reconcile: Callable[..., Any] | None
    once_per: Sequence[str] | Callable[..., Any] | None
    on_message: Literal["withdraw", "keep", "answer"]
    ends_turn: bool
    timeout: float | None
    redact: Sequence[str]
    redact_result: Sequence[str]
    target: Target
    granted: bool
    deferred: bool
    remember: Callable[[str], str] | None


def _binding(
    function: Callable[..., Any], names: Collection[str], owner: str, instance: object
) -> Binding:
    """A function such as `approval`, called with what its parameters ask for.

    Each gets the tool's argument of that name, the `Context`, or all the arguments.
    """
    parameters = parameters_of(function).values()
    getters = {
        it.name: _getter(it, names, owner, instance) for it in parameters if it.kind not in VARIADIC
    }
    positional = [it.name for it in parameters if it.kind is Parameter.POSITIONAL_ONLY]
    takes_the_rest = any(it.kind is Parameter.VAR_KEYWORD for it in parameters)

    async def call(arguments: Arguments, context: Context) -> Any:
        kwargs = {name: get(arguments, context) for name, get in getters.items()}
        args = [kwargs.pop(name) for name in positional]
        kwargs = arguments | kwargs if takes_the_rest else kwargs
        return await run_body(function, args, kwargs, drain=False)

    return call


def _getter(parameter: Parameter, names: Collection[str], owner: str, instance: object) -> Getter:
    name = parameter.name
    default = None if parameter.default is Parameter.empty else parameter.default
    if is_context(parameter.annotation) or (name in ("ctx", "context") and name not in names):
        return lambda _, context: context
    if name in names:
        return lambda arguments, _: arguments.get(name, default)
    if name in ("arguments", "args", "_"):
        return lambda arguments, _: dict(arguments)
    if name == "self":
        return lambda *_: instance
    if parameter.default is not Parameter.empty:
        return lambda *_: default
    # Were it handed all of them, `lambda curency: curency == "EUR"` would never ask.
    raise ConfigError(
        f"{owner}: {unknown_name('parameter', name, names)} "
        "It may also take `context`, and `arguments` for all of them as a dict."
    )


class Tool:
    """Subclass it, set facts as attributes, and write a typed `run` method, sync or async."""

    run: Callable[..., Any]
    parameters: dict[str, Any] | None = None
    """A JSON Schema to use in place of the signature of `run`, which then takes `**arguments`."""
    read_only: bool = False
    """It changes nothing, so it may be repeated, and run beside its like."""
    idempotent: bool = False
    """Running it again with the same `idempotency_key` has no further effect."""
    approval: bool | Callable[..., Any] = False
    """Always ask, or ask when this function of the arguments is true."""
    summary: Callable[..., Any] | None = None
    """Words a request for approval. It gets the arguments as plain JSON, with secrets hidden."""
    reconcile: Callable[..., Any] | None = None
    """Asks the outside system what came of a call. See `find_outcome`."""
    once_per: Sequence[str] | Callable[..., Any] | None = None
    """The arguments that name its effect, or a function of them that returns such a name.

    A second call with that name needs approval, in any session of the store.
    """
    on_message: Literal["withdraw", "keep", "answer"] = "withdraw"
    """What a new message does to its open request. With `keep`, the conversation goes on."""
    ends_turn: bool = False
    """What it returns is the turn's output, and the model is not asked again."""
    timeout: float | None = None
    """Seconds. `None` is the agent's `tool_timeout`, and `math.inf` is no limit."""
    _redact: Sequence[str] = ()
    redact_result: Sequence[str] = ()
    """Fields of the result that are hidden from the model and the log."""
    target: Target = "tool"
    granted: bool = False
    """It needs no scope, because it touches only its own session."""
    needs_principal: bool = False
    """It acts for a user, so a run that has no principal is a `ConfigError`."""
    deferred: bool = False
    """It is not offered until `Turn.reveal` names it."""
    data_schema: dict[str, Any] | None = None
    """A JSON Schema of `data`, where it returns `Structured`."""
    composite: bool = False
    """Its only effects are logged calls of its own, so after a crash it is run again."""
    remember: Callable[[str], str] | None = None
    """Picks what a compaction keeps of a result's text."""
    whole_up_to: int = 0
    """A result of up to this many characters is not clipped, whatever `max_result_chars` is."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not isinstance(declared := cls.redact, property):
            cls._redact, cls.redact = declared, Tool.redact  # type: ignore[assignment,method-assign]
        # Python would make a method of `approval = lambda cents: ...`.
        for fact in ("approval", "summary", "reconcile", "once_per", "remember"):
            value = vars(cls).get(fact)
            if isinstance(value, FunctionType) and "self" not in parameters_of(value):
                setattr(cls, fact, staticmethod(value))

    def __repr__(self) -> str:
        return f"<tool {self.name}: {self.origin}>"

    @cached_property
    def name(self) -> str:
        """By default the class's, in snake case."""
        return snake_case(type(self).__name__)

    @cached_property
    def description(self) -> str:
        """By default the class's docstring, or else that of `run`."""
        inherited = (describe(cls)[0] for cls in type(self).__mro__ if Tool in cls.__mro__[1:])
        return (
            describe(type(self))[0]
            or self._signature.description
            or next(filter(None, inherited), "")
        )

    @property
    def redact(self) -> Sequence[str]:
        """Fields of the arguments that are hidden from approvers and the audit trail.

        Those whose type is a secret, such as `SecretStr`, are added to the ones that you set.
        """
        declared = [self._redact] if isinstance(self._redact, str) else self._redact
        return [*declared, *self._secrets] if self._secrets else declared

    @redact.setter
    def redact(self, names: Sequence[str]) -> None:
        self._redact = names

    @property
    def origin(self) -> str:
        """Where it is defined, for error messages."""
        return f"{type(self).__module__}.{type(self).__qualname__}"

    @cached_property
    def spec(self) -> ToolSpec:
        """Derived on first use, and then the same object."""
        self._check_facts()
        _ = self._bindings  # A mistake in one of these shows before the first request.
        for name in () if callable(self.once_per) else self.once_per or ():
            if name not in self._input.names:
                problem = unknown_name("parameter", name, self._input.names)
                raise ConfigError(f"Tool {self.name!r}, once_per: {problem}")
        check_declared(self._redact, self._input.schema, f"Tool {self.name!r}, redact")
        if self.redact_result and hasattr(self, "run"):
            returned = self._signature.output_schema or {}
            check_declared(self.redact_result, returned, f"Tool {self.name!r}, redact_result")
        return ToolSpec(self.name, self.description, self._input.schema)

    def spec_among(self, offered: Sequence["Tool"]) -> ToolSpec:
        """What a model is shown of it, where that depends on the other tools."""
        return self.spec

    @cached_property
    def output_schema(self) -> dict[str, Any] | None:
        """A JSON Schema of the result, where it is known."""
        known = hasattr(self, "run") and not self.redact_result
        return self._signature.output_schema if known else None

    @property
    def result_type(self) -> Any:
        """What it says that it returns, or `Any`."""
        typed = self.parameters is None and hasattr(self, "run") and not self.redact_result
        returns = self._signature.returns if typed else Any
        return Any if returns is ToolReturn else returns

    def validate(self, arguments: Arguments) -> Arguments:
        """Typed arguments, with defaults filled in. A `ToolError` says what to correct."""
        validated: Arguments = self._input.convert(arguments)
        return validated

    def plain(self, arguments: Arguments) -> Arguments:
        """What was sent for validated arguments: equal for equal calls, in any process.

        It holds secrets as they are. Show it only without the fields in `redact`.
        """
        plain: Arguments = self._input.plain(arguments)
        return plain

    async def needs_approval(self, arguments: Arguments, context: Context) -> bool:
        """Whether a person must approve a call with these arguments."""
        asks = self._bindings.get("approval")
        return bool(await asks(arguments, context) if asks else self.approval)

    async def summarise(self, shown: Arguments, context: Context) -> str:
        """What `summary` says of a call, given its arguments as an approver sees them."""
        words = self._bindings.get("summary")
        return str(await words(shown, context) or "") if words else ""

    async def effect_name(self, arguments: Arguments, context: Context) -> Any:
        """What `once_per` makes of validated arguments, as plain JSON, secrets included."""
        _ = self.spec  # A mistyped name would make all calls one effect.
        if callable(self.once_per):
            return exact({"name": await self._bindings["once_per"](arguments, context)})
        sent, names = self.plain(arguments), sorted(self.once_per or ())
        return {it: _as_sent(exact(arguments.get(it)), sent.get(it)) for it in names}

    async def execute(self, arguments: Arguments, context: Context) -> Any:
        """Run the body on validated arguments."""
        signature, args = self._signature, []
        if signature.contexts or signature.positional:
            arguments = arguments | dict.fromkeys(signature.contexts, context)
            args = [arguments.pop(name) for name in signature.positional]
        result = await run_body(self.run, args, arguments)
        if hasattr(result, "__aiter__") and isinstance(result, Sized):
            # A lazy query, such as Django's, refuses to be read on the event loop.
            return await run_body(list, [result], {})
        return result

    async def find_outcome(self, arguments: Arguments, context: Context) -> Any:
        """Ask `reconcile` what came of a call that never finished.

        Gives its result, `NOT_DONE` if it had no effect, or `None` if nobody knows.
        """
        reconcile = self._bindings.get("reconcile")
        return await reconcile(arguments, context) if reconcile else None

    async def withdraw(self, context: Context) -> None:
        """A parked call of this tool will not be taken up again."""

    @cached_property
    def _signature(self) -> Signature:
        if not hasattr(self, "run") and type(self).execute is Tool.execute:
            raise ConfigError(f"{self.origin} has no `run` method. Write one, sync or async.")
        return signature_of(getattr(self, "run", lambda: None))

    @cached_property
    def _input(self) -> Parameters | Checker:
        if self.parameters is None:
            return self._signature.shape
        return Checker.for_arguments(self.parameters, owner=f"Tool {self.name!r}")

    @cached_property
    def _secrets(self) -> list[str]:
        marked = [name for name, field in fields_in(self._input.schema) if is_write_only(field)]
        typed = self._input
        for names, is_secret in typed.spellings() if isinstance(typed, Parameters) else ():
            # A field that is hidden under one of its names must not show under another.
            spelled = dict.fromkeys(names, "")
            if is_secret or (len(spelled) > 1 and redacted(spelled, self._redact) != spelled):
                marked += names
        return marked

    @cached_property
    def _bindings(self) -> dict[str, Binding]:
        """The facts that are functions of a call."""
        instance = getattr(getattr(self, "run", None), "__self__", self)
        return {
            fact: _binding(
                function, self._input.names, f"The {fact} function of tool {self.name!r}", instance
            )
            for fact in ("approval", "summary", "reconcile", "once_per")
            if callable(function := getattr(self, fact))
        }

    def _declare(self, facts: Mapping[str, Any]) -> None:
        for fact in facts.keys() - Facts.__optional_keys__:
            problem = unknown_name("option", fact, Facts.__optional_keys__)
            raise ConfigError(f"Tool {self.name!r}: {problem}")
        for fact, value in facts.items():
            setattr(self, fact, value)
        if facts:
            self._check_facts()

    def _check_facts(self) -> None:
        def expect(fact: str, holds: bool, wanted: str) -> None:
            if not holds:
                given = getattr(self, fact)
                raise ConfigError(f"Tool {self.name!r}: {fact} must be {wanted}, not {given!r}.")

        for fact in ("read_only", "idempotent", "granted", "deferred", "ends_turn"):
            expect(fact, isinstance(getattr(self, fact), bool), "True or False")
        for fact in ("summary", "reconcile", "remember"):
            expect(fact, (value := getattr(self, fact)) is None or callable(value), "a function")
        asks, seconds = self.approval, self.timeout
        expect("approval", isinstance(asks, bool) or callable(asks), "True, False or a function")
        positive = isinstance(seconds, int | float) and seconds > 0
        expect("timeout", seconds is None or positive, "a positive number of seconds")
        if (once := self.once_per) is not None:
            names = isinstance(once, list | tuple) and bool(once)
            expect("once_per", names or callable(once), "a list of its parameters, or a function")
            expect("read_only", not self.read_only, "False with once_per")
        ways = ("withdraw", "keep", "answer")
        expect("on_message", self.on_message in ways, f"one of {ways}")
        expect("target", self.target in get_args(Target), f"one of {get_args(Target)}")


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower().lstrip("_")


def _as_sent(value: Any, sent: Any) -> Any:
    """Without the fields that a record made up, such as a fresh id, which would hide a repeat."""
    if type(value) is type(sent) is dict and sent.keys() <= value.keys():
        return {
            key: _as_sent(it, sent.get(key)) for key, it in value.items() if key in sent or not it
        }
    if type(value) is type(sent) is list and len(value) == len(sent):
        return list(map(_as_sent, value, sent))
    return value
