"""A handle on one conversation. It holds no state of its own, so any process may have one."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Generic, Unpack

from msgspec.structs import replace

from treadle.concurrency.tasks import uninterrupted
from treadle.errors import StoreError, TreadleError
from treadle.prompts.messages import user_message
from treadle.runtime.config import Output
from treadle.runtime.inbox import Inbox
from treadle.runtime.options import RunArguments, check_run
from treadle.runtime.results import logged_error, result_of
from treadle.runtime.stream import RunStream
from treadle.runtime.turn import Caller, Turn
from treadle.runtime.watching import watch
from treadle.runtime.writer import Writer, busy, check_agent, check_deps, refuse_own_turn
from treadle.sessions import SessionState, fork_session
from treadle.tools.plain import jsonable
from treadle.types import Result, ToolCall
from treadle.types import events as log
from treadle.types.data import encodable
from treadle.types.live import Listener
from treadle.types.result import Status


class Session(Inbox, Generic[Output]):
    def __repr__(self) -> str:
        return f"Session({self.id!r})"

    async def run(self, prompt: Any, **options: Unpack[RunArguments]) -> Result[Output]:
        """Answer a message, after the turns that are ahead of it."""
        return await self._run(self._input(options, user_message(prompt)), options)

    def stream(self, prompt: Any = None, **options: Unpack[RunArguments]) -> RunStream[Output]:
        """`run` with its events or, with no prompt, `resume` with its events."""
        if prompt is None:
            resume = partial(self._resume, options)
            return RunStream(resume, partial(self._so_far, None, "cancelled"))
        queued = self._input(options, user_message(prompt))
        run = partial(self._run, queued, options)
        return RunStream(run, partial(self._so_far, queued.id, "cancelled"))

    async def call(
        self, tool: str, arguments: dict[str, Any] | None = None, **options: Unpack[RunArguments]
    ) -> Result[Any]:
        """Run one tool through the pipeline, with no model. Its outcome is in `result.calls`."""
        call = ToolCall("", encodable(tool), jsonable(arguments or {}))
        return await self._run(self._input(options, None, call), options)

    async def approve(self, id: str, *, by: str | None = None) -> Result[Output]:
        return await self._go_on_after(id, approved=True, by=by)

    async def reject(self, id: str, reason: str = "", *, by: str | None = None) -> Result[Output]:
        return await self._go_on_after(id, approved=False, by=by, reason=reason)

    async def answer(self, id: str, result: Any) -> Result[Output]:
        """Hand in the result of a tool that the client runs, and carry the turn on."""
        return await self._go_on_after(id, approved=True, answer="" if result is None else result)

    async def resume(self) -> Result[Output]:
        """Carry on a turn that crashed, failed or was decided, and then whatever is queued."""
        return await self._resume({})

    async def wait(self) -> Result[Output]:
        """Wait until nothing runs and nothing is queued, and return the last turn's result."""
        await self.state()
        refuse_own_turn(self._open())
        return await self._watch(None, None)

    async def fork(self, turns: int | None = None, *, id: str | None = None) -> "Session[Output]":
        """A copy of the first `turns` turns, or of all. `fork(-1)` leaves out the last one."""
        self._writable(await self.state())
        copy = await fork_session(self.store, self.id, turns=turns, id=id)
        return Session(self._runtime, self.store, copy, self.principal, self._caller)

    async def work(self, should_yield: Callable[[], bool] | None = None) -> bool:
        """For workers: do all that there is to do. `False` if it yielded between two steps."""
        await self._ready()
        writer = self._writer(replace(self._caller, should_yield=should_yield))
        async with writer.holding() as state:
            await writer.drain(revive=True)
        return state.idle

    async def give_up(self, input_id: str, error: TreadleError) -> None:
        """For workers: if this input is still the one to answer, end its turn as failed."""
        writer = self._writer(self._caller)
        async with writer.holding():
            await writer.give_up(input_id, error)

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[Turn]:
        """For plugins: be the writer between turns, to record a `Compacted`, say."""
        await self._ready()
        writer = self._writer(self._caller)
        async with writer.holding() as state:
            if not state.turns:
                raise StoreError(f"Session {self.id!r} has had no turn yet.")
            turn = writer.turn(state.turns[-1].input)
            await turn.read_instructions()
            yield turn

    def _writer(self, caller: Caller) -> Writer:
        return Writer(self._runtime, self._open(), caller, self._writable)

    def _calling(self, given: RunArguments, listener: Listener | None) -> Caller:
        caller = replace(self._caller, model=given.get("model"))
        caller.listener = listener or caller.listener
        caller.deps = given.get("deps", caller.deps)
        return caller

    async def _run(
        self, queued: log.InputQueued, given: RunArguments, listener: Listener | None = None
    ) -> Result[Output]:
        caller = self._calling(given, listener)
        await self._ready(caller)
        if queued.message:
            check_run(self._runtime, self.principal, queued.options, caller)
        if self.principal and caller.can_wait:
            await self.state()  # A stranger is refused at once, and never joins the line.
        if not self._dispatched:
            try:
                return await self._run_here(queued, self._writer(caller))
            except StoreError as error:
                error.result = self._so_far(queued.id, "failed")
                raise
        resent = (await self.state()).knows(queued.id)
        try:
            await self._append_if(partial(self._queueing, queued))
            return await self._watch(queued.id, listener)
        except asyncio.CancelledError:
            if not resent:
                await uninterrupted(self._take_back(queued.id))
            raise

    async def _run_here(self, queued: log.InputQueued, writer: Writer) -> Result[Output]:
        """Join the log only when the way is clear, holding the claim.

        So no one else answers this input, this call runs no one else's, and `SessionBusy` leaves
        no trace.
        """
        since, seconds = time.monotonic(), self._runtime.config.busy_timeout
        while True:
            async with writer.holding(since) as state:
                resent = state.knows(queued.id)
                try:
                    await writer.log.append_if(partial(self._if_clear, queued), durable=False)
                    # What `send` has queued runs in the background, whoever else waits for it.
                    sent = resent and queued.id in state.queue and not self._caller.parent
                    if state.knows(queued.id) and (state.idle or not sent):
                        await writer.answer(queued.id, revive=resent)
                        break
                except asyncio.CancelledError:
                    if not resent:
                        await uninterrupted(self._take_back(queued.id))
                    raise
                if state.idle:  # This message withdraws the request that the queue stands behind.
                    await writer.log.append([log.CancelAsked(by=self._by(None))])
            if time.monotonic() - since > seconds:
                raise busy(self.id, seconds)
            await self._wake(writer.caller)
            await asyncio.sleep(0.02)
        return self._result(queued.id, writer.error)

    def _if_clear(self, queued: log.InputQueued, state: SessionState) -> list[log.Event]:
        events = self._queueing(queued, state)
        if state.knows(queued.id):
            return events
        granted = state.decided and state.turn and not state.turn.undecided
        return [] if state.queue or state.resent or granted else events

    async def _take_back(self, input_id: str) -> None:
        """A run whose caller has gone must not start, or go on, in the background."""

        def if_open(state: SessionState) -> list[log.Event]:
            turn = state.turn
            running = turn and turn.input.id == input_id and not (turn.stop or turn.paused)
            return [log.CancelAsked(input_id)] if running or input_id in state.queue else []

        with suppress(TreadleError):
            await self._append_if(if_open)
            if self._dispatched:
                await self._wake()

    async def _go_on_after(self, id: str, **decision: Any) -> Result[Output]:
        await self._ready()
        refuse_own_turn(self._open())
        if turn := self._writable(await self.state()).turn:
            check_agent(self._runtime, turn.input)
            check_deps(self._runtime, turn.input, self._caller)
        await self.decide(id, **decision)
        assert turn  # Or the request would have been closed.
        if self._dispatched:
            return await self._watch(turn.input.id, None)
        writer = self._writer(self._caller)
        self._open().senders.pop(turn.input.id, None)  # This handle's `deps` hold from here on.
        async with writer.holding():
            await writer.answer(turn.input.id, revive=True)
        return self._result(turn.input.id, writer.error)

    async def _resume(
        self, given: RunArguments, listener: Listener | None = None
    ) -> Result[Output]:
        caller = self._calling(given, listener)
        await self._ready(caller)
        writer = self._writer(caller)
        if not self._writable(await self.state()).turn or not self._dispatched:
            async with writer.holding():
                await writer.reopen_failed_turn()
                if not self._dispatched:
                    await writer.drain(revive=True)
        if self._dispatched:
            return await self._watch(None, listener)
        return self._result(None, writer.error)

    async def _watch(self, input_id: str | None, listener: Listener | None) -> Result[Output]:
        opened = self._open().log
        after = opened.state.seq
        await self._wake()
        await watch(opened, after, input_id, listener, self._runtime.config.busy_timeout)
        return self._result(input_id, None)

    def _so_far(self, input_id: str | None, broke_off: Status | None) -> Result[Output]:
        state = self._permitted((self._opened or self._open()).log.state)
        last = state.turns[-1] if state.turns else None
        turn = state.turn_of.get(input_id) if input_id else last
        return result_of(self.id, state, turn, self._runtime.output, broke_off)

    def _result(self, input_id: str | None, error: Exception | None) -> Result[Output]:
        result = self._so_far(input_id, None)
        if result.status != "failed":
            return result
        state = self._open().log.state
        error = error or logged_error(state.turn_of[input_id] if input_id else state.turns[-1])
        if isinstance(error, TreadleError):
            error.result = result
        raise error
