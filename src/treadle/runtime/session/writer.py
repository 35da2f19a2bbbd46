"""Holding a session's claim, and moving its turns along."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from msgspec.structs import replace

from treadle.concurrency.callbacks import notify
from treadle.concurrency.gate import Gate, next_ticket, open_files_allowed
from treadle.concurrency.tasks import runs_within, uninterrupted
from treadle.errors import Blocked, ConfigError, Forbidden, SessionBusy, StoreError, logger
from treadle.runtime.calls.pipeline import Pipeline
from treadle.runtime.runtime import Runtime
from treadle.runtime.turn.loop import DirectCall, Driver, abandon, run_turn
from treadle.runtime.turn.turn import Caller, Turn, prepare, taking
from treadle.sessions import Claim, SessionState
from treadle.sessions.log import Log
from treadle.types import CancelAsked, InputQueued, TurnEnded, TurnResumed, TurnStarted

_RETRY_PAUSES = (0, 0.1, 0.5, 2, 10, 30)
_DIRECT = DirectCall()
_within_turn = ContextVar("within_turn", default=False)


@cache
def _file_claims() -> Gate:
    """A claim on a store of files keeps one open. The rest are for sockets and inner turns."""
    return Gate(open_files_allowed() // 4)


class Background:
    """The tasks of one agent that nobody awaits."""

    def __init__(self) -> None:
        self.closing = False
        self.waker: asyncio.Task[None] | None = None
        """The task that looks for turns that are due. It runs none itself."""
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def aclose(self, grace: float) -> None:
        self.closing, loop = True, asyncio.get_running_loop()
        if self.waker and self.waker.get_loop() is loop and self.waker.cancel():
            await asyncio.wait([self.waker])
        deadline = loop.time() + grace
        while tasks := [task for task in tuple(self._tasks) if task.get_loop() is loop]:
            _, late = await asyncio.wait(tasks, timeout=max(deadline - loop.time(), 0))
            for task in late:
                task.cancel()
            await asyncio.wait(tasks)


class OpenSession:
    """What one agent keeps of a session in this process, between turns. All of it is a cache."""

    def __init__(self, runtime: Runtime, driver: Driver, background: Background, log: Log) -> None:
        self.runtime = runtime
        self.driver = driver
        self.background = background
        self.log = log
        self.memo: dict[Any, Any] = {}
        self.lock = asyncio.Lock()
        """Lines local writers up, in order, ahead of the store's claim."""
        self.holder: asyncio.Task[Any] | None = None
        self.standing_by: Writer | None = None
        """The background writer that is waiting for the claim, if any."""
        self.senders: dict[str, Caller] = {}
        """The callers behind the inputs that are to run in the background."""
        self.arriving: list[InputQueued] = []
        """The inputs that are not logged yet, since their checks or the agent's start take time."""
        self.arrival = asyncio.Lock()
        """Lines those up, so that a quick check does not overtake a slow one."""
        self.early_cancels: dict[str, CancelAsked] = {}
        """Those of inputs that were still arriving. Each is logged with its input."""
        self.on_idle: Callable[[], None] = lambda: None

    def wake(self) -> None:
        """Do what there is to do in the background, once the claim is free."""
        if not self.standing_by and self.has_work():
            self.standing_by = writer = _BackgroundWriter(self)
            self.background.spawn(writer.work())

    def has_work(self) -> bool:
        """Whether a background writer of this agent could move the session along."""
        state = self.log.state
        if not (state.asked_for or state.decided):
            return False
        queued = state.next_input
        to_close = state.turn and (state.turn.stop or not (state.decided or state.resent))
        if to_close or queued.id in state.cancelled:
            return True  # Any agent can close a turn.
        own = queued.agent == self.runtime.config.name
        return own and not self.lacks(queued, self.senders.get(queued.id))

    def lacks(self, queued: InputQueued, caller: Caller | None) -> str:
        """What a turn was begun with and is not at hand, in words.

        Without `deps` it would spend its approvals on calls that cannot work. Without its model
        it would show the conversation to another.
        """
        runtime, model = self.runtime, queued.own_model
        if model and not ((caller and caller.model) or runtime.own_model(model)):
            return (
                "This turn was begun with its own `model`, an object that this agent does not "
                "have. Use agent.session(id, model=...), or cancel the turn."
            )
        if not queued.deps or (caller and caller.deps is not None) or runtime.config.deps_for:
            return ""
        if queued.deps == "agent" and runtime.config.deps is not None:
            return ""
        return (
            "This turn was begun with `deps`, which are not logged, and this handle has none. "
            "Use agent.session(id, deps=...), give the agent `deps_for`, or cancel the turn."
        )

    def check_lacks(self, queued: InputQueued, caller: Caller) -> None:
        if lacking := self.lacks(queued, caller):
            raise ConfigError(lacking)

    def check_can_run(self, queued: InputQueued, caller: Caller) -> None:
        """Agents may take turns in a session, but each has its own tools and rules."""
        if queued.agent != (name := self.runtime.config.name):
            raise ConfigError(
                f"This turn is for the agent {queued.agent!r}, and this is {name!r}. "
                "Carry it on with that agent, or cancel it."
            )
        self.check_lacks(queued, caller)

    def check_access(self, caller: Caller, *, write: bool = True) -> SessionState:
        """A session may begin at any moment, so this is asked again after each read."""
        state, principal, id = self.log.state, caller.principal, self.log.id
        if started := state.started:
            if principal and started.owner != principal.id:
                raise Forbidden(f"Session {id!r} does not belong to {principal.id!r}.")
            if write and started.parent and not caller.parent:
                raise Forbidden(f"Session {id!r} is a sub-agent's. Use {started.parent!r}.")
        return state

    def refuse_own_turn(self) -> None:
        if self.holder and runs_within(self.holder):
            raise ConfigError(
                f"This code runs inside a turn of session {self.log.id!r}, and would wait for that "
                "turn to end. Use send, steer or decide, which do not wait."
            )

    def busy(self) -> SessionBusy:
        return SessionBusy(
            f"Session {self.log.id!r} was still running another turn after "
            f"{self.runtime.config.busy_timeout} s. "
            "Use send() to queue a message, or raise busy_timeout."
        )


class Writer:
    """Runs a session's turns for a caller that awaits them. Only a writer takes the claim."""

    def __init__(self, session: OpenSession, caller: Caller, *, wakes: bool = False) -> None:
        """If it `wakes`, whatever came in while it held the claim goes on in the background."""
        self.log = session.log
        self.caller = caller
        self.error: Exception | None = None
        """What ended the last turn that it ran."""
        self.patience = session.runtime.config.busy_timeout
        """How long it waits for the claim."""
        self.is_awaited = True
        """Otherwise only a shutdown cancels its task, and that is no wish to stop the turn."""
        self._session = session
        self._wakes = wakes
        self._claim: Claim | None = None
        self._gate: Gate | None = None

    @asynccontextmanager
    async def holding(self, since: float | None = None) -> AsyncIterator[SessionState]:
        await self._acquire(since)
        wakes = self._wakes
        if self._gate:
            _within_turn.set(True)
        try:
            await self.log.refresh()
            yield self._session.check_access(self.caller)
        except BaseException as error:
            # After a fault of the store, another try at once would end the same way.
            wakes = wakes and self.is_awaited and not isinstance(error, StoreError)
            raise
        finally:
            if self._gate:
                _within_turn.set(False)
            leaving = self._release(wakes)
            await (uninterrupted(leaving) if self.caller.can_wait else leaving)

    async def answer(self, input_id: str, *, revive: bool) -> None:
        """Close any turn that is in an input's way, and run its own until it ends or waits."""
        state = self.log.state
        while not (state.idle or has_ended(state, input_id)):
            await self._advance(revive=revive and input_id in state.turn_of, fresh=not revive)

    async def drain(self, *, revive: bool, heard: bool = False) -> None:
        """Run turns until none can go on. Without `revive`, only a message ends a crashed one.

        A turn's error is logged, unless it is `Blocked`, or the last and `heard` by a caller.
        """
        state = self.log.state
        while True:
            if revive and (state.scheduled or state.kept):
                await self.log.append_if(_scheduled_input)
            if state.idle or self.caller.yields() or not (revive or self._session.has_work()):
                return
            await self._advance(revive=revive)
            if not (isinstance(self.error, Blocked | None) or (heard and state.idle)):
                logger.error("A turn of session %s failed", self.log.id, exc_info=self.error)

    async def give_up(self, input_id: str, error: Exception) -> None:
        state = self.log.state
        if not state.idle and (queued := state.next_input).id == input_id:
            calls = await self.take_up(queued)
            await self._open(calls.turn, queued)
            await uninterrupted(abandon(calls, error))

    @property
    def can_reopen(self) -> bool:
        """Whether the last turn has failed, or is a waiting workflow, whose code may be new."""
        state = self.log.state
        if state.turn:
            return state.turn.blocked and not self._session.driver.converses
        ended = state.turns[-1].ended if state.turns else None
        return bool(ended and ended.status == "failed" and not state.queue)

    async def reopen(self) -> None:
        if self.can_reopen:
            self._session.check_can_run(self.log.state.turns[-1].input, self.caller)
            await self.log.append([TurnResumed()], claim=self._claim, durable=True)

    async def take_up(self, queued: InputQueued) -> Pipeline:
        """A turn for an input, with its sender's `deps`, model and approver, if they are here."""
        assert self._claim
        session, principal, caller = self._session, queued.principal, self.caller
        if sender := session.senders.get(queued.id):
            caller = replace(caller, deps=sender.deps, approver=sender.approver)
        if queued.own_model:
            brought = (sender and sender.model) or caller.model
            caller = replace(caller, model=session.runtime.own_model(queued.own_model, brought))
        acting = (sender or caller).principal
        if caller.parent:
            principal = caller.parent.principal
        elif self.log.state.turn and principal and acting and acting.id == principal.id:
            principal = acting  # Their rights as they are now.
        caller = caller if caller.principal is principal else replace(caller, principal=principal)
        runtime, state = session.runtime, self.log.state
        await self.log.load(state.queue, state.turn_of.get(queued.id))
        if state.holders and (name := state.agent_for(queued)) != runtime.config.name:
            runtime = await runtime.member(name)
        return Pipeline(Turn(runtime, self.log, self._claim, session.memo, caller))

    async def _advance(self, *, revive: bool, fresh: bool = False) -> None:
        """Close the open turn, carry it on, or start the next. A `fresh` input has just come."""
        session = self._session
        state = session.check_access(self.caller)
        progress, queued = state.turn, state.next_input
        calls, self.error = await self.take_up(queued), None
        turn = calls.turn
        if progress and (progress.stop or not (progress.paused or progress.resent or revive)):
            # The instructions may bring tools. If they fail, the turn must still be closed.
            with suppress(Exception):
                await prepare(turn)
                await session.driver.before_closing(calls)
            return await uninterrupted(abandon(calls))
        if queued.id not in state.cancelled:
            session.check_can_run(queued, turn.caller)
        self.log.listener = turn.caller.listener
        await self._open(turn, queued)
        driver = _DIRECT if queued.call and not queued.request else session.driver
        since = asyncio.get_running_loop().time()
        refresh = not (turn.caller.parent or (fresh and progress is None))
        try:
            while True:
                calls.agent, calls.since = turn.progress.agent, since
                await run_turn(calls, driver, refresh=refresh, is_awaited=self.is_awaited)
                if not state.turn or state.turn.agent == calls.agent:
                    break
                calls = await self.take_up(queued)
                calls.turn.prefix.principal, refresh = turn.principal, False
        except Exception as error:
            if state.turn:
                raise  # Not even its end could be logged.
            self.error = error
        if (model := turn.progress.input.own_model) and not (state.turn or self.error):
            later = (*state.queue.values(), *session.arriving, *(it.input for it in state.timed))
            if all(it.own_model != model for it in later):  # A handle's inputs share its model.
                session.runtime.own_models.pop(model, None)

    async def _open(self, turn: Turn, queued: InputQueued) -> None:
        state = turn.state
        if state.resent or (state.turn and state.turn.paused):
            await turn.record(TurnResumed())
        elif not state.turn:
            await turn.record(TurnStarted(queued.id), *taking(turn, queued))
            turn.progress = state.turns[-1]

    async def _acquire(self, since: float | None) -> None:
        session, now = self._session, time.monotonic
        session.refuse_own_turn()
        deadline = (since or now()) + self.patience
        try:
            async with (
                asyncio.timeout(deadline - now()) if session.lock.locked() else nullcontext()
            ):
                await session.lock.acquire()
        except TimeoutError:
            raise session.busy() from None
        try:
            pause = 0.005
            if self.log.store.files and not _within_turn.get():  # Its caller would wait for ever.
                await _file_claims().enter(next_ticket())
                self._gate = _file_claims()
            while not (claim := await self.log.store.claim(self.log.id)):
                if now() >= deadline or await self._stops_waiting():
                    raise session.busy()
                await asyncio.sleep(pause := min(pause * 2, 0.1))
        except BaseException:
            self._unlock()
            raise
        self._claim, session.holder = claim, asyncio.current_task()

    def _unlock(self) -> None:
        self._session.lock.release()
        if self._gate:
            self._gate.leave()
            self._gate = None

    async def _stops_waiting(self) -> bool:
        return self.caller.yields()

    async def _release(self, wakes: bool) -> None:
        assert self._claim
        session, state = self._session, self.log.state
        session.holder = self.log.listener = self.log.channel.current = None
        if not self.log.channel.followers:
            self.log.channel.segments.clear()
        for input_id in [id for id in session.senders if has_ended(state, id)]:
            del session.senders[input_id]
        try:
            await self.log.store.release(self._claim)
        finally:
            self._unlock()
        session.on_idle()
        if listeners := session.runtime.hooks.on_flush:
            await notify(listeners)
        if wakes:
            with suppress(StoreError):  # The turn's end is durable, so its run has succeeded.
                if (await self.log.refresh()).asked_for:
                    session.wake()
        await self.log.checkpoint()


def has_ended(state: SessionState, input_id: str) -> TurnEnded | None:
    """The end of an input's turn, unless a resend is to carry that on."""
    turn = state.turn_of.get(input_id)
    return turn.ended if turn and not turn.resent else None


def _scheduled_input(state: SessionState) -> list[InputQueued]:
    """The next that is due. It waits for an open turn to end, so that it withdraws no request."""
    first = min(state.timed, key=lambda it: it.due, default=None)
    is_due = first and first.due <= time.time() and state.idle and not state.turn
    return [replace(first.input, at=time.time())] if first and is_due else []


class _BackgroundWriter(Writer):
    """Nobody awaits its turns. The claim's holder may die, so it waits for as long as it must."""

    def __init__(self, session: OpenSession) -> None:
        super().__init__(session, Caller(approver=session.runtime.config.approver), wakes=True)
        self.patience, self.is_awaited = math.inf, False

    async def work(self) -> None:
        session = self._session
        broke_off = False  # A turn that the store cut short is this writer's own, and goes on.
        try:
            await session.runtime.start()
            for pause in _RETRY_PAUSES:
                await asyncio.sleep(pause)
                try:
                    async with self.holding():
                        self._stop_standing_by()
                        revive, broke_off = broke_off, True
                        return await self.drain(revive=revive)
                except SessionBusy:
                    return None  # Whoever holds the claim looks again on release.
                except StoreError:
                    if session.background.closing or pause == _RETRY_PAUSES[-1]:
                        raise
        except Exception:
            logger.exception("Session %s could not go on", self.log.id)
        finally:
            self._stop_standing_by()

    def _stop_standing_by(self) -> None:
        if self._session.standing_by is self:
            self._session.standing_by = None

    async def _stops_waiting(self) -> bool:
        await self.log.refresh()
        return self._session.background.closing or not self._session.has_work()
