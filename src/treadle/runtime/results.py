"""A turn's `Result`, or its error, from the log alone."""

from typing import Any

from treadle import errors
from treadle.runtime.output import TypedOutput
from treadle.sessions.state import TurnState
from treadle.types import Result, SessionId, Step
from treadle.types.result import Status


def result_of(
    session: SessionId, turn: TurnState | None, typed: TypedOutput | None, status: Status | None
) -> Result[Any]:
    """`status` overrides the turn's own, for one that broke off before its end was logged."""
    if turn is None:
        return Result(status=status or "completed", text="", output=None, session=session)
    status = status or (turn.ended.status if turn.ended else "waiting")
    output = None
    if status == "completed":
        output = typed.read(turn.text) if typed and turn.input.message else turn.text
    results = {result.call_id: result for result in turn.results}
    return Result(
        status=status,
        text=turn.text,
        output=output,
        session=session,
        pending=tuple(turn.pending),
        steps=tuple(
            Step(
                it.reply, tuple([results[id] for id in it.call_ids if id in results]), it.seq, it.at
            )
            for it in turn.replies
        ),
        calls=tuple(turn.results),
        charges=(
            *[replied.reply.charge(replied.at) for replied in turn.replies],
            *[spent.charge for spent in turn.spent],
        ),
    )


def logged_error(turn: TurnState) -> errors.TreadleError:
    """The error of a turn that failed in another process or task."""
    assert turn.ended
    name = turn.ended.error_type
    kind = getattr(errors, name) if name in errors.__all__ else errors.TreadleError
    return kind(turn.ended.error or f"The turn failed with {name}. See its process's logging.")
