"""A handle on one conversation. It holds no state of its own, so any process may have one."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Unpack

from treadle.errors import StoreError, TreadleError
from treadle.prompts.messages import user_message
from treadle.runtime.config import Output
from treadle.runtime.inbox import Inbox
from treadle.runtime.options import RunArguments, check_run
from treadle.runtime.results import logged_error, result_of
from treadle.runtime.stream import RunStream
from treadle.runtime.turn import Caller, Turn
from treadle.runtime.watching import watch, watch_workers
from treadle.runtime.writer import Writer
from treadle.sessions import SessionState, fork_session
from treadle.sessions.waiting import uninterrupted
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
            return RunStream(self._resume, partial(self._so_far, None, "cancelled"))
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
        return await self._resume(None)

    async def wait(self) -> Result[Output]:
        """Wait until nothing runs and nothing is queued, and return the last turn's result."""
        after = (await self.state()).seq
        await watch(self._open().log, after, None, None)
        return self._result(None, None)

    async def fork(self, turns: int | None = None, *, id: str | None = None) -> "Session[Output]":
        """A copy of the first `turns` turns, or of all. `fork(-1)` leaves out the last one."""
        self._permitted(await self.state(), writing=True)
        copy = await fork_session(self.store, self.id, turns=turns, id=id)
        return Session(self._runtime, self.store, copy, self.principal, self._caller)

    async def work(self, should_yield: Callable[[], bool] | None = None) -> bool:
        """For workers: do all that there is to do. `False` if it yielded between two steps."""
        await self._ready()
        writer = self._writer(replace(self._caller, should_yield=should_yield))
        async with writer.holding() as state:
            self._permitted(state, writing=True)
            await writer.work(revive=True)
        return state.idle

    async def give_up(self, input_id: str, error: TreadleError) -> None:
        """For workers: if this input is still the one to answer, end its turn as failed."""
        writer = self._writer(self._caller)
        async with writer.holding() as state:
            self._permitted(state, writing=True)
            await writer.give_up(input_id, error)

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[Turn]:
        """For plugins: be the writer between turns, to record a `Compacted`, say."""
        await self._ready()
        writer = self._writer(self._caller)
        async with writer.holding() as state:
            if not self._permitted(state, writing=True).turns:
                raise StoreError(f"Session {self.id!r} has had no turn yet.")
            turn = await writer.turn(state.turns[-1].input)
            await turn.read_instructions()
            yield turn

    def _writer(self, caller: Caller) -> Writer:
        return Writer(self._runtime, self._open(), self.principal, caller)

    async def _run(
        self, queued: log.InputQueued, given: RunArguments, listener: Listener | None = None
    ) -> Result[Output]:
        caller = replace(self._caller, model=given.get("model"))
        caller.listener = listener or caller.listener
        caller.deps = given.get("deps", caller.deps)
        await self._ready(caller)
        if queued.message:
            check_run(self._runtime, self.principal, queued.options, caller)
        if self.principal and self._caller.can_wait:
            await self.state()  # A stranger is refused at once, and never joins the line.
        try:
            if self._dispatched:
                await self._append_if(partial(self._queueing, queued))
                return await self._hand_over(queued.id, listener)
            return await self._run_here(queued, self._writer(caller))
        except asyncio.CancelledError:
            with suppress(TreadleError):
                await uninterrupted(self._take_back(queued.id))
            raise

    async def _run_here(self, queued: log.InputQueued, writer: Writer) -> Result[Output]:
        # The claim comes first, so nobody else runs this input, and `SessionBusy` leaves no trace.
        try:
            async with writer.holding() as state:
                resent = state.knows(queued.id)
                await writer.log.append_if(partial(self._queueing, queued), durable=False)
                try:
                    await writer.work(revive=resent, until=queued.id)
                except asyncio.CancelledError:
                    await uninterrupted(self._take_back(queued.id))
                    raise
        except StoreError as error:
            error.result = self._so_far(queued.id, "failed")
            raise
        return self._result(queued.id, writer.error)

    async def _take_back(self, input_id: str) -> None:
        """Cancel the turn of a run whose caller has gone, if it has not ended."""

        def if_open(state: SessionState) -> list[log.Event]:
            turn = state.turn
            running = turn and turn.input.id == input_id and not (turn.stop or turn.paused)
            waiting = input_id in state.queue and input_id not in state.cancelled
            return [log.CancelAsked(input_id)] if running or waiting else []

        await self._append_if(if_open)
        await self._wake()

    async def _go_on_after(self, id: str, **decision: Any) -> Result[Output]:
        await self._ready()
        turn = (await self.state()).turn
        await self.decide(id, **decision)
        assert turn  # Or the request would have been closed.
        if self._dispatched:
            return await self._hand_over(turn.input.id, None)
        writer = self._writer(self._caller)
        async with writer.holding():
            await writer.work(revive=True, until=turn.input.id)
        return self._result(turn.input.id, writer.error)

    async def _resume(self, listener: Listener | None) -> Result[Output]:
        await self._ready()
        writer = self._writer(replace(self._caller, listener=listener))
        if not self._permitted(await self.state(), writing=True).turn or not self._dispatched:
            async with writer.holding():
                await writer.reopen_failed_turn()
                if not self._dispatched:
                    await writer.work(revive=True)
        if self._dispatched:
            return await self._hand_over(None, listener)
        return self._result(None, writer.error)

    async def _hand_over(self, input_id: str | None, listener: Listener | None) -> Result[Output]:
        opened = self._open().log
        after = opened.state.seq
        await self._wake()
        await watch_workers(opened, after, input_id, listener, self._runtime.config.busy_timeout)
        return self._result(input_id, None)

    def _so_far(self, input_id: str | None, status: Status | None) -> Result[Output]:
        state = (self._opened or self._open()).log.state
        if input_id is None:
            turn = state.turns[-1] if state.turns else None
        else:  # An input that is still queued stands behind a turn that waits.
            turn = state.turn_of.get(input_id) or (None if status else state.turn)
        if turn and turn.ended:
            status = None
        return result_of(self.id, turn, self._runtime.output, status)

    def _result(self, input_id: str | None, error: Exception | None) -> Result[Output]:
        result = self._so_far(input_id, None)
        if result.status != "failed":
            return result
        state = self._open().log.state
        error = error or logged_error(state.turn_of[input_id] if input_id else state.turns[-1])
        if isinstance(error, TreadleError):
            error.result = result
        raise error
