"""The public `Workflow`, and the driver that runs its function."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from inspect import iscoroutinefunction
from types import NoneType, UnionType
from typing import Any, Union, Unpack, get_args, get_origin

import msgspec

from treadle.agent import Agent
from treadle.agent.sub_agent import SubAgent
from treadle.errors import ApprovalClosed, ConfigError, LimitReached, StoreError, ToolError
from treadle.runtime.calls.approvals import read_reply
from treadle.runtime.calls.pipeline import Pipeline
from treadle.runtime.config import Deps, Output, RunArguments
from treadle.runtime.runtime import Runtime
from treadle.runtime.session.runners import Sessions
from treadle.runtime.turn.limits import Allowance
from treadle.runtime.turn.loop import Driver
from treadle.runtime.turn.turn import Caller, Turn, prepare
from treadle.sessions import Store
from treadle.sessions.effects import EffectRecord, child_session
from treadle.sessions.log import Log
from treadle.tools.base import Parked
from treadle.tools.lossless import dumped, loader, lossless
from treadle.tools.shapes import Shape
from treadle.tools.signature import parameters_of, qualified_name, signature_of
from treadle.types import CallId, Message, Pending, Principal, Result, SessionId
from treadle.types.events import Restarted, TurnEnded
from treadle.workflows.changes import Changes
from treadle.workflows.flow import Flow, Restart, from_text, tagged
from treadle.workflows.replay import Replay, Yielded

MAX_STEPS = 25_000
_DRY_SECONDS = 60


@dataclass(frozen=True, slots=True)
class Problem:
    """A waiting run that would not go on by itself under the present code."""

    session: SessionId
    message: str
    replaces: dict[str, Any] | None = None
    """For a changed step, as on `Pending`."""


class Workflow(Agent[Output, Deps]):
    """An agent whose turn is an async function of a `Flow` and, if it needs one, an input.

    A session holds one run. It takes the other arguments of `Agent`.
    """

    def __init__(self, function: Callable[..., Awaitable[Output]], /, **arguments: Any) -> None:
        self._driver = _FunctionDriver(function)
        for name in arguments.keys() & {"handoffs", "check_input", "check_output", "output"}:
            raise ConfigError(f"A workflow takes no `{name}`. Its function decides that.")
        arguments.setdefault("name", getattr(function, "__name__", "workflow"))
        arguments.setdefault("description", signature_of(function).description)
        arguments.setdefault("max_steps", MAX_STEPS)
        super().__init__(**arguments)

    def __repr__(self) -> str:
        return f"Workflow({self.name!r})"

    async def run(
        self,
        prompt: Any = None,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments[Deps]],
    ) -> Result[Output]:
        """Start a run with this input. With the same input again, give it or carry it on."""
        return await super().run(prompt, session=session, principal=principal, **options)

    def run_sync(
        self,
        prompt: Any = None,
        *,
        session: str | None = None,
        principal: Principal | None = None,
        **options: Unpack[RunArguments[Deps]],
    ) -> Result[Output]:
        """`run`, for code that is not async."""
        return super().run_sync(prompt, session=session, principal=principal, **options)

    async def check(self) -> list[Problem]:
        """Replay each waiting run on this code, and list those that would stop. No step runs."""
        await self.start()
        store, owner, problems = self._store(), self.principal and self.principal.id, []
        for info in await store.due(math.inf):
            if info.agent == self.name and owner in (None, info.owner):
                try:
                    problems += await _check(self._sessions, store, info.id, info.id)
                except StoreError as error:
                    await store.sessions(limit=1)  # If the whole store is out, this raises too.
                    problems.append(Problem(info.id, str(error)))
        return problems

    async def keep_all(self, request: Pending | Problem, *, by: str | None = None) -> None:
        """Keep the logged result in every run that has this changed step, stopped yet or not.

        The runs that have stopped go on at the next `wake`.
        """
        if not request.replaces or self.principal:
            raise ConfigError(
                "keep_all takes the request of a changed step, on an unbound workflow."
            )
        change = request.replaces["change"]
        record = EffectRecord(self._store(), change)
        await record.calls()
        while not await record.add(CallId(str(time.time()))):
            pass
        for other in await self.pending():
            if other.replaces and other.replaces["change"] == change:
                with suppress(ApprovalClosed):
                    await self.session(other.session).decide(other.id, False, by=by, keep=True)


class _FunctionDriver(Driver):
    converses = False

    def __init__(self, function: Callable[..., Awaitable[Any]]) -> None:
        names = list(parameters_of(function)) if callable(function) else []
        free = [name for name in names if name not in getattr(function, "keywords", ())]
        if not (iscoroutinefunction(function) and 1 <= len(free) <= 2):
            raise ConfigError(
                f"{qualified_name(function)} is not a workflow. Write `async def name(flow, input)`"
                ", with one input or none. For several values, take a dataclass."
            )
        self._function = function
        self._takes_input = len(free) == 2
        signature = signature_of(function)
        self.input_type = signature.type_of(free[1]) if self._takes_input else NoneType
        self._input = Shape(kind := self.input_type)
        is_union = get_origin(kind) in (Union, UnionType)
        self._takes_text = kind is Any or (is_union and str in get_args(kind))
        self.output_type = signature.returns
        self._load_output = loader(self.output_type)

    def message(self, prompt: Any) -> Message:
        """Unless the input may be text, text is read as typed in a chat or a command: as JSON."""
        if isinstance(prompt, Message):
            return prompt
        if not self._takes_input:
            return Message("user", "Start")
        try:
            if isinstance(prompt, str) and not self._takes_text:
                prompt = read_reply(prompt, self._input.convert, self._input.schema)
            plain = tagged(lossless(prompt), prompt, self._input.schema)
            self._input.convert(plain)
        except ToolError as error:
            raise ConfigError(f"This is not an input for the workflow. {error}") from None
        text = plain if self.input_type is str else msgspec.json.encode(plain).decode()
        return Message("user", text)

    def output(
        self, runtime: Runtime, text: str, value: tuple[str, str] | None, ended_by: str = ""
    ) -> tuple[Any, str]:
        if value:
            return self._load_output(*value), text
        return from_text(text, self.output_type), text  # A person has resolved it.

    async def drive(self, calls: Pipeline, allowance: Allowance) -> TurnEnded | None:
        turn = calls.turn
        while True:
            changes = _new_replay(calls)
            changes.replay.check_limits = partial(_check_limits, changes.replay, allowance)
            try:
                value = await changes.replay.run(partial(self._call, changes))
            except Yielded:
                await turn.record()
                return None
            except Restart as restart:
                await calls.close("the workflow restarted")
                await turn.record(Restarted(self.message(restart.input)))
                continue
            name, plain = dumped(value)
            try:
                self._load_output(name, plain)
            except ValueError as error:
                raise ConfigError(f"The workflow's result does not fit its type: {error}") from None
            return TurnEnded("completed", value=(name, plain))

    async def before_closing(self, calls: Pipeline) -> None:
        """Only the function knows the tools of the steps that are open."""
        if any(call.started for call in calls.turn.progress.open.values()):
            await self.dry_run(_new_replay(calls))

    async def dry_run(self, changes: Changes) -> Any:
        """Run the function as far as the log answers its steps."""
        changes.replay.dry = changes.preview
        async with asyncio.timeout(_DRY_SECONDS):
            return await changes.replay.run(partial(self._call, changes))

    def _call(self, changes: Changes) -> Awaitable[Any]:
        if not self._takes_input:
            return self._function(Flow(changes))
        progress = changes.replay.progress
        message = (progress.restarted or progress.input).message
        assert message
        plain = message.text if self.input_type is str else msgspec.json.decode(message.text)
        return self._function(Flow(changes), self._input.convert(plain))


def _new_replay(calls: Pipeline) -> Changes:
    restarted = calls.turn.progress.restarted
    return Changes(Replay(calls, f"flow{restarted.seq}" if restarted else "flow"))


def _check_limits(replay: Replay, allowance: Allowance) -> None:
    most = allowance.max_steps
    if most is not None and len(replay.matched) > most:
        raise LimitReached(
            f"The workflow has taken {most} steps. Go on afresh with flow.restart(input), or "
            "raise max_steps."
        )
    allowance.check()


async def replayed(sessions: Sessions, own: Log, deps: Any = None) -> tuple[Changes, Any]:
    """A dry run over a log. It ends with an error, the output as it is logged, or else `None`."""
    driver, principal = sessions.driver, own.state.turns[-1].input.principal
    assert isinstance(driver, _FunctionDriver)
    turn = Turn(sessions.runtime, own, None, {}, Caller(principal=principal, deps=deps))
    changes = _new_replay(Pipeline(turn))
    try:
        await prepare(turn)
        return changes, dumped(await driver.dry_run(changes))
    except (Parked, Restart):
        return changes, None
    except Exception as error:
        return changes, error


async def _check(sessions: Sessions, store: Store, id: SessionId, root: SessionId) -> list[Problem]:
    """Replay one run, and the workflows that it is waiting for."""
    own = Log(store, id)
    progress = (await own.refresh()).turn
    if not progress or progress.stop or sessions.driver.converses:
        return []
    (changes, error), problems = await replayed(sessions, own), []
    if isinstance(error, Exception):
        what = f"The replay fails with {type(error).__name__}: {error}"
        if name := changes.guessed:
            what = f"It cannot be checked past {name}, whose result is not logged. {what}"
        if not changes.stops:
            problems.append(Problem(root, what))
    for step in changes.replay.matched.values():
        if isinstance(tool := getattr(step, "tool", None), SubAgent) and (last := step.last):
            problems += await _check(tool.sessions, store, child_session(last.id), root)
    return [*(Problem(root, *stop) for stop in changes.stops), *problems]
