"""Taking a turn up again after a crash, and knowing when to stop.

A turn may be what kills its process, and it takes the other turns there down with it. So a turn
that keeps stopping at one place is tried apart from the other suspects, and only those tries count
against it. Tries are counted in the store, so a crash cannot forget one, and an outage adds none.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from treadle.errors import LimitReached, StoreError, TreadleError, logger
from treadle.runtime.session.session import Session
from treadle.sessions import SessionState, Store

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
        state, name = SessionState(), f"{session.id!r} ({dispatch})"
        with suppress(StoreError):  # A damaged log uses its tries up. In an outage, counting fails.
            state = await session.state()
        return await self.attempt(session.store, name, state, session.work, session.give_up)

    async def attempt(
        self,
        store: Store,
        name: str,
        state: SessionState,
        work: Callable[[Callable[[], bool]], Awaitable[bool]],
        give_up: Callable[[str, TreadleError], Awaitable[None]],
    ) -> bool:
        """Call `work` or `give_up`, which are as those of `Session`. Each `name` has a count."""
        place = _place(state)

        async def may_try(how: str) -> bool:
            key = f"tries {how} {name} {place}"
            return not await store.take(key, _TRIES[how], _REMEMBERED_SECONDS)

        if await may_try("together"):
            return await work(self._should_yield)
        async with self._alone:
            if self._should_yield():
                return False
            if await may_try("alone"):  # Once it has moved on, it is no suspect.
                return await work(lambda: self._should_yield() or _place(state) != place)
            if not (place and await may_try("to end it")):
                raise Hopeless
            error = LimitReached(
                "Workers failed or died at the same step of this turn again and again, so it was "
                "ended. Their logs have the cause. Mend that, and call resume()."
            )
            logger.error("Session %s: %s", name, error)
            await give_up(place[0], error)
            return False


def _place(state: SessionState) -> tuple[str, int, int] | None:
    """The input that is being answered, and how far that has got."""
    if turn := state.turn:
        return turn.input.id, turn.steps, len(turn.results)
    return next(((id, 0, 0) for id in state.queue), None)
