"""Taking a session up again after a failure, and knowing when to stop.

A turn may be what kills its workers, and it takes its neighbours down with it. So a turn that keeps
stopping at one place is tried apart from the other suspects, and only those tries convict it.
Tries are counted in the store, so a crash cannot forget one, and an outage adds none.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from treadle.errors import LimitReached, StoreError, logger
from treadle.runtime import Session
from treadle.sessions import SessionState

_TRIES = {"together": 2, "alone": 3, "to end it": 2}
_REMEMBERED_SECONDS = 24 * 3600


class Hopeless(Exception):
    """Not even a failure can be logged."""


class Retries:
    def __init__(self, should_yield: Callable[[], bool]) -> None:
        self._should_yield = should_yield
        self._alone = asyncio.Lock()

    async def work(self, session: Session[Any], dispatch: str) -> bool:
        """As `Session.work`. Each `dispatch` has a count of its own."""
        try:
            state = await session.state()
        except StoreError:  # A damaged log uses its tries up. In an outage, counting fails too.
            state = SessionState()
        place = _place(state)

        async def may_try(how: str) -> bool:
            key = f"tries {how} {dispatch} {place}"
            return not await session.store.take(key, _TRIES[how], _REMEMBERED_SECONDS)

        if await may_try("together"):
            return await session.work(self._should_yield)
        async with self._alone:
            if self._should_yield():
                return False
            if await may_try("alone"):  # Once it has moved on, it is no suspect.
                return await session.work(lambda: self._should_yield() or _place(state) != place)
            if not (place and await may_try("to end it")):
                raise Hopeless
            error = LimitReached(
                "Workers failed or died at the same step of this turn again and again, so it was "
                "ended. Their logs have the cause. Mend that, and call resume()."
            )
            logger.error("Session %r: %s", session.id, error)
            await session.give_up(place[0], error)
            return False


def _place(state: SessionState) -> tuple[str, int, int] | None:
    """The input that is being answered, and how far that has got."""
    if turn := state.turn:
        return turn.input.id, turn.steps, len(turn.results)
    return next(((id, 0, 0) for id in state.queue), None)
