"""Carrying on, unasked, the turns that are due or that a crash has left."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from treadle.errors import SessionBusy, StoreError, logger
from treadle.runtime.session.retries import Hopeless, Retries
from treadle.runtime.session.runners import Sessions
from treadle.runtime.session.writer import OpenSession, Writer
from treadle.runtime.turn.turn import Caller
from treadle.sessions import SessionInfo, SessionState, Store
from treadle.types import DueNoted, SessionId

AT_ONCE = 100
_POLL_SECONDS = 0.25
_SWEEP_SECONDS = 5.0
"""In place of that with a dispatcher, which has been told of nearly all the work already."""
_LOOK_AGAIN_SECONDS = 2.0
"""For a session that has a writer, which may yet die."""
_LEAVE_SECONDS = 60.0
"""For a session that this agent cannot carry on, unless its log grows."""


@dataclass(slots=True)
class Woken:
    """What `wake` has done."""

    carried_on: list[SessionId] = field(default_factory=list)
    left: dict[SessionId, str] = field(default_factory=dict)
    """Sessions that are due and were not carried on, each with the reason."""


class Waker:
    def __init__(self, sessions: Sessions, store: Store, concurrency: int = AT_ONCE) -> None:
        self._sessions = sessions
        self._store = store
        self._room = asyncio.Semaphore(concurrency)
        self._retries = Retries(lambda: sessions.background.closing)

    async def wake(self, owner: str | None) -> Woken:
        """Carry on all that is due now, and wait for it."""
        await self._sessions.runtime.start()
        woken, due = Woken(), await self._store.due(time.time())
        infos = iter([info for info in due if owner in (None, info.owner)])

        async def work() -> None:
            for info in infos:
                await self._look(info, woken)

        await asyncio.gather(*(work() for _ in range(min(len(due), AT_ONCE))))
        return woken

    async def keep_waking(self) -> None:
        """Start each turn as it becomes due, until the agent closes. None waits for another."""
        background, dispatcher = self._sessions.background, self._sessions.runtime.config.dispatcher
        busy: set[SessionId] = set()
        rest: dict[SessionId, tuple[int, float]] = {}

        async def look(info: SessionInfo) -> None:
            woken = Woken()
            try:
                await self._look(info, woken)
            finally:
                busy.discard(info.id)
                self._room.release()
            left = woken.left or (dispatcher and woken.carried_on)
            pause = _LEAVE_SECONDS if left else 0 if woken.carried_on else _LOOK_AGAIN_SECONDS
            rest[info.id] = info.seq if left else -1, time.monotonic() + pause

        failing = False
        while not background.closing:
            try:
                await self._sessions.runtime.start()
                due, failing = await self._store.due(time.time()), False
            except Exception:
                if not failing:
                    logger.exception("Sessions that are due cannot be found for now")
                due, failing = [], True
            for id in rest.keys() - {info.id for info in due}:
                del rest[id]
            for info in due:
                seq, until = rest.get(info.id, (-1, 0.0))
                if info.id in busy or (seq in (-1, info.seq) and time.monotonic() < until):
                    continue
                await self._room.acquire()
                if background.closing:
                    return
                busy.add(info.id)
                background.spawn(look(info))
            await asyncio.sleep(_SWEEP_SECONDS if dispatcher else _POLL_SECONDS)

    async def _look(self, info: SessionInfo, woken: Woken) -> None:
        """One session's trouble does not stop the others."""
        try:
            if why := await self._carry_on(info, woken):
                woken.left[info.id] = why
        except SessionBusy:
            pass
        except Hopeless:
            woken.left[info.id] = "Its turn keeps failing, and not even that can be logged."
        except Exception as error:
            logger.exception("Session %r could not be woken", info.id)
            woken.left[info.id] = str(error) if isinstance(error, StoreError) else repr(error)

    async def _carry_on(self, info: SessionInfo, woken: Woken) -> str | None:
        config = self._sessions.runtime.config
        session = self._sessions.open(self._store, info.id, keep=False)
        if session.lock.locked():
            return None
        writer = Writer(session, Caller(approver=config.approver))
        writer.patience, writer.is_awaited = 0, False  # It takes only a claim that is free.
        async with writer.holding() as state:
            if state.due is None or state.due > time.time():
                await _correct_index(session, info)
                return None
            if why := _obstacle(session, state) or self._sessions.why_to_leave(info.id):
                return why
            if state.shut_down:
                await writer.reopen()
            if not config.dispatcher:

                async def work(should_yield: Callable[[], bool]) -> bool:
                    writer.caller.should_yield = should_yield
                    await writer.drain(revive=True)
                    return state.idle

                if state.turn and not state.turn.paused:
                    name = f"{info.id!r} ({state.turn.input.id}, from {state.turn.counted_from})"
                    await self._retries.attempt(self._store, name, state, work, writer.give_up)
                if not state.idle or state.timed:
                    await work(lambda: self._sessions.background.closing)
        if not self._sessions.background.closing:  # Or a turn that yielded would pass for crashed.
            await self._sessions.runner(self._store, info.id, writer.caller).wake(writer.caller)
        woken.carried_on.append(info.id)
        return None


def _obstacle(session: OpenSession, state: SessionState) -> str | None:
    """Why this process cannot run what comes next."""
    if state.shut_down:
        queued = state.turns[-1].input
    else:
        queued = min(state.timed, key=lambda it: it.due).input if state.idle else state.next_input
    if state.turn and state.turn.stop:
        return None
    if queued.agent != session.runtime.config.name:
        return f"Its turn is for the agent {queued.agent!r}."
    return session.lacks(queued, session.senders.get(queued.id))


async def _correct_index(session: OpenSession, info: SessionInfo) -> None:
    """The index may say that a session is due when it is not. This does not make it look newer."""
    own = session.log
    if own.state.seq == info.seq:
        noted = DueNoted(own.state.due, info.seq, at=info.updated_at)
        with suppress(StoreError):
            await own.append([noted], exclusive=True)
