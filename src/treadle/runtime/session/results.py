"""Reading a turn's `Result` from its session's state."""

from typing import Any

from treadle import errors
from treadle.runtime.session.runners import Runner
from treadle.sessions.state import SessionState, TurnState
from treadle.types import Result, Step
from treadle.types.result import Status


async def result_or_error(
    runner: Runner, input_id: str | None = None, error: Exception | None = None
) -> Result[Any]:
    """The result of an input's turn, or of the last. If that has failed, this raises its error."""
    result = await whole_result(runner, input_id)
    if result.status != "failed":
        return result
    if not error:  # It failed in another process or task.
        turn = _turn(runner.state(), input_id)
        assert turn and turn.ended
        name = turn.ended.error_type
        kind = getattr(errors, name) if name in errors.__all__ else errors.TreadleError
        error = kind(turn.ended.error or f"The turn failed with {name}. See its process's logging.")
    if isinstance(error, errors.TreadleError):
        error.result = result
    raise error


async def whole_result(runner: Runner, input_id: str | None = None) -> Result[Any]:
    """A result whose attachments have their bytes."""
    if (log := runner.current.log).lacks_data:
        await log.load(_turn(log.state, input_id))
    return result_so_far(runner, input_id)


def result_so_far(
    runner: Runner, input_id: str | None, broke_off: Status | None = None
) -> Result[Any]:
    """`broke_off` is the status of a run that stopped before its turn had ended or paused."""
    state, driver = runner.state(), runner.sessions.driver
    if not (turn := _turn(state, input_id)):  # There is none, or it stands behind one that waits.
        pending = () if broke_off else tuple(state.pending)
        status = broke_off or ("waiting" if pending or not driver.converses else "completed")
        return Result(status=status, text="", output=None, session=runner.id, pending=pending)
    if turn.ended:
        status = turn.ended.status
    else:
        status = "waiting" if turn.paused and not turn.stop else broke_off or "waiting"
    output, text = None, turn.text
    if status == "completed":
        output, value = text, turn.ended and turn.ended.value
        if not turn.input.call or turn.input.request:
            runtime, last = runner.runtime.named(turn.agent), turn.final.name if turn.final else ""
            output, text = driver.output(runtime, text, value or None, last)
    results = {result.call_id: result for result in turn.results}
    steps = [
        Step(it.reply, tuple([results[id] for id in it.call_ids if id in results]), it.seq, it.at)
        for it in turn.replies
    ]
    asked = [call for step in steps for call in step.calls]
    charges = [replied.reply.charge(replied.at) for replied in turn.replies]
    may_wait = (turn.approvals or state.kept) and turn is state.turns[-1]
    return Result(
        status=status,
        text=text,
        output=output,
        session=runner.id,
        agent=turn.agent,
        pending=tuple(state.pending) if may_wait else (),
        waiting_for=tuple(turn.waits) if may_wait else (),
        steps=tuple(steps),
        left_out=turn.left_out,
        calls=tuple(turn.results if turn.keyed else asked or turn.results),
        charges=(*charges, *[spent.charge for spent in turn.spent]),
    )


def _turn(state: SessionState, input_id: str | None) -> TurnState | None:
    return state.turn_of.get(input_id) if input_id else state.turns[-1] if state.turns else None
