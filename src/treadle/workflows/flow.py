"""What a workflow's function can do."""

import math
import random
import time
from collections.abc import Awaitable, Callable
from copy import copy
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from inspect import ismethod
from typing import Any, Generic, NoReturn, Self, TypeVar, cast, overload

import msgspec
from typing_extensions import TypeForm

from treadle.agent import Agent
from treadle.agent.sub_agent import SubAgent
from treadle.errors import ConfigError, ToolError, unknown_name
from treadle.runtime.calls.approvals import read_reply
from treadle.runtime.config import Deps
from treadle.tools import Tool
from treadle.tools.function import as_tool
from treadle.tools.lossless import loader, lossless
from treadle.tools.shapes import Shape
from treadle.types import CallFinished, Message, Principal, Result, SessionId
from treadle.workflows.changes import Changes
from treadle.workflows.replay import Step
from treadle.workflows.steps import CallStep, QuestionStep, Retry, SignalStep, WaitStep

T = TypeVar("T")
Duration = timedelta | float
_ANYTHING: Any = Any
_shape_of: Callable[[Any], Shape] = lru_cache(256)(Shape)
_loader_of = lru_cache(256)(loader)


class Restart(BaseException):
    """Raised by `Flow.restart`. No `except Exception` stops it."""

    def __init__(self, input: Any) -> None:
        self.input = input


class Flow(Generic[Deps]):
    """The first argument of a workflow's function. Whatever is awaited on it is a step.

    The function is run again each time that its run goes on. So all that it does to the world,
    and all that it reads from it, must be a step.
    """

    def __init__(self, changes: Changes) -> None:
        self._replay = changes.replay
        self._changes = changes
        self._functions: dict[str, object] = {}
        """The code behind the side effects of each name and arguments."""
        self._retry = Retry()
        self._tools: dict[Any, Tool] = {}
        self._agents: dict[Agent[Any, Any], AgentTool] = {}

    @property
    def session(self) -> SessionId:
        """The id of this run's session."""
        return self._replay.turn.session

    @property
    def principal(self) -> Principal | None:
        """Who the run acts for, or `None` for the program itself."""
        return self._replay.turn.principal

    @property
    def deps(self) -> Deps:
        """The run's `deps`, as its tools get them."""
        return self._replay.turn.deps  # type: ignore[no-any-return]

    @overload
    async def call(self, tool: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def call(self, tool: type[Tool] | str, /, *args: Any, **kwargs: Any) -> Any: ...
    @overload
    async def call(self, tool: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def call(self, tool: Tool, /, *args: Any, **kwargs: Any) -> Any: ...
    async def call(self, tool: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a tool, or one of the workflow's own by its name, and give its typed result.

        It raises `ToolError` if the call fails, or is denied or rejected.
        """
        found = self._tool(tool)
        if self._retry.attempts > 1 and not (found.read_only or found.idempotent):
            raise ConfigError(f"{found.name} cannot be retried: it is not read_only or idempotent.")
        fields = found.spec.parameters.get("properties", {})
        given = dict(zip(fields, args, strict=False)) | kwargs
        if len(given) < len(args) + len(kwargs):
            raise ConfigError(f"{found.name} has been given too many arguments, or one twice.")
        kind = found.result_type
        load = _loader_of(kind)  # A type that the log cannot give back shows before the effect.
        sent = lossless(given)
        sent = {name: tagged(it, given[name], fields.get(name, {})) for name, it in sent.items()}
        step = CallStep(self._replay, found, sent, self._changes, self._retry, kind)
        if not (found.read_only or isinstance(tool, str)):
            code = getattr(found, "run", None) or found
            if self._functions.setdefault(step.key.rpartition("#")[0], code) != code:
                raise ConfigError(
                    f"Two functions named {found.name} are called with the same arguments, so new "
                    "code could give one the other's result. Pass what differs as an argument."
                )
        end = await self._take(step)
        try:
            if end.value:
                return load(*end.value)
            return from_text(end.full_text or end.text, kind) if end.content else None
        except (ValueError, ToolError) as error:
            raise ConfigError(
                f"The logged result of {found.name} does not fit its return type: {error}"
            ) from None

    async def run(self, agent: Agent[T, Any], prompt: Any = None) -> Result[T]:
        """Run one turn of an agent, or a whole workflow, in a session of its own."""
        if (tool := self._agents.get(agent)) is None:
            tool = self._agents[agent] = AgentTool(agent)
        task = {"task": lossless(tool.sessions.driver.message(prompt).content)}
        step = _RunStep(self._replay, tool, task, self._changes, self._retry, tool.output_type)
        await self._take(step)
        return step.loaded  # type: ignore[no-any-return]

    @overload
    async def ask(self, question: str, *, timeout: Duration | None = None) -> str: ...
    @overload
    async def ask(
        self, question: str, answer: TypeForm[T], *, timeout: Duration | None = None
    ) -> T: ...
    async def ask(
        self, question: str, answer: Any = str, *, timeout: Duration | None = None
    ) -> Any:
        """Put a question to a person, who replies with `session.answer`.

        It raises `TimeoutError` after `timeout`, and `ToolError` if the question is rejected.
        """
        shape, shown = _shape_of(answer), {"question": str(question)}
        end = await self._take(QuestionStep(self._replay, "ask", shown, _seconds(timeout), shape))
        return end.content and read_reply(end.text, shape.convert, shape.schema)

    async def receive(
        self, name: str, payload: TypeForm[T] = _ANYTHING, *, timeout: Duration | None = None
    ) -> T:
        """Wait for the next `session.signal` of this name. After `timeout`, `TimeoutError`."""
        shape, shown = _shape_of(payload), {"name": name}
        end = await self._take(SignalStep(self._replay, "receive", shown, _seconds(timeout), shape))
        return end.content and shape.convert(msgspec.json.decode(end.text))  # type: ignore[return-value]

    async def sleep(self, duration: Duration) -> None:
        """Wait for a `timedelta`, or so many seconds. The run holds no process meanwhile."""
        seconds = _seconds(duration) or 0
        await self._take(WaitStep(self._replay, "sleep", {}, seconds, _shape_of(None)))

    def now(self) -> datetime:
        """The time, in UTC, at which the run first came here."""
        return datetime.fromtimestamp(self._noted("now", time.time), UTC)

    def random(self) -> float:
        """A number from 0 up to 1, which is the same on each replay."""
        return self._noted("random", random.SystemRandom().random)

    def retry(self, attempts: int, wait: Duration = 1) -> Self:
        """A view whose steps are tried so often in all. The wait doubles, up to an hour.

        It is for tools that are `read_only` or `idempotent`, and for agents.
        """
        if not isinstance(attempts, int) or attempts < 1:
            raise ConfigError(f"`attempts` is a whole number from 1, not {attempts!r}.")
        view = copy(self)
        view._retry = Retry(attempts, _seconds(wait) or 0)
        return view

    def restart(self, input: Any = None) -> NoReturn:
        """Go on afresh with a new input, and no steps to replay. Signals are kept."""
        self._replay.failure = restart = Restart(input)  # A `TaskGroup` would wrap it.
        raise restart

    def _noted(self, name: str, make: Callable[[], float]) -> float:
        return self._replay.noted(self._replay.key_for(name, None), make)

    def _tool(self, source: Any) -> Tool:
        turn = self._replay.turn
        if isinstance(source, Agent):
            raise ConfigError(f"Run the agent {source.name!r} with flow.run, not flow.call.")
        if isinstance(source, partial):  # Two that differ would be matched by their position.
            raise ConfigError("Give flow.call the arguments. To bind a client, use tool(partial).")
        if isinstance(source, str):
            if not (named := turn.find(source)):
                raise ConfigError(unknown_name("tool", source, [it.name for it in turn.tools()]))
            return named
        if isinstance(source, Tool):
            return source
        key = source if ismethod(source) else id(source)  # A callable object may have no hash.
        made = self._tools.get(key) or self._tools.setdefault(key, as_tool(source))
        # A function that the workflow lists as a tool keeps the facts that it is given there.
        listed = turn.find(made.name)
        return listed if listed and getattr(listed, "run", None) == source else made

    async def _take(self, step: Step) -> CallFinished:
        end = await self._replay.take(step)
        if end.outcome == "ok":
            return end
        if end.outcome == "expired" and isinstance(step, WaitStep):
            raise TimeoutError(f"Nothing came for {step.name}{step.arguments} in time.")
        raise ToolError(end.text)


class AgentTool(SubAgent):
    """Its task is the content of a message, as the log has it."""

    def __init__(self, agent: Agent[Any, Any]) -> None:
        plain = cast(SubAgent, agent.as_tool())
        super().__init__(plain.sessions, agent.name, plain.description, Any, 10)
        self.agent = agent
        self.output_type = getattr(plain.sessions.driver, "output_type", agent.output or str)

    def prompt(self, task: Any) -> Any:
        return msgspec.convert({"role": "user", "content": task}, Message)


class _RunStep(CallStep):
    tool: AgentTool
    loaded: Any = None

    async def load(self, end: CallFinished) -> None:
        """The result of its turn or, where a person has resolved it, one made of their words."""
        tool, turn = self.tool, self.replay.turn
        if end.value:
            self.loaded = await tool.session(turn, end.call_id).result()
        elif end.call_id and end.outcome == "ok":
            output, text = tool.sessions.driver.output(tool.runtime, end.text, None)
            self.loaded = Result(status="completed", text=text, output=output, session=turn.session)


def tagged(plain: Any, value: Any, schema: Any) -> Any:
    """A value's JSON, with the field that tells look-alike members of a union apart."""
    for member in schema.get("anyOf", ()) if type(plain) is dict and type(schema) is dict else ():
        for name, field in member.get("properties", {}).items():
            if name not in plain and field.get("enum") == [type(value).__name__]:
                return {name: type(value).__name__} | plain
    return plain


def from_text(text: str, kind: Any) -> Any:
    """A result that someone has handed in, or that is logged only in its redacted form."""
    shape = Shape(kind, for_result=True)
    return None if kind is type(None) else read_reply(text, shape.convert, shape.schema)


def _seconds(duration: Duration | None) -> float | None:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(seconds, int | float | None) or (seconds and math.isnan(seconds)):
        raise ConfigError(f"A duration is a timedelta or a number of seconds, not {duration!r}.")
    return seconds
