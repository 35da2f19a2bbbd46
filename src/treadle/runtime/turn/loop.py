"""Running a turn. A driver reads its next move from the log, so resuming is just running."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial

from treadle.concurrency.callbacks import resolved
from treadle.concurrency.tasks import Bell, LoopTask, uninterrupted
from treadle.concurrency.threads import without_caller
from treadle.errors import StoreError, TreadleError
from treadle.runtime.calls.pipeline import Pipeline
from treadle.runtime.turn.limits import Allowance, Watchdog
from treadle.runtime.turn.step import objection, steers, step
from treadle.runtime.turn.turn import Turn, read_instructions
from treadle.tools.base import Parked
from treadle.types import Principal, Retrying, TextDelta
from treadle.types import events as log
from treadle.types.data import encodable

Driver = Callable[[Pipeline, Allowance], Awaitable[log.TurnEnded | None]]
"""Decides what a turn does. It returns the turn's end, or `None` if it was told to stop.

It raises `Parked` when the turn must wait, and is called afresh when the turn goes on.
"""

_WHY = {"cancelled": "the turn was cancelled", "withdrawn": "the user sent a new message"}


async def converse(calls: Pipeline, allowance: Allowance) -> log.TurnEnded | None:
    """The usual driver: ask the model and run its calls, until it has answered."""
    turn = calls.turn
    progress, watchdog = turn.progress, Watchdog(turn.config.max_corrections)
    while not progress.stop:
        if asked := progress.calls:
            await calls.run_asked()
            if not progress.stop and (warning := watchdog.review(asked.values())):
                await turn.record(warning)
        elif progress.answered and not steers(turn):
            if not (reminder := await objection(turn)):
                return log.TurnEnded("completed")
            await turn.record(reminder)
        elif turn.caller.yields():
            break
        else:
            allowance.check()
            await step(turn)
    return None


async def call_directly(calls: Pipeline, allowance: Allowance) -> log.TurnEnded | None:
    """The driver of a turn whose input is one call."""
    await calls.run_asked()
    return None if calls.turn.progress.stop else log.TurnEnded("completed")


async def run_turn(
    calls: Pipeline, driver: Driver, *, refresh: bool, if_cancelled: Exception | None = None
) -> None:
    """Carry the open turn on until it ends or pauses. However it stops, the log says so.

    Args:
        refresh: Ask for the principal's rights as they are now.
        if_cancelled: The turn fails with this if its task is cancelled and nobody asked for that.
    """
    turn = calls.turn
    run: Callable[[], Awaitable[None]] = partial(_interruptible, calls, driver)
    for hook in reversed(turn.runtime.hooks.around_turn):
        run = partial(hook, turn, run)
    try:
        if refresh and turn.principal and (current := turn.config.refresh_principal):
            now = await resolved(current(turn.principal))
            turn.prefix.principal = now or Principal(turn.principal.id)
        await run()
        if not (turn.progress.ended or turn.progress.paused or turn.caller.yields()):
            raise TreadleError("An around_turn hook hid the turn's error, or never ran it.")
    except StoreError:
        raise  # Nothing more can be logged. The turn stays open, as after a crash.
    except asyncio.CancelledError:
        if turn.progress.stop or not turn.progress.paused:
            await uninterrupted(abandon(calls, None if turn.progress.stop else if_cancelled))
        raise
    except Exception as error:
        await uninterrupted(abandon(calls, error))
        raise


async def abandon(calls: Pipeline, error: Exception | None = None) -> None:
    """End the open turn where it stands. It runs none of its calls, and each gets a result."""
    turn = calls.turn
    shown = _shown_text(turn)
    progress = (await turn.log.refresh()).turn  # A log that was removed has a new state.
    if not progress:
        return
    await calls.close("the turn failed" if error else _WHY[progress.stop or "cancelled"])
    events: list[log.Event] = [log.Interrupted(shown)] if shown.strip() else []
    if error:
        # Only our own messages are known to hold no secrets.
        text = encodable(str(error)) if isinstance(error, TreadleError) else ""
        events.append(log.TurnEnded("failed", type(error).__name__, text))
    else:  # Steers that were meant for a cancelled turn are kept, and start no new one.
        events += steers(turn) if progress.stop == "cancelled" else ()
        events.append(log.TurnEnded("cancelled"))
    await turn.record(*events, durable=True)


def _shown_text(turn: Turn) -> str:
    """The text of a reply that broke off. Each append of the writer clears these live events."""
    pieces = []
    for event in turn.log.channel.current or ():
        if type(event) is TextDelta:
            pieces.append(event.text)
        elif type(event) is Retrying:
            pieces.clear()
    return "".join(pieces)


async def _drive(calls: Pipeline, driver: Driver, allowance: Allowance) -> None:
    turn = calls.turn
    await read_instructions(turn)
    try:
        ended = await driver(calls, allowance)
    except Parked:
        waiting = tuple(request.id for request in turn.progress.pending)
        await turn.record(log.TurnPaused(waiting or tuple(turn.progress.approvals)), durable=True)
        return
    if ended:
        if turn.progress.open:
            await calls.close("the turn ended")
        await turn.record(ended, durable=True)


async def _interruptible(calls: Pipeline, driver: Driver) -> None:
    """Run the driver, and break it off on a cancel from anywhere or when its time is up."""
    turn = calls.turn
    allowance, progress = Allowance(turn), turn.progress
    scope = asyncio.timeout_at(allowance.deadline)
    interrupter = _Interrupter(turn, scope)
    try:
        async with scope:
            with turn.log.channel.watch(interrupter), closing(interrupter):
                interrupter()
                work = partial(_drive, calls, driver, allowance)
                calls.task = LoopTask(partial(without_caller, work) if allowance.deadline else work)
                if leaving := await calls.task:
                    raise leaving
    except TimeoutError:
        if not scope.expired():
            raise
        if not (progress.stop or progress.ended or progress.paused):
            raise allowance.out_of_time() from None
    if progress.stop:
        await uninterrupted(abandon(calls))


class _Interrupter:
    """Breaks into a turn when any process cancels it.

    It watches the turn's channel, and starts a task only once someone else has appended.
    """

    __slots__ = ("_bell", "_loop", "_reader", "_scope", "_turn")

    def __init__(self, turn: Turn, scope: asyncio.Timeout) -> None:
        self._turn, self._loop = turn, asyncio.get_running_loop()
        self._scope: asyncio.Timeout | None = scope
        self._bell: Bell | None = None
        self._reader: asyncio.Task[None] | None = None

    def __call__(self) -> None:
        """On any thread. The turn's own appends get no further than this."""
        log = self._turn.log
        if log.channel.head > log.state.seq or self._is_cancelled():
            self._loop.call_soon_threadsafe(self._look)

    def close(self) -> None:
        self._scope = None
        if self._reader:
            self._reader.cancel()

    def _is_cancelled(self) -> bool:
        progress = self._turn.state.turn
        return progress is not None and progress.stop == "cancelled"

    def _look(self) -> None:
        if self._scope and not self._bell:
            self._bell = Bell()
            self._reader = asyncio.create_task(self._read(self._bell))
        if self._bell:
            self._bell.ring()

    async def _read(self, bell: Bell) -> None:
        while not self._is_cancelled():
            await bell.wait()
            with suppress(StoreError):  # The turn's next append reports it.
                await self._turn.log.refresh()
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)
