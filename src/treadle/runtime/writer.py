"""Holding a session's claim, and moving its turns along."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress

from msgspec.structs import replace

from treadle.concurrency.tasks import runs_within, uninterrupted
from treadle.errors import ConfigError, SessionBusy, StoreError
from treadle.runtime.core import OpenSession, Runtime
from treadle.runtime.host import logger, notify
from treadle.runtime.loop import run_turn
from treadle.runtime.recovery import abandon
from treadle.runtime.turn import Caller, Turn
from treadle.sessions import Claim, SessionState
from treadle.types import InputQueued, InputTaken, TurnResumed, TurnStarted

_RETRY_PAUSES = (0, 0.1, 0.5, 2, 10, 30)


class Writer:
    def __init__(
        self,
        runtime: Runtime,
        session: OpenSession,
        caller: Caller,
        permit: Callable[[SessionState], object] = lambda state: None,
    ) -> None:
        """`permit` raises unless the caller may write. The session may begin at any moment."""
        self.log = session.log
        self.error: Exception | None = None
        """What ended the last turn that it ran."""
        self._runtime = runtime
        self._session = session
        self.caller = caller
        self._permit = permit
        self._claim: Claim | None = None

    @asynccontextmanager
    async def holding(self, since: float | None = None) -> AsyncIterator[SessionState]:
        """Wait for the claim. Afterwards, see to whatever came in while it was held."""
        await self._acquire(since)
        caller = self.caller
        look_again = caller.can_wait and not (caller.parent or caller.should_yield)
        try:
            self._permit(await self.log.refresh())
            yield self.log.state
        except BaseException as error:
            # After a failure, or at shutdown, trying again at once would end the same way.
            if caller.background or isinstance(error, StoreError):
                look_again = False
            raise
        finally:
            leaving = self._release(look_again)
            await (uninterrupted(leaving) if caller.can_wait else leaving)

    async def answer(self, input_id: str, *, revive: bool) -> None:
        """Close any turn that is in an input's way, and run its own until it ends or waits."""
        state = self.log.state
        while not state.idle:
            if (own := state.turn_of.get(input_id)) and own.ended and not own.resent:
                return
            await self._advance(revive=revive and own is not None, fresh=not revive)

    async def drain(self, *, revive: bool) -> None:
        """Run turns until none can go on. Without `revive`, only a message ends a crashed one."""
        state, caller = self.log.state, self.caller
        while not state.idle and not caller.yields():
            if not (revive or _has_work(self._runtime, self._session)):
                return
            await self._advance(revive=revive)
            if self.error and (caller.background or caller.should_yield or not state.idle):
                logger.error("A turn of session %s failed", self.log.id, exc_info=self.error)

    async def give_up(self, input_id: str, error: Exception) -> None:
        state = self.log.state
        if not state.idle and (queued := state.next_input).id == input_id:
            turn = self.turn(queued)
            await self._open(turn, queued)
            await uninterrupted(abandon(turn, error))

    async def reopen_failed_turn(self) -> None:
        state = self.log.state
        ended = state.turns[-1].ended if state.turns else None
        if ended and ended.status == "failed" and not state.queue:
            check_agent(self._runtime, state.turns[-1].input)
            check_deps(self._runtime, state.turns[-1].input, self.caller)
            await self.log.append([TurnResumed()], claim=self._claim, durable=True)

    def turn(self, queued: InputQueued) -> Turn:
        """A turn for an input, with the `deps` and approver of its sender, if that was here."""
        assert self._claim
        principal, caller = queued.principal, self.caller
        if sender := self._session.senders.get(queued.id):
            caller = replace(caller, deps=sender.deps, approver=sender.approver)
        acting = (sender or caller).principal
        if caller.parent:
            principal = caller.parent.principal
        elif self.log.state.turn and principal and acting and acting.id == principal.id:
            principal = acting  # Their rights as they are now.
        return Turn(self._runtime, self._session, self._claim, principal, caller)

    async def _advance(self, *, revive: bool, fresh: bool = False) -> None:
        """Close the open turn, carry it on, or start the next. A `fresh` input has just come."""
        state = self.log.state
        self._permit(state)
        progress, queued = state.turn, state.next_input
        turn, self.error = self.turn(queued), None
        if progress and (progress.stop or not (progress.paused or progress.resent or revive)):
            with suppress(Exception):  # They may bring tools, but must not keep a turn open.
                await turn.read_instructions()
            return await uninterrupted(abandon(turn))
        if queued.id not in state.cancelled:
            check_agent(self._runtime, queued)
            check_deps(self._runtime, queued, turn.caller)
        self.log.listener = turn.caller.listener
        await self._open(turn, queued)
        try:
            await run_turn(turn, refresh=not (fresh and progress is None))
        except Exception as error:
            if state.turn:
                raise  # Not even its end could be logged.
            self.error = error

    async def _open(self, turn: Turn, queued: InputQueued) -> None:
        state = turn.state
        if state.resent or (state.turn and state.turn.paused):
            await turn.record(TurnResumed())
        elif not state.turn:
            await turn.record(TurnStarted(queued.id), InputTaken(queued.id))

    async def _acquire(self, since: float | None) -> None:
        session, now = self._session, time.monotonic
        refuse_own_turn(session)
        seconds = self._runtime.config.busy_timeout
        deadline = (since or now()) + seconds
        bounded = session.lock.locked() and not self.caller.background
        try:
            async with asyncio.timeout(deadline - now()) if bounded else nullcontext():
                await session.lock.acquire()
        except TimeoutError:
            raise busy(self.log.id, seconds) from None
        try:
            pause = 0.005
            while not (claim := await self.log.store.claim(self.log.id)):
                if not await self._keeps_waiting(now() >= deadline):
                    raise busy(self.log.id, seconds)
                await asyncio.sleep(pause := min(pause * 2, 0.1))
        except BaseException:
            session.lock.release()
            raise
        self._claim, session.holder = claim, asyncio.current_task()

    async def _keeps_waiting(self, late: bool) -> bool:
        if self.caller.background:  # The holder may die, so a sender stays until it is heard.
            await self.log.refresh()
            return not self._runtime.closing and _has_work(self._runtime, self._session)
        return not (late or self.caller.yields())

    async def _release(self, look_again: bool) -> None:
        assert self._claim
        session, runtime, state = self._session, self._runtime, self.log.state
        session.holder = self.log.listener = self.log.channel.current = None
        if not self.log.channel.followers:
            self.log.channel.segments.clear()
        for input_id in [id for id in session.senders if id in state.turn_of]:
            if state.turn_of[input_id].ended:
                del session.senders[input_id]
        try:
            await self.log.store.release(self._claim)
        finally:
            session.lock.release()
        await notify(runtime.hooks.on_flush)
        if look_again and not runtime.hands_over(self.log.store):
            with suppress(StoreError):  # The turn's end is durable, so its run has succeeded.
                if (await self.log.refresh()).asked_for:
                    wake(runtime, session)


def wake(runtime: Runtime, session: OpenSession) -> None:
    """Do what there is to do in the background, once the claim is free."""
    if session.waker is None and _has_work(runtime, session):
        session.waker = caller = Caller(approver=runtime.config.approver, background=True)
        runtime.spawn(_work_alone(runtime, session, caller))


async def _work_alone(runtime: Runtime, session: OpenSession, caller: Caller) -> None:
    def stop_standing_by() -> None:
        if session.waker is caller:
            session.waker = None

    broke_off = False  # A turn that the store cut short is this writer's own, and goes on.
    try:
        await runtime.stack.start()
        for pause in _RETRY_PAUSES:
            await asyncio.sleep(pause)
            writer = Writer(runtime, session, caller)
            try:
                async with writer.holding():
                    stop_standing_by()
                    revive, broke_off = broke_off, True
                    return await writer.drain(revive=revive)
            except SessionBusy:
                return None  # Whoever holds it looks again on release.
            except StoreError:
                if runtime.closing or pause == _RETRY_PAUSES[-1]:
                    raise
    except Exception:
        logger.exception("Session %s could not go on", session.log.id)
    finally:
        stop_standing_by()


def _has_work(runtime: Runtime, session: OpenSession) -> bool:
    """Whether a background writer of this agent could move the session along."""
    state = session.log.state
    if not (state.asked_for or state.decided):
        return False
    if state.turn and (state.turn.stop or not (state.decided or state.resent)):
        return True  # Any agent can close a turn.
    queued = state.next_input
    lacking = lacks_deps(runtime, queued, session.senders.get(queued.id))
    return (queued.agent == runtime.config.name and not lacking) or queued.id in state.cancelled


def lacks_deps(runtime: Runtime, queued: InputQueued, caller: Caller | None) -> bool:
    if not queued.deps or (caller and caller.deps is not None):
        return False
    return queued.deps == "run" or runtime.config.deps is None


def check_deps(runtime: Runtime, queued: InputQueued, caller: Caller) -> None:
    """Without its `deps`, a turn would spend its approvals on calls that cannot work."""
    if lacks_deps(runtime, queued, caller):
        raise ConfigError(
            "This turn was begun with `deps`, which are not logged, and this handle has none. "
            "Use agent.session(id, deps=...), or cancel the turn."
        )


def check_agent(runtime: Runtime, queued: InputQueued) -> None:
    """Agents may take turns in a session, but each has its own tools and rules."""
    if queued.agent != (name := runtime.config.name):
        raise ConfigError(
            f"This turn is for the agent {queued.agent!r}, and this is {name!r}. "
            "Carry it on with that agent, or cancel it."
        )


def refuse_own_turn(session: OpenSession) -> None:
    if session.holder and runs_within(session.holder):
        raise ConfigError(
            f"This code runs inside a turn of session {session.log.id!r}, and would wait for that "
            "turn to end. Use send, steer or decide, which do not wait."
        )


def busy(session: str, seconds: float) -> SessionBusy:
    return SessionBusy(
        f"Session {session!r} was still running another turn after {seconds} s. "
        "Use send() to queue a message, or raise busy_timeout."
    )
