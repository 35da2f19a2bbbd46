"""A turn's `Result`, or its error, from the log alone."""

from typing import Any

from treadle import errors
from treadle.runtime.output import TypedOutput
from treadle.sessions.state import SessionState, TurnState
from treadle.types import Result, SessionId, Step
from treadle.types.result import Status


def result_of(
    session: SessionId,
    state: SessionState,
    turn: TurnState | None,
    typed: TypedOutput | None,
    broke_off: Status | None,
) -> Result[Any]:
    """`broke_off` is the status of a run that stopped before its turn had ended or paused."""
    if turn is None:  # The session is empty, or the input stands behind a turn that waits.
        pending = () if broke_off else tuple(state.pending)
        status = broke_off or ("waiting" if pending else "completed")
        return Result(status=status, text="", output=None, session=session, pending=pending)
    if turn.ended:
        status = turn.ended.status
    else:
        status = "waiting" if turn.paused and not turn.stop else broke_off or "waiting"
    output, text = None, turn.text
    if status == "completed":
        output = text
        if typed and turn.input.message:
            output, text = typed.read(text), typed.bare(text)
    results = {result.call_id: result for result in turn.results}
    steps = [
        Step(it.reply, tuple([results[id] for id in it.call_ids if id in results]), it.seq, it.at)
        for it in turn.replies
    ]
    return Result(
        status=status,
        text=text,
        output=output,
        session=session,
        pending=tuple(turn.pending),
        steps=tuple(steps),
        calls=tuple([call for step in steps for call in step.calls] or turn.results),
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
