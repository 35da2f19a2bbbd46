"""Waiting for a turn that another writer runs."""

import asyncio
from contextlib import aclosing

from treadle.errors import SessionBusy
from treadle.sessions import SessionState
from treadle.sessions.follow import follow
from treadle.sessions.log import Log
from treadle.types import InputTaken, TurnEnded, TurnPaused, TurnStarted
from treadle.types.live import Listener


async def watch(
    log: Log, after: int, input_id: str | None, listener: Listener | None, patience: float
) -> None:
    """Wait for a turn, and give up once nobody has held its session or added to it for a while."""
    if _has_stopped(log.state, input_id, after):
        return
    watching = asyncio.create_task(_until_stopped(log, after, input_id, listener))
    try:
        while not (await asyncio.wait([watching], timeout=max(patience, 0.1)))[0]:
            before, after = after, (await log.refresh()).seq
            if after == before and (claim := await log.store.claim(log.id)):
                await log.store.release(claim)
                raise SessionBusy(
                    f"Nobody has run session {log.id!r} for {patience} s. Its input is saved. "
                    "Resume it or, with a dispatcher, check that `treadle worker` has this store."
                )
        watching.result()
    finally:
        watching.cancel()


async def _until_stopped(
    log: Log, after: int, input_id: str | None, listener: Listener | None
) -> None:
    """Follow the log until an input's turn has ended, or nothing can go on."""
    turn = log.state.turn_of.get(input_id or "")
    own = input_id is None or (turn is not None and turn.seq <= after)
    async with aclosing(follow(log.store, log.id, after)) as events:
        async for event in events:
            if isinstance(event, TurnStarted | InputTaken):
                own = own or event.input_id == input_id
            if listener and own:
                listener(event)
            if isinstance(event, TurnEnded | TurnPaused):
                await log.refresh()
                if _has_stopped(log.state, input_id, event.seq):
                    return


def _has_stopped(state: SessionState, input_id: str | None, by: int) -> bool:
    if (turn := state.turn_of.get(input_id or "")) and turn.ended and not turn.resent:
        return turn.ended.seq <= by
    return state.idle and state.stopped_at <= by
