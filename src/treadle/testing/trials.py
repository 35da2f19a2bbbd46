"""One conversation with a user's agent, through a crash or with none."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any

from treadle.agent import Agent
from treadle.concurrency.callbacks import resolved
from treadle.errors import ConfigError, LimitReached
from treadle.runtime import Approver, Call, Delegate, Hooks, Session
from treadle.sessions import SessionState
from treadle.testing.effects import Tally, change, tally
from treadle.testing.mortal import Boundary, Crash, MortalStore
from treadle.testing.understudy import Understudy
from treadle.tools import Tool
from treadle.tools.calling import call_maybe_async
from treadle.types import CallFinished, CallId, Principal, SessionId
from treadle.types.data import new_id

_NEW_MESSAGE = "Are you still there?"


@dataclass
class Trial:
    """What was seen."""

    session: SessionId = field(default_factory=lambda: SessionId(f"crash-test-{new_id()}"))
    crash: str = ""
    resumed: bool = True
    """Or else a new message followed the crash."""
    appends: int = 0
    error: BaseException | None = None
    timed_out: bool = False
    effects: Tally = field(default_factory=dict)
    results: list[CallFinished] = field(default_factory=list)
    entered: Counter[CallId] = field(default_factory=Counter)
    returned: Counter[CallId] = field(default_factory=Counter)
    tools: dict[CallId, Tool] = field(default_factory=dict)

    @property
    def repeated(self) -> list[Tool]:
        return [self.tools[id] for id, times in self.entered.items() if times > 1]

    async def watch(self, call: Call, run: Callable[[], Awaitable[Any]]) -> Any:
        id = call.context.call_id
        self.tools[id] = call.tool
        if isinstance(call.tool, Delegate):
            return await run()
        self.entered[id] += 1
        value = await run()
        self.returned[id] += 1
        return value


@dataclass(kw_only=True)
class Scenario:
    agent: Agent[Any] | Callable[[], Agent[Any]]
    model: Understudy
    prompts: Sequence[Any]
    effects: Callable[[], Any] | None
    reset: Callable[[], Any] | None
    approver: Approver | None
    principal: Principal | None
    deps: Any
    timeout: float

    async def run(self, crash: Boundary | None = None, *, resume: bool = True) -> Trial:
        if self.reset:
            await resolved(self.reset())
        self.model.rewind()
        trial, store = Trial(resumed=resume), MortalStore(crash)
        before = await tally(self.effects)
        async with AsyncExitStack() as agents:
            await self._process(trial, store, agents, self._converse)
            if store.last_words and not trial.timed_out:
                trial.crash, trial.error, store = store.last_words, None, store.restarted()
                await self._process(trial, store, agents, self._converse if resume else self._ask)
            trial.effects = change(before, await tally(self.effects))
        trial.appends = store.appends
        trial.results = [event for event in store.events if type(event) is CallFinished]
        return trial

    async def _process(
        self,
        trial: Trial,
        store: MortalStore,
        agents: AsyncExitStack,
        work: Callable[[Session[Any]], Awaitable[None]],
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
        approver = None if self.approver else agent.approver
        agent = await agent.rehearsal(store, adapt, approver=approver)
        session = agent.session(trial.session, principal=self.principal, deps=self.deps)

        async def live() -> None:
            try:
                await work(session)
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

    async def _converse(self, session: Session[Any]) -> None:
        await self._settle(session)
        for number, prompt in enumerate(self.prompts, 1):
            if not (await session.state()).knows(id := f"prompt-{number}"):
                await session.run(prompt, id=id)
                await self._settle(session)

    async def _ask(self, session: Session[Any]) -> None:
        try:
            await session.run(_NEW_MESSAGE, id="new-message")
            await self._settle(session)
        except LimitReached:  # The script has no part here, and a plugin may insist on one.
            if not _has_reply(await session.state()):
                raise

    async def _settle(self, session: Session[Any]) -> None:
        """Decide what waits, and resume, until every turn has ended."""
        while (state := await session.state()).turn or state.queue:
            for request in state.pending:
                verdict = await call_maybe_async(self.approver, request) if self.approver else True
                if request.kind == "answer" and verdict is not False:
                    answer = "Done." if verdict is True else verdict
                    await session.decide(request.id, True, answer=answer)
                else:
                    reason = verdict if isinstance(verdict, str) else ""
                    await session.decide(request.id, verdict is True, reason=reason)
            await session.resume()
            await asyncio.sleep(0)  # Nothing above need ever wait, and the time-out must be heard.


def _has_reply(state: SessionState) -> bool:
    return bool(state.turns and state.turns[-1].replies)
