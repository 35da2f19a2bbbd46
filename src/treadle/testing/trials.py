"""One conversation with a user's agent, through a crash, a failure or neither."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from numbers import Number
from typing import Any, Self

from treadle.agent import Agent
from treadle.concurrency.callbacks import resolved
from treadle.errors import ConfigError, LimitReached, ToolError
from treadle.runtime import Approver, Call, Hooks, Session, Turn
from treadle.testing.crashing_store import Boundary, Crash, CrashingStore
from treadle.testing.replaying_model import RETRY, ReplayingModel, reword
from treadle.tools import NOT_DONE, Tool
from treadle.tools.calling import call_maybe_async
from treadle.tools.plain import jsonable
from treadle.types import CallFinished, CallId, Pending, Principal, ToolCall
from treadle.types.data import new_id
from treadle.types.events import NO_TIME_OUT, ApprovalDecided
from treadle.workflows import Workflow

Tally = dict[str, Any]
"""How often each effect happened, or by how much each number moved."""

TOTAL = "the number of effects"
_NEW_MESSAGE = "Are you still there?"


@dataclass(frozen=True)
class Scenario:
    """What all the trials of one `crash_test` share."""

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


@dataclass
class Trial:
    """One run of a scenario, and what was seen in it."""

    scenario: Scenario
    crash: Boundary | None = None
    resumed: bool = True
    """Or else a new message follows the crash."""
    failing: int = 0
    """The call that raises after its effect, counted from 1 over all that have one."""
    reworded: bool = False
    """Whether the model then tries it again in other words."""
    fault: str = ""
    """The crash or the failure that came, and what followed it, in words."""
    is_workflow: bool = False
    left_waiting: str = ""
    """A signal that the workflow needed, and that the test does not have."""
    error: BaseException | None = None
    timed_out: bool = False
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

    async def run(self) -> Self:
        given, store, id = self.scenario, CrashingStore(self.crash), f"crash-test-{new_id()}"
        if given.reset:
            await resolved(given.reset())
        given.model.rewind()
        before = await _tally(given.effects)
        async with AsyncExitStack() as agents:
            await self._process(agents, store, id, self._converse)
            if store.crashed_at and not self.timed_out:
                sequel = "resume" if self.resumed else "a new message"
                self.fault = f"Crash {store.crashed_at}, then {sequel}"
                self.error, store = None, store.restarted()
                await self._process(
                    agents, store, id, self._converse if self.resumed else self._ask
                )
            self.effects = _change(before, await _tally(given.effects))
        self.appends = store.appends
        self.results = [event for event in store.events if type(event) is CallFinished]
        return self

    async def _process(
        self, agents: AsyncExitStack, store: CrashingStore, id: str, work: Callable[..., Any]
    ) -> None:
        """Start the agent, and work until that is done, fails, crashes or takes too long."""
        given = self.scenario

        def adapt(hooks: Hooks) -> None:
            hooks.around_request += (given.model.around_request,)
            hooks.around_call += (self._watch,)

        agent = given.agent() if callable(given.agent) else given.agent
        if not isinstance(agent, Agent):
            raise ConfigError(f"Give an Agent, or a function that makes one, not {agent!r:.80}.")
        if agent is not given.agent:
            await agents.enter_async_context(agent)
        own = agent.approver and not given.approver and partial(self._decide, agent.approver)
        self.is_workflow = isinstance(agent, Workflow)
        agent = await agent.rehearsal(store, adapt, approver=own or None)
        session = agent.session(id, principal=given.principal, deps=given.deps)

        async def live() -> None:
            try:
                await work(session)
            except (Crash, Exception, BaseExceptionGroup) as error:
                self.error = error

        task = asyncio.create_task(live())
        try:
            self.timed_out = not (await asyncio.wait([task], timeout=given.timeout))[0]
        finally:
            store.dead = True
            task.cancel()
            await asyncio.wait([task])
        if not task.cancelled():
            task.result()  # A test's own verdict, such as `pytest.fail` in a tool.

    async def _watch(self, call: Call, run: Callable[[], Awaitable[Any]]) -> Any:
        # A retry counts with the attempt whose idempotency key it has.
        tool, id, first = call.tool, call.context.call_id, CallId(call.context.idempotency_key)
        self.tools[id] = self.tools[first] = tool
        if tool.composite:
            return await run()
        progress = Turn.of(call.context).progress
        written = progress.open[id].call
        if self.reworded and written.id == RETRY:
            self.rewording_passed = tool.name
            raise ToolError("Not run, since the test made these arguments up.")
        self.entered[first] += 1
        value = self.values[id] = await run()
        self.returned[first] += 1
        if tool.read_only or tool.granted:
            return value
        self.acted.append(written)
        if self.failing != len(self.acted):
            return value
        self.fault = f"Failure after effect {self.failing} ({tool.name})"
        if progress.replies:  # Or else it is a workflow's step, which nobody retries.
            arguments = reword(written.arguments) if self.reworded else written.arguments
            self.scenario.model.retries[id] = ToolCall(RETRY, written.name, arguments)
            self.fault += f", then {'a reworded' if self.reworded else 'an identical'} retry"
        raise ConnectionResetError("crash_test has lost this call's answer, on purpose.")

    async def _decide(self, approver: Approver | None, request: Pending) -> Any:
        """Once a tool has failed, a careful person approves no further call of it."""
        if any(call.name == request.tool for call in self.scenario.model.retries.values()):
            return False
        return await call_maybe_async(approver, request) if approver else True

    async def _converse(self, session: Session[Any]) -> None:
        await self._settle(session)
        for number, prompt in enumerate(self.scenario.prompts, 1):
            if not (await session.state()).knows(id := f"prompt-{number}"):
                await session.run(prompt, id=id)
                await self._settle(session)

    async def _ask(self, session: Session[Any]) -> None:
        try:
            await session.run(_NEW_MESSAGE, id="new-message")
            await self._settle(session)
        except LimitReached:  # The script has no part here, and a plugin may insist on one.
            if not (await session.result()).steps:
                raise

    async def _settle(self, session: Session[Any]) -> None:
        """Decide what waits, and resume, until every turn has ended."""
        approver = self.scenario.approver
        while (state := await session.state()).turn or state.queue:
            if not state.pending and state.idle and not await self._end_wait(session):
                return
            for request in state.pending:
                verdict = await self._decide(approver, request)
                if request.kind == "question" and self.is_workflow:
                    await _answer(session, request, verdict if approver else _any_answer(request))
                elif request.kind != "approval" and verdict is not False:
                    answer = "Done." if verdict is True else verdict
                    await session.decide(request.id, True, answer=answer)
                else:
                    reason = verdict if isinstance(verdict, str) else ""
                    await session.decide(request.id, verdict is True, reason=reason)
            await session.resume()
            await asyncio.sleep(0)  # Nothing above need ever wait, and the time-out must be heard.

    async def _end_wait(self, session: Session[Any]) -> bool:
        """Tell a workflow an outcome, send it a signal, or skip its first timer. Say if it did."""
        state = await session.state()
        for id in [it.call_id for it in state.waits if it.kind == "outcome"]:
            await session.resolve(id, self.values.get(id, NOT_DONE))
            return True
        awaited = [it.arguments["name"] for it in state.waits if it.kind == "signal"]
        for number, (name, payload) in enumerate(self.scenario.signals):
            if name in awaited and f"signal:{number}" not in state.signals:
                await session.signal(name, payload, id=str(number))
                return True
        first = min(state.waits, key=lambda it: it.expires_at, default=None)
        if first and first.kind == "signal" and first.expires_at >= first.asked_at + NO_TIME_OUT:
            self.left_waiting = first.arguments["name"]
        elif first:
            await session.store.append(session.id, [ApprovalDecided(first.id, False, "")], after=0)
        return not self.left_waiting


def _any_answer(question: Pending) -> Any:
    """Yes, the first choice, or some text. A made-up amount or record would test the wrong path."""
    schema = question.arguments["schema"]
    schema = schema.get("anyOf", [schema])[0]
    return schema.get("enum", [schema.get("type") == "boolean" or "Done."])[0]


async def _answer(session: Session[Any], question: Pending, answer: Any) -> None:
    try:
        await session.decide(question.id, True, answer=answer)
    except ConfigError as error:
        raise ConfigError(
            f"crash_test cannot answer {question.arguments['question']!r} with {answer!r}. {error} "
            "Pass approver=, a function of the request that returns the answer."
        ) from None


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
