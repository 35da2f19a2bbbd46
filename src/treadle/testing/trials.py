"""One conversation with a user's agent, through a crash, a failure or neither."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

from treadle.agent import Agent
from treadle.concurrency.callbacks import resolved
from treadle.errors import ConfigError, LimitReached, ToolError
from treadle.runtime import Approver, Call, Hooks, Session, Turn
from treadle.sessions import SessionState
from treadle.testing.crashing_store import Boundary, Crash, CrashingStore
from treadle.testing.replaying_model import ReplayingModel, Retry
from treadle.tools import NOT_DONE, Tool
from treadle.tools.calling import call_maybe_async
from treadle.tools.plain import jsonable
from treadle.types import CallFinished, CallId, Pending, Principal, SessionId, ToolCall
from treadle.types.data import new_id
from treadle.types.events import ApprovalDecided
from treadle.workflows import Workflow

Tally = dict[str, Any]
"""How often each effect happened, or by how much each number moved."""

TOTAL = "the number of effects"
_NEVER = 50 * 365 * 86400
"""A wait with no time-out is logged with one that is longer than this."""
_NEW_MESSAGE = "Are you still there?"


class Failure(NamedTuple):
    """A call that raises after its effect, and that the model then tries again."""

    effect: int
    """Counted from 1, over all the calls that have one."""
    reworded: bool


@dataclass
class Trial:
    """What was seen."""

    session: SessionId = field(default_factory=lambda: SessionId(f"crash-test-{new_id()}"))
    failure: Failure | None = None
    retry: Retry | None = None
    """Set once the failure has come."""
    fault: str = ""
    """The crash or the failure that came, and what followed it, in words."""
    resumed: bool = True
    """Or else a new message followed the crash."""
    is_workflow: bool = False
    left_waiting: str = ""
    """A signal that the workflow needed, and that the test does not have."""
    appends: int = 0
    error: BaseException | None = None
    timed_out: bool = False
    effects: Tally = field(default_factory=dict)
    results: list[CallFinished] = field(default_factory=list)
    entered: Counter[CallId] = field(default_factory=Counter)
    returned: Counter[CallId] = field(default_factory=Counter)
    values: dict[CallId, Any] = field(default_factory=dict)
    tools: dict[CallId, Tool] = field(default_factory=dict)
    acted: list[ToolCall] = field(default_factory=list)
    """The calls that have had an effect, in order."""
    rewording_passed: str = ""
    """The tool whose reworded retry would have run unasked."""

    @property
    def repeated(self) -> list[Tool]:
        return [self.tools[id] for id, times in self.entered.items() if times > 1]

    async def watch(self, call: Call, run: Callable[[], Awaitable[Any]]) -> Any:
        # A retry counts with the attempt whose idempotency key it has.
        tool, id, first = call.tool, call.context.call_id, CallId(call.context.idempotency_key)
        self.tools[id] = self.tools[first] = tool
        if tool.composite:
            return await run()
        progress = Turn.of(call.context).progress
        written = progress.open[id].call
        if self.retry and self.retry.reworded and written.id == Retry.ID:
            self.rewording_passed = tool.name
            raise ToolError("Not run, since the test made these arguments up.")
        self.entered[first] += 1
        value = self.values[id] = await run()
        self.returned[first] += 1
        if not (tool.read_only or tool.granted):
            self.acted.append(written)
            if self.failure and self.failure.effect == len(self.acted):
                self.retry = Retry(id, written, self.failure.reworded, bool(progress.replies))
                how = "a reworded" if self.failure.reworded else "an identical"
                self.fault = f"Failure after effect {len(self.acted)} ({tool.name})"
                self.fault += f", then {how} retry" if progress.replies else ""
                raise ConnectionResetError("crash_test has lost this call's answer, on purpose.")
        return value

    async def decide(self, approver: Approver | None, request: Pending) -> Any:
        """Once a tool has failed, a careful person approves no further call of it."""
        if self.retry and request.tool == self.retry.call.name and self.retry.by_model:
            return False
        return await call_maybe_async(approver, request) if approver else True


@dataclass(kw_only=True)
class Scenario:
    agent: Agent[Any] | Callable[[], Agent[Any]]
    model: ReplayingModel
    prompts: Sequence[Any]
    signals: Sequence[tuple[str, Any]]
    effects: Callable[[], Any] | None
    reset: Callable[[], Any] | None
    approver: Approver | None
    principal: Principal | None
    deps: Any
    timeout: float

    async def run(
        self, crash: Boundary | None = None, *, resume: bool = True, failure: Failure | None = None
    ) -> Trial:
        if self.reset:
            await resolved(self.reset())
        trial, store = Trial(resumed=resume, failure=failure), CrashingStore(crash)
        self.model.rewind(lambda: trial.retry)
        before = await _tally(self.effects)
        async with AsyncExitStack() as agents:
            await self._process(trial, store, agents, self._converse)
            if store.crashed_at and not trial.timed_out:
                sequel = "resume" if resume else "a new message"
                trial.fault = f"Crash {store.crashed_at}, then {sequel}"
                trial.error, store = None, store.restarted()
                await self._process(trial, store, agents, self._converse if resume else self._ask)
            trial.effects = _change(before, await _tally(self.effects))
        trial.appends = store.appends
        trial.results = [event for event in store.events if type(event) is CallFinished]
        return trial

    async def _process(
        self,
        trial: Trial,
        store: CrashingStore,
        agents: AsyncExitStack,
        work: Callable[[Trial, Session[Any]], Awaitable[None]],
    ) -> None:
        """Start the agent, and work until that is done, fails, crashes or takes too long."""

        def adapt(hooks: Hooks) -> None:
            hooks.around_request += (self.model.around_request,)
            hooks.around_call += (trial.watch,)

        agent = self.agent() if callable(self.agent) else self.agent
        if not isinstance(agent, Agent):
            raise ConfigError(f"Give an Agent, or a function that makes one, not {agent!r:.80}.")
        if agent is not self.agent:
            await agents.enter_async_context(agent)
        approver = (
            None if self.approver or not agent.approver else partial(trial.decide, agent.approver)
        )
        trial.is_workflow = isinstance(agent, Workflow)
        agent = await agent.rehearsal(store, adapt, approver=approver)
        session = agent.session(trial.session, principal=self.principal, deps=self.deps)

        async def live() -> None:
            try:
                await work(trial, session)
            except (Crash, Exception, BaseExceptionGroup) as error:
                trial.error = error

        task = asyncio.create_task(live())
        try:
            trial.timed_out = not (await asyncio.wait([task], timeout=self.timeout))[0]
        finally:
            store.dead = True
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()  # A test's own verdict, such as `pytest.fail` in a tool.

    async def _converse(self, trial: Trial, session: Session[Any]) -> None:
        await self._settle(trial, session)
        for number, prompt in enumerate(self.prompts, 1):
            if not (await session.state()).knows(id := f"prompt-{number}"):
                await session.run(prompt, id=id)
                await self._settle(trial, session)

    async def _ask(self, trial: Trial, session: Session[Any]) -> None:
        try:
            await session.run(_NEW_MESSAGE, id="new-message")
            await self._settle(trial, session)
        except LimitReached:  # The script has no part here, and a plugin may insist on one.
            if not _has_reply(await session.state()):
                raise

    async def _settle(self, trial: Trial, session: Session[Any]) -> None:
        """Decide what waits, and resume, until every turn has ended."""
        while (state := await session.state()).turn or state.queue:
            if not state.pending and state.idle and not await self._end_wait(trial, session):
                return
            for request in state.pending:
                verdict = await trial.decide(self.approver, request)
                if request.kind == "question" and trial.is_workflow and self.approver:
                    await session.decide(request.id, True, answer=verdict)
                elif request.kind != "approval" and verdict is not False:
                    answer = "Done." if verdict is True else verdict
                    await session.decide(request.id, True, answer=answer)
                else:
                    reason = verdict if isinstance(verdict, str) else ""
                    await session.decide(request.id, verdict is True, reason=reason)
            await session.resume()
            await asyncio.sleep(0)  # Nothing above need ever wait, and the time-out must be heard.

    async def _end_wait(self, trial: Trial, session: Session[Any]) -> bool:
        """Tell a workflow an outcome, send it a signal, or skip its first timer. Say if it did."""
        state = await session.state()
        waits = state.turn.waits if state.turn else []
        for id in [it.call_id for it in waits if it.kind == "outcome"]:
            await session.resolve(id, trial.values.get(id, NOT_DONE))
            return True
        awaited = [it.arguments["name"] for it in waits if it.kind == "signal"]
        for number, (name, payload) in enumerate(self.signals):
            if name in awaited and f"signal:{number}" not in state.signals:
                await session.signal(name, payload, id=str(number))
                return True
        first = min(waits, key=lambda it: it.expires_at, default=None)
        if first and first.kind == "signal" and first.expires_at > first.asked_at + _NEVER:
            trial.left_waiting = first.arguments["name"]
        elif first:
            await session.store.append(session.id, [ApprovalDecided(first.id, False, "")], after=0)
        return not trial.left_waiting


def _has_reply(state: SessionState) -> bool:
    return bool(state.turns and state.turns[-1].replies)


async def _tally(effects: Callable[[], Any] | None) -> Tally:
    found = await resolved(effects()) if effects else ()
    if isinstance(found, Number):
        return {TOTAL: found}
    if isinstance(found, Mapping):
        return dict(
            (str(key), value) if isinstance(value, Number) else (f"{key}: {_text(value)}", 1)
            for key, value in found.items()
        )
    if isinstance(found, str | bytes) or not isinstance(found, Iterable):
        raise ConfigError(
            f"`effects` must return a number, a list or a dict of numbers, not {found!r:.80}."
        )
    return Counter(map(_text, found))


def _change(before: Tally, after: Tally) -> Tally:
    moved = {key: after.get(key, 0) - before.get(key, 0) for key in {**before, **after}}
    return {key: round(by, 9) for key, by in moved.items() if by}


def _text(effect: Any) -> str:
    return json.dumps(jsonable(effect), ensure_ascii=False, sort_keys=True)
