"""Running a function whose steps are answered from the log, or else carried out.

The function gets one result at a time, and runs as far as it can before it gets the next. No
step is carried out while the log still has an answer for another. So a replay takes the same
path as the first run, and has matched all that it can before it does anything new.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import blake2b
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import Any, TypeVar

import msgspec

from treadle.concurrency.tasks import Bell, uninterrupted
from treadle.errors import ConfigError
from treadle.runtime.calls.pipeline import Pipeline
from treadle.sessions.state import CallState
from treadle.tools.base import Parked
from treadle.types import CallFinished, CallId, Pending, PluginEvent
from treadle.workflows.outside import owner, waits_outside

T = TypeVar("T")
_SETTLE_TICKS = 12
"""Rounds of the event loop with no new step, after which tasks count as having gone their way."""
_POLL_SECONDS = 0.1
_FLUSH_SECONDS = 0.002
_UNWIND_SECONDS = 5
_OUTSIDE_SECONDS = 10
"""How long a run that has nothing else to do waits for a branch that awaits no step."""


class Yielded(Exception):
    """A worker is stopping, and leaves the rest of the run to another."""


def step_of(call: CallState) -> str:
    """The key of the step that this call is an attempt at."""
    return call.asked.key.rpartition("~")[0] if call.asked else ""


def _expiry(step: "Step") -> float:
    asked = last.approvals if (last := step.last) else ()
    return asked[-1].asked.request.expires_at if asked else 0


class Step(ABC):
    """One thing that the function awaits. Each attempt at it is a call in the log."""

    def __init__(self, replay: "Replay", name: str, arguments: dict[str, Any] | None) -> None:
        self.replay = replay
        self.name = name
        self.arguments = arguments or {}
        self.key = replay.key_for(name, arguments)
        self.attempts: list[CallState] = []
        self.waits_for: tuple[Pending, ...] = ()
        self.answer: asyncio.Future[CallFinished] = asyncio.get_running_loop().create_future()

    @property
    def last(self) -> CallState | None:
        """Its newest attempt."""
        keyed = self.replay.progress.keyed
        while call := keyed.get(f"{self.key}~{len(self.attempts)}"):
            self.attempts.append(call)
        return self.attempts[-1] if self.attempts else None

    @property
    def attempt_key(self) -> str:
        """The key of its open attempt, or else of a new one."""
        is_open = (last := self.last) is not None and not last.finished
        return f"{self.key}~{len(self.attempts) - is_open}"

    def result(self) -> CallFinished | None:
        """How it has ended, if the log has that."""
        end = last.finished if (last := self.last) else None
        return None if end is None or end.outcome == "not_run" else end

    @abstractmethod
    async def advance(self) -> None:
        """Take it towards a result, or raise `Parked`."""

    async def load(self, end: CallFinished) -> None:  # noqa: B027
        """Read what else the function needs, which must wait for nothing once it has `end`."""

    def give_back(self) -> None:  # noqa: B027
        """The function has stopped waiting for it. Leave to later steps what it has taken."""


class Replay:
    """One run of the function, from its start until it ends or can only wait."""

    def __init__(self, calls: Pipeline, prefix: str, parent: CallId | None = None) -> None:
        """The keys of its steps begin with `prefix`."""
        self.calls = calls
        self.turn = calls.turn
        self.progress = calls.turn.progress
        self.prefix = prefix
        self.parent = parent
        self.dry: Callable[[Step], Awaitable[CallFinished | None]] | None = None
        """If set, nothing is logged or carried out. It gives a new step's result, or `None`."""
        self.matched: dict[str, Step] = {}
        """The steps that the function has asked for, by their key."""
        self.concurrent = False
        """The function has asked for a step from a second task."""
        self.check_limits: Callable[[], None] = lambda: None
        """Raises if no new step may begin."""
        self.failure: BaseException | None = None
        """Ends the run, whatever the function makes of it."""
        self._counts: Counter[str] = Counter()
        self._order = count()
        self._delivered = 0
        self._ready: list[tuple[float, int, Step, CallFinished]] = []
        self._new: list[Step] = []
        self._running: dict[asyncio.Task[None], Step] = {}
        self._parked: list[Step] = []
        self._withheld: dict[Step, asyncio.TimerHandle] = {}
        self._idle_since: float | None = None
        self._main: asyncio.Future[Any] | None = None
        self._bell = Bell()
        self._stirred = False
        self._has_started = False
        self._over = False

    def key_for(self, name: str, identity: Any) -> str:
        """A step is known by its name, its arguments and its count among equals."""
        if self._over:  # Its `finally` blocks run as it is put aside, and must do nothing.
            raise asyncio.CancelledError
        if owner.get(None) is not self:  # A replay does not run the step, so it would miss this.
            self.failure = ConfigError("A step cannot use the flow. Await it in the workflow.")
            raise self.failure
        self.concurrent |= asyncio.current_task() is not self._main
        if identity is not None:
            plain = msgspec.json.encode(identity, order="sorted")
            name = f"{name}:{blake2b(plain, digest_size=12).hexdigest()}"
        self._counts[name] += 1
        return f"{self.prefix}/{name}#{self._counts[name]}"

    def noted(self, key: str, make: Callable[[], T]) -> T:
        """A value that is made once. It is in the log before anything that it can lead to."""
        data = self.turn.state.plugin_data
        if key in data:
            return data[key]  # type: ignore[no-any-return]
        value = make()
        self.note(key, value)
        return value

    def note(self, key: str, value: Any) -> None:
        if not self.dry:
            self.turn.held.append(PluginEvent(key, value))

    async def take(self, step: Step) -> CallFinished:
        """A step that the function once gave up on is kept from it until it has done so again."""
        self.matched[step.key] = step
        began, dropped = time.monotonic(), f"{step.key} dropped"
        if (waited := self.turn.state.plugin_data.get(dropped)) is None:
            self._admit(step)
        else:
            self._withheld[step] = step.answer.get_loop().call_later(waited + 1, self._admit, step)
        self._stirred = True
        self._bell.ring()
        try:
            return await step.answer
        except asyncio.CancelledError:
            if timer := self._withheld.pop(step, None):
                timer.cancel()
            if not self._over:
                if not timer:
                    self.note(dropped, time.monotonic() - began)
                step.give_back()
                self.concurrent = self._stirred = True
                self._bell.ring()
            raise

    def _admit(self, step: Step) -> None:
        if self._withheld.pop(step, None):  # New code waits for it for longer.
            self.note(f"{step.key} dropped", None)
            self._bell.ring()
        if end := step.result():
            self._queue(step, end)
        else:
            self._new.append(step)

    async def run(self, function: Callable[[], Awaitable[T]]) -> T:
        """The function's value. It raises what the function does, or `Parked`, or `Yielded`."""

        async def call() -> T:
            owner.set(self)
            return await function()

        main = asyncio.create_task(call())
        self._main = main
        main.add_done_callback(lambda _: self._bell.ring())
        try:
            await self._bell.wait()
            while not (main.done() or self.failure):
                await self._move_on(main)
            if self._running:  # A side effect that has begun is left to finish.
                await asyncio.wait(self._running)
            if self.failure:
                raise self.failure
            if main.cancelled():  # Passed on, that would look like a cancel of the whole run.
                raise ConfigError("The workflow's function has awaited a task that was cancelled.")
            return main.result()
        finally:
            self._over = True
            if self.concurrent or not main.done():
                await uninterrupted(self._unwind(main))

    async def _move_on(self, main: asyncio.Future[Any]) -> None:
        if self.concurrent or self._parked or (self._new and not self._has_started):
            await self._settle()
        if self.failure or main.done():
            return
        if not self._has_started and self._is_behind() and await self._catch_up():
            return
        if self._ready:
            await self._deliver()
            if self.concurrent:
                return
        elif self._new and not self._yields():
            if await self._start():
                return
        elif self._parked and self._reopen():
            return
        elif not self._running and (self._new or self._parked):
            if not await self._catch_up(time_outs=True):
                await self._stop()
            return
        await self._wait()

    def _yields(self) -> bool:
        """Only a whole turn can be left to another worker, and not a call that has begun."""
        return not self.parent and self.turn.caller.yields()

    async def _settle(self) -> None:
        ticks = 0
        while ticks < _SETTLE_TICKS:
            self._stirred = False
            await asyncio.sleep(0)
            ticks = 0 if self._stirred else ticks + 1

    def _is_behind(self) -> bool:
        """Whether the log has a step that should come next, and that the function has not met."""
        if self._ready:
            return self.concurrent and self._ready[0][0] > self._delivered + 1
        logged = map(step_of, self.progress.keyed.values() if self._new else ())
        return any(key.startswith(self.prefix) and key not in self.matched for key in logged)

    async def _catch_up(self, *, time_outs: bool = False) -> bool:
        """Give a branch that awaits no step time to reach its next. Say whether there was one."""
        met = len(self.matched)
        if not (self._withheld or waits_outside(self, time_outs=time_outs)):
            await self._settle()  # Its wait may have ended just now.
            if not waits_outside(self, time_outs=time_outs):
                return len(self.matched) > met or bool(self._main and self._main.done())
        self._idle_since = self._idle_since or time.monotonic()
        if not self._withheld and time.monotonic() > self._idle_since + _OUTSIDE_SECONDS:
            if not time_outs:
                return False
            raise ConfigError(
                "The workflow must wait, but a timer or a thread of its own is still running, and "
                "would be lost. Use flow.sleep, the `timeout` of ask or receive, or a step."
            )
        await self._wait(poll=True)
        return True

    def _queue(self, step: Step, end: CallFinished) -> None:
        place = self.turn.state.plugin_data.get(f"{step.key} seen", inf)
        self.concurrent |= place != inf
        heappush(self._ready, (place, next(self._order), step, end))

    async def _deliver(self) -> None:
        place, _, step, end = heappop(self._ready)
        await step.load(end)
        if step.answer.done():  # The function has stopped waiting for it.
            return
        self._delivered = max(self._delivered + 1, 0 if place == inf else int(place))
        self._idle_since = None
        if self.concurrent:
            self.noted(f"{step.key} seen", lambda: self._delivered)
        step.answer.set_result(end)

    async def _start(self) -> bool:
        """Begin the new steps. Say whether there is more to do at once."""
        new, self._new = [step for step in self._new if not step.answer.done()], []
        self._has_started = True
        if self.dry:
            for step in new:
                if end := await self.dry(step):
                    self._queue(step, end)
                else:
                    self._parked.append(step)
            return True
        if self.concurrent and self.turn.held:
            await self.turn.record()
        for step in sorted(new, key=_expiry):  # Timers that are overdue end in their order.
            self._running[asyncio.create_task(self._work(step))] = step
        return not new

    async def _work(self, step: Step) -> None:
        try:
            if not step.last:
                self.check_limits()
            while not (end := step.result()):
                await step.advance()
            self._queue(step, end)
        except Parked as parked:
            step.waits_for = parked.requests
            self._parked.append(step)
        except BaseException as error:
            self.failure = self.failure or error
        finally:
            if step.answer.cancelled() and not self._over:
                step.give_back()
            del self._running[asyncio.current_task()]  # type: ignore[arg-type]
            self._bell.ring()

    def _reopen(self) -> bool:
        """Take up the parked steps that can go on, and forget those that nobody awaits."""
        parked, self._parked = self._parked, []
        for step in parked:
            if not step.answer.done():
                blocked = self.dry or self.progress.waits_for(tuple(it.id for it in step.waits_for))
                (self._parked if blocked else self._new).append(step)
        return bool(self._new) and not self._yields()

    async def _stop(self) -> None:
        """Nothing runs, and nothing more can begin."""
        if self._new:
            raise Yielded
        awaited = {request.id for step in self._parked for request in step.waits_for}
        for call in [] if self.dry else list(self.progress.open.values()):
            asked = call.asked
            if asked and asked.parent == self.parent and awaited.isdisjoint(call.awaiting):
                await self.calls.close_call(call, "the code no longer waits for it")
        raise Parked(tuple(request for step in self._parked for request in step.waits_for))

    async def _wait(self, *, poll: bool = False) -> None:
        """Until a step ends, the function asks for one, or a parked one may be able to go on."""
        loop = asyncio.get_running_loop()
        unlogged = self.turn.held and not self._running
        if not (unlogged or self._parked or poll):
            return await self._bell.wait()
        timer = loop.call_later(_FLUSH_SECONDS if unlogged else _POLL_SECONDS, self._bell.ring)
        self._stirred = False
        await self._bell.wait()
        timer.cancel()
        main = self._main
        if unlogged and not (self._stirred or (main and main.done())):
            await self.turn.record()  # The function is waiting for something else than a step.

    async def _unwind(self, main: asyncio.Future[Any]) -> None:
        """Put the function aside, with the tasks that it has left waiting for steps."""
        for future in (main, *self._running, *(step.answer for step in self.matched.values())):
            future.cancel()
        if self._running:
            await asyncio.wait(self._running)
        await asyncio.wait([main], timeout=_UNWIND_SECONDS)
        with suppress(asyncio.CancelledError, asyncio.InvalidStateError):
            main.exception()  # What it raises as it is put aside is of no account.
