"""Lets the model send itself a message later."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile

from msgspec.structs import replace

from treadle.errors import ToolError
from treadle.runtime import Host, Turn
from treadle.tools import Context, tool
from treadle.types import CancelAsked, InputScheduled, Message

_OWN = "follow-up-"
_MAX_CHARS = 2000


@dataclass(frozen=True, kw_only=True, eq=False)
class FollowUps:
    """Gives the model `schedule_follow_up` and `cancel_follow_up`."""

    max_waiting: int = 3
    """How many may be scheduled in a session at once."""
    max_in_a_row: int = 5
    """How many it may schedule before someone else sends a message."""
    min_minutes: float = 1
    max_minutes: float = 30 * 24 * 60

    def setup(self, host: Host) -> None:
        host.tool(tool(self._schedule, name="schedule_follow_up", idempotent=True))
        host.tool(tool(_cancel, name="cancel_follow_up", idempotent=True))

    async def _schedule(self, note: str, minutes: float, context: Context) -> str:
        """Come back to this conversation later, to check on something or to remind the user.

        Args:
            note: What you are to do then. You get it as a message.
            minutes: How long from now.
        """
        turn, id = Turn.of(context), _OWN + context.idempotency_key
        if not turn.state.knows(id):
            self._check(turn, note, minutes)
            # It has the rights and the limits of the turn that asks for it.
            asker, message = turn.progress.input, Message("user", f"Your own follow-up: {note}")
            queued = replace(asker, id=id, message=message, call=None, request=None, steer=False)
            options = replace(asker.options, force_tool=None)
            queued = replace(queued, scheduled=True, options=options)
            await turn.record(InputScheduled(queued, time.time() + minutes * 60), durable=True)
        return f"Scheduled as {id}. Waiting: {_waiting(turn)}"

    def _check(self, turn: Turn, note: str, minutes: float) -> None:
        state, asker = turn.state, turn.progress.input
        least, most = self.min_minutes, self.max_minutes
        unlogged = asker.own_model or (asker.deps == "run" and not turn.config.deps_for)
        if unlogged or turn.caller.parent or turn.store is not turn.runtime.store:
            raise ToolError("This conversation cannot be taken up later. Tell the user so.")
        if not (least <= minutes <= most and note.strip() and len(note) <= _MAX_CHARS):
            raise ToolError(
                f"Give {least:g} to {most:g} minutes, and 1 to {_MAX_CHARS} characters."
            )
        if len(_waiting(turn)) >= self.max_waiting:
            raise ToolError(f"Cancel a follow-up first. Waiting: {_waiting(turn)}")
        in_a_row = takewhile(lambda id: id.startswith(_OWN), reversed(state.inputs))
        if len(list(in_a_row)) >= self.max_in_a_row:
            raise ToolError("You may schedule no more until the user writes again.")


async def _cancel(id: str, context: Context) -> str:
    """Cancel a follow-up that you have scheduled."""
    turn = Turn.of(context)
    if id not in _waiting(turn):
        raise ToolError(f"No such follow-up is scheduled. Waiting: {_waiting(turn)}")
    await turn.record(CancelAsked(id, turn.config.name), durable=True)
    return "Cancelled."


def _waiting(turn: Turn) -> dict[str, str]:
    """The time of each of the model's own follow-ups, by its id."""
    own = {id: it.due for id, it in turn.state.scheduled.items() if id.startswith(_OWN)}
    return {id: f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M} UTC" for id, at in own.items()}
