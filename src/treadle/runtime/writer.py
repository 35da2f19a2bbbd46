"""Holding a session's claim, and choosing which turn runs next."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from treadle.errors import SessionBusy, StoreError
from treadle.runtime.core import OpenSession, Runtime
from treadle.runtime.host import logger, notify, resolved
from treadle.runtime.loop import run_turn
from treadle.runtime.recovery import abandon
from treadle.runtime.turn import Caller, Turn
from treadle.sessions import Claim, SessionState
from treadle.sessions.waiting import uninterrupted
from treadle.types import InputQueued, InputTaken, Principal, TurnResumed, TurnStarted


class Writer:
    """Runs turns on behalf of one `Session` handle."""

    def __init__(
        self, runtime: Runtime, session: OpenSession, principal: Principal | None, caller: Caller
    ) -> None:
        self.log = session.log
        self.error: Exception | None = None
        """What ended the last turn that it ran."""
        self._runtime = runtime
        self._session = session
        self._principal = principal
        self._caller = caller
        self._claim: Claim | None = None

    @asynccontextmanager
    async def holding(self, *, standing_by: bool = False) -> AsyncIterator[SessionState]:
        """Wait for the claim. Afterwards, see to whatever came in while it was held."""
        await self._acquire(standing_by)
        caller = self._caller
        look_again = caller.can_wait and not (caller.parent or caller.should_yield)
        try:
            yield await self.log.refresh()
        except Exception:
            look_again = False  # Trying again at once would only fail again.
            raise
        finally:
            leaving = self._release(look_again)
            await (uninterrupted(leaving) if caller.can_wait else leaving)

    async def work(self, *, revive: bool, until: str | None = None) -> None:
        """Run turns until none can go on, or until the one that takes the input `until` ends.

        A turn that a crash left open goes on if `revive`. Otherwise a new message closes it.
        """
        state, should_yield = self.log.state, self._caller.should_yield
        while not state.idle and not (should_yield and should_yield()):
            if (goal := state.turn_of.get(until or "")) and goal.ended:
                return
            progress = state.turn
            crashed = progress and not (progress.paused or progress.stop)
            if crashed and not revive and not state.queue:
                return
            queued = _next_input(state)
            own = until in (None, queued.id) or goal is not None
            turn = await self.turn(queued, own=own, fresh=own and not revive and until is not None)
            self.log.listener = turn.caller.listener
            if progress is None:
                await turn.record(TurnStarted(queued.id), InputTaken(queued.id))
            elif progress.stop or (crashed and not revive):
                with suppress(Exception):  # They bring tools, but must not keep a turn open.
                    await turn.read_instructions()
                await uninterrupted(abandon(turn))
                continue
            elif progress.paused:
                await turn.record(TurnResumed())
            await self._run(turn, awaited=own and until is not None)

    async def give_up(self, input_id: str, error: Exception) -> None:
        state = self.log.state
        if state.idle or (queued := _next_input(state)).id != input_id:
            return
        turn = await self.turn(queued, fresh=True)  # Refreshing may be what keeps failing.
        if not state.turn:
            await turn.record(TurnStarted(queued.id), InputTaken(queued.id))
        await uninterrupted(abandon(turn, error))

    async def reopen_failed_turn(self) -> None:
        state = self.log.state
        ended = state.turns[-1].ended if state.turns else None
        if ended and ended.status == "failed" and not state.queue:
            await self.log.append([TurnResumed()], claim=self._claim, durable=True)

    async def turn(self, queued: InputQueued, *, own: bool = True, fresh: bool = False) -> Turn:
        """A turn for an input. Unless that is `fresh`, its principal's rights may have changed."""
        assert self._claim
        principal, caller = queued.principal, self._caller
        if caller.parent:
            principal = caller.parent.principal
        elif principal and not fresh:
            if own and self._principal and self._principal.id == principal.id:
                principal = self._principal
            if refresh := self._runtime.config.refresh_principal:
                principal = await resolved(refresh(principal)) or Principal(principal.id)
        if not own:
            caller = replace(caller, model=None, listener=None)
        return Turn(self._runtime, self._session, self._claim, principal, caller)

    def wake(self) -> None:
        """Do what there is to do in the background, once the claim is free."""
        if not self._session.woken:
            self._session.woken = True
            caller = replace(self._caller, model=None, listener=None)
            self._runtime.spawn(Writer(self._runtime, self._session, None, caller)._work_alone())

    async def _work_alone(self) -> None:
        try:
            await self._runtime.stack.start()
            async with self.holding(standing_by=True):
                self._session.woken = False
                await self.work(revive=False)
        except SessionBusy:
            pass  # Whoever holds it looks again on release.
        except Exception:
            logger.exception("Session %s could not go on", self.log.id)
        finally:
            if not self._claim:
                self._session.woken = False

    async def _run(self, turn: Turn, *, awaited: bool) -> None:
        self.error = None
        try:
            await run_turn(turn)
        except Exception as error:
            if self.log.state.turn:
                raise  # Not even its end could be logged.
            self.error = error
            if not awaited:
                logger.error("A turn of session %s failed", self.log.id, exc_info=error)

    async def _acquire(self, standing_by: bool) -> None:
        lock, seconds = self._session.lock, self._runtime.config.busy_timeout
        try:
            async with asyncio.timeout(None if standing_by else seconds):
                await lock.acquire()
                try:
                    self._claim = await self._poll_for_claim(standing_by)
                except BaseException:
                    lock.release()
                    raise
        except TimeoutError:
            raise SessionBusy(
                f"Session {self.log.id!r} was still running another turn after {seconds} s. "
                "Use send() to queue a message, or raise busy_timeout."
            ) from None

    async def _poll_for_claim(self, standing_by: bool) -> Claim:
        pause = 0.005
        while not (claim := await self.log.store.claim(self.log.id)):
            if self._caller.should_yield and self._caller.should_yield():
                raise SessionBusy(f"Session {self.log.id!r} is running elsewhere.")
            if standing_by:  # The holder may die, so a sender stays until its input is taken up.
                state = await self.log.refresh()
                decided = state.turn and state.turn.paused and not state.idle
                if self._runtime.closing or not (decided or _is_asked_for(state)):
                    raise SessionBusy
            await asyncio.sleep(pause := min(pause * 2, 0.1))
        return claim

    async def _release(self, look_again: bool) -> None:
        assert self._claim
        self.log.listener = self.log.channel.current = None
        if not self.log.channel.followers:
            self.log.channel.segments.clear()
        try:
            await self.log.store.release(self._claim)
        finally:
            self._session.lock.release()
        await notify(self._runtime.hooks.on_flush)
        if look_again and not (
            self._runtime.config.dispatcher and self.log.store is self._runtime.store
        ):
            with suppress(StoreError):  # The turn's end is durable, so its run has succeeded.
                if _is_asked_for(await self.log.refresh()):
                    self.wake()


def _next_input(state: SessionState) -> InputQueued:
    return state.turn.input if state.turn else next(iter(state.queue.values()))


def _is_asked_for(state: SessionState) -> bool:
    """There is a message or a cancel to see to. A bare decision or a crash waits for `resume`."""
    return not state.idle and bool(state.queue or (state.turn and state.turn.stop))
