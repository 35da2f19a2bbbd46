"""One turn. What to do next is always read from the log, so resuming is just running."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial

from treadle.concurrency.tasks import LoopTask, uninterrupted
from treadle.concurrency.threads import without_caller
from treadle.errors import LimitReached, ModelError, StoreError, ToolError, TreadleError
from treadle.runtime.host import resolved
from treadle.runtime.interruption import Interrupter
from treadle.runtime.limits import Budget, Watchdog
from treadle.runtime.pipeline import run_calls
from treadle.runtime.recovery import abandon
from treadle.runtime.step import steers, step
from treadle.runtime.turn import Turn
from treadle.types import Reminded, TurnEnded, TurnPaused

_SHUTDOWN = "The process shut down during this turn. Resume the session to carry it on."


async def run_turn(turn: Turn, *, refresh: bool) -> None:
    """Carry the open turn on until it ends or pauses. However it stops, the log says so."""
    run: Callable[[], Awaitable[None]] = partial(_interruptible, turn)
    for hook in reversed(turn.hooks.around_turn):
        run = partial(hook, turn, run)
    try:
        if refresh:
            await turn.refresh_principal()
        await run()
        if not (turn.progress.ended or turn.progress.paused or turn.caller.yields()):
            raise TreadleError("An around_turn hook hid the turn's error, or never ran it.")
    except StoreError:
        raise  # Nothing more can be logged. The turn stays open, as after a crash.
    except asyncio.CancelledError:
        # Nobody asked a background turn to stop, so it fails, and `resume` can carry it on.
        shutdown = turn.caller.background and not turn.progress.stop
        if turn.progress.stop or not turn.progress.paused:
            await uninterrupted(abandon(turn, TreadleError(_SHUTDOWN) if shutdown else None))
        raise
    except Exception as error:
        await uninterrupted(abandon(turn, error))
        raise


async def _loop(turn: Turn, budget: Budget) -> None:
    progress, watchdog = turn.progress, Watchdog(turn.config.max_corrections)
    await turn.read_instructions()
    while not progress.stop:
        if calls := progress.calls:
            if awaiting := await run_calls(turn):
                await turn.record(TurnPaused(awaiting), durable=True)
                return
            if not progress.stop and (warning := watchdog.review(calls.values())):
                await turn.record(warning)
        elif progress.answered and not steers(turn):
            if objection := await _objection(turn):
                await turn.record(objection)
            else:
                await turn.record(TurnEnded("completed"), durable=True)
                return
        elif turn.caller.yields():
            return
        else:
            budget.check()
            await step(turn)


async def _objection(turn: Turn) -> Reminded | None:
    """Why the turn may not end on its last reply."""
    progress = turn.progress
    if progress.input.call:
        return None
    reply = progress.replies[-1].reply
    if reply.finish_reason == "refusal" and (turn.runtime.output or not progress.text.strip()):
        said = progress.text.strip() or reply.raw_finish_reason
        raise ModelError(f"The model refused to answer ({said}). Rephrase the request.")
    if not progress.text.strip():
        if progress.reminders.get("empty", 0) >= 2:
            raise ModelError("The model keeps giving empty replies. Try again, or another model.")
        return Reminded("Your reply was empty. Give your answer, or call a tool.", "empty")
    if turn.runtime.output:
        try:
            turn.runtime.output.read(progress.text)
            progress.text = turn.runtime.output.bare(progress.text)  # For the hooks
        except ToolError as error:
            if progress.reminders.get("output", 0) >= turn.config.max_corrections:
                raise LimitReached(
                    f"The model's answer still does not fit the output type: {error} "
                    "Simplify the type, or raise max_corrections."
                ) from None
            problem = f"Your answer does not fit the schema. {error} Answer again, with JSON only."
            return Reminded(problem, "output")
    for hook in turn.hooks.on_stop:
        if reason := await resolved(hook(turn)):
            return reason if isinstance(reason, Reminded) else Reminded(reason, "stop")
    return None


async def _interruptible(turn: Turn) -> None:
    """Run the loop, and break it off on a cancel from anywhere or when its time is up."""
    budget, progress = Budget(turn), turn.progress
    scope = asyncio.timeout_at(budget.deadline)
    interrupter = Interrupter(turn, scope)
    try:
        async with scope:
            with turn.log.channel.watch(interrupter), closing(interrupter):
                interrupter()
                work = partial(_loop, turn, budget)
                turn.task = LoopTask(partial(without_caller, work) if budget.deadline else work)
                if leaving := await turn.task:
                    raise leaving
    except TimeoutError:
        if not scope.expired():
            raise
        if not (progress.stop or progress.ended or progress.paused):
            raise budget.out_of_time() from None
    if progress.stop:
        await uninterrupted(abandon(turn))
