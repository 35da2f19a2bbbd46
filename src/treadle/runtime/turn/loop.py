"""Running a turn. A driver reads its next move from the log, so resuming is just running."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from treadle.concurrency.callbacks import resolved
from treadle.concurrency.tasks import Bell, LoopTask, uninterrupted
from treadle.concurrency.threads import without_caller
from treadle.errors import StoreError, TreadleError
from treadle.prompts.messages import user_message
from treadle.runtime.calls.pipeline import Pipeline
from treadle.runtime.runtime import Runtime
from treadle.runtime.turn.guardrails import check_inputs
from treadle.runtime.turn.limits import Allowance, Watchdog
from treadle.runtime.turn.step import objection, steers, step
from treadle.runtime.turn.turn import Turn, prepare, running_turn
from treadle.tools.base import Parked
from treadle.tools.lossless import loader
from treadle.types import Message, Principal, Retrying, TextDelta
from treadle.types import events as log
from treadle.types.data import encodable

_WHY = {"cancelled": "the turn was cancelled", "withdrawn": "the user sent a new message"}


class Shutdown(TreadleError):
    """Of all failed turns, only one that fails with this is carried on by `wake`."""

    def __init__(self) -> None:
        super().__init__(
            "The process shut down during this turn. `wake` or `resume` carries it on."
        )


class Driver:
    """Decides what a turn does. This one asks the model and runs its calls, until it answers."""

    converses = True
    """Otherwise no model drives the turn, and a session holds just one."""
    input_type: Any = str

    async def drive(self, calls: Pipeline, allowance: Allowance) -> log.TurnEnded | None:
        """Return the turn's end, or `None` if told to stop. Raise `Parked` to wait.

        It is called afresh each time that the turn goes on.
        """
        turn, state = calls.turn, calls.turn.state
        progress, watchdog = turn.progress, Watchdog(turn.config.max_corrections)
        while not progress.stop and progress.agent == calls.agent:
            if state.queue and (answers := _answers(turn)):
                await turn.record(*answers)
            if progress.unchecked:
                await check_inputs(turn)
            elif asked := progress.calls:
                await calls.run_asked()
                if not progress.stop and (warning := watchdog.review(asked.values())):
                    await turn.record(warning)
            elif progress.final and not steers(turn):
                return log.TurnEnded("completed", value=progress.final.value)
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

    def message(self, prompt: Any) -> Message:
        """What a run is given, as the log keeps it."""
        return user_message(prompt)

    def output(
        self, runtime: Runtime, text: str, value: tuple[str, str] | None, ended_by: str = ""
    ) -> tuple[Any, str]:
        """The output and the text of a turn that has completed, or that a tool has `ended_by`."""
        typed = runtime.output
        if not value:
            return (typed.read(text), typed.bare(text)) if typed else (text, text)
        tool = runtime.reachable_tool(ended_by)
        kind: Any = typed.kind if typed else tool.result_type if tool else Any
        return loader(kind)(*value), text

    async def before_closing(self, calls: Pipeline) -> None:
        """A turn that this process has not driven is about to be closed."""


def _answers(turn: Turn) -> list[log.Event]:
    """Take the queued messages that answer the turn's questions."""
    ids = {it.answered_by for it in turn.progress.approvals.values()}
    answers = [queued for queued in turn.state.queue.values() if queued.id in ids]
    return [event for it in answers for event in (log.InputTaken(it.id, unchecked=True), *it.spent)]


class DirectCall(Driver):
    """The driver of a turn whose input is one call."""

    async def drive(self, calls: Pipeline, allowance: Allowance) -> log.TurnEnded | None:
        await calls.run_asked()
        return None if calls.turn.progress.stop else log.TurnEnded("completed")


async def run_turn(calls: Pipeline, driver: Driver, *, refresh: bool, is_awaited: bool) -> None:
    """Carry the open turn on until it ends or pauses. However it stops, the log says so.

    Args:
        refresh: Ask for the principal's rights as they are now.
        is_awaited: Otherwise a cancel of its task that nobody asked for is a `Shutdown`.
    """
    turn = calls.turn
    run: Callable[[], Awaitable[None]] = partial(_interruptible, calls, driver)
    for hook in reversed(turn.hooks.around_turn):
        run = partial(hook, turn, run)
    try:
        if refresh and turn.principal and (current := turn.config.refresh_principal):
            now = await resolved(current(turn.principal))
            turn.prefix.principal = now or Principal(turn.principal.id)
        await run()
        progress = turn.progress
        handed_off = progress.agent != calls.agent
        if not (progress.ended or progress.paused or handed_off or turn.caller.yields()):
            raise TreadleError("An around_turn hook hid the turn's error, or never ran it.")
    except StoreError:
        raise  # Nothing more can be logged. The turn stays open, as after a crash.
    except asyncio.CancelledError:
        if turn.progress.stop or not turn.progress.paused:
            why = None if is_awaited or turn.progress.stop else Shutdown()
            await uninterrupted(abandon(calls, why))
        raise
    except Exception as error:
        await uninterrupted(abandon(calls, error))
        raise
    finally:
        turn.active = False
        del turn.pipeline  # They refer to each other, which would leave both to the collector.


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
        await _end(turn, log.TurnEnded("failed", type(error).__name__, text), events)
    else:  # Steers that were meant for a cancelled turn are kept, and start no new one.
        events += steers(turn) if progress.stop == "cancelled" else ()
        await _end(turn, log.TurnEnded("cancelled"), events)


def _end(turn: Turn, ended: log.TurnEnded, before: list[log.Event]) -> Awaitable[object]:
    """Log a turn's end, with the time at which its session next has something to do."""
    state = turn.state
    goes_on = state.queue or turn.progress.resent or ended.is_shutdown
    due = 0.0 if goes_on else state.next_scheduled
    seen = state.seq + len(turn.held) + len(before)
    ended = replace(ended, asks_someone=bool(state.kept), due=due, seen=seen)
    return turn.record(*before, ended, durable=True)


def _pause(turn: Turn, requests: Sequence[log.Pending]) -> Awaitable[object]:
    """One of `requests` that has closed meanwhile lets the turn go on at once."""
    progress = turn.progress
    waits = {request.id: request for request in (*progress.waits, *requests)}
    due = min(it.expires_at for it in waits.values()) if progress.waits_for(tuple(waits)) else 0.0
    asks, seen = bool(turn.state.pending), turn.state.seq + len(turn.held)
    return turn.record(log.TurnPaused(tuple(waits), asks, due, seen), durable=True)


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
    running_turn.set(turn)
    await prepare(turn)
    try:
        ended = await driver.drive(calls, allowance)
    except Parked as parked:
        await _pause(turn, parked.requests)
        return
    if ended:
        if turn.progress.open:
            await calls.close("the turn ended")
        await _end(turn, ended, [])


async def _interruptible(calls: Pipeline, driver: Driver) -> None:
    """Run the driver, and break it off on a cancel from anywhere or when its time is up."""
    turn = calls.turn
    allowance, progress = Allowance(turn, calls.since), turn.progress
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

    def __init__(self, turn: Turn, scope: asyncio.Timeout) -> None:
        self._turn, self._loop, self._bell = turn, asyncio.get_running_loop(), Bell()
        self._scope: asyncio.Timeout | None = scope
        self._reader: asyncio.Task[None] | None = None

    def __call__(self) -> None:
        """On any thread. The turn's own appends get no further than this."""
        turn = self._turn
        if turn.log.channel.head > turn.log.state.seq or turn.progress.stop == "cancelled":
            self._loop.call_soon_threadsafe(self._look)

    def close(self) -> None:
        self._scope = None
        if self._reader:
            self._reader.cancel()

    def _look(self) -> None:
        if self._scope:
            self._reader = self._reader or asyncio.create_task(self._read())
            self._bell.ring()

    async def _read(self) -> None:
        while not (self._turn.state.turn and self._turn.progress.stop == "cancelled"):
            await self._bell.wait()
            with suppress(StoreError):  # The turn's next append reports it.
                await self._turn.log.refresh()
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)
