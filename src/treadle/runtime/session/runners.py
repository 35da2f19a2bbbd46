"""Where a handle's turns run: in this process, inside a parent's turn, or on a worker."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from functools import partial
from inspect import signature
from typing import Literal
from weakref import WeakValueDictionary

from treadle.concurrency.tasks import Bell, uninterrupted
from treadle.errors import Blocked, ConfigError, SessionBusy, TreadleError
from treadle.runtime.calls.audit import audit_deletion
from treadle.runtime.calls.repeats import identity
from treadle.runtime.runtime import Runtime
from treadle.runtime.session.writer import Background, OpenSession, Writer, has_ended
from treadle.runtime.turn.guardrails import screened
from treadle.runtime.turn.loop import Driver
from treadle.runtime.turn.turn import Caller
from treadle.sessions import SessionState, Store
from treadle.sessions.follow import follow
from treadle.sessions.log import Log
from treadle.sessions.manage import witnesses
from treadle.types import AgentId, SessionId, ToolCall
from treadle.types import events as log
from treadle.types.data import encodable
from treadle.types.live import Listener
from treadle.types.settings import RunOptions

_KEPT_SESSIONS, _KEPT_BYTES = 64, 50_000_000


class Sessions:
    """The sessions that one agent has open in this process."""

    def __init__(self, runtime: Runtime, driver: Driver) -> None:
        self.runtime = runtime
        self.driver = driver
        runtime.lists_its_tools &= driver.converses
        witnesses.add(self)
        self.background = Background()
        self.why_to_leave: Callable[[SessionId], str | None] = lambda id: None
        """An interface's own reason not to wake a session."""
        self._open: WeakValueDictionary[object, OpenSession] = WeakValueDictionary()
        self._recent: dict[OpenSession, None] = {}
        """These stay in memory while nothing uses them, oldest first."""

    def runner(self, store: Store, id: SessionId, caller: Caller) -> "Runner":
        # Workers see only the agent's own store, and a sub-agent runs within its parent's turn.
        is_shared = store is self.runtime.store and not caller.parent
        handed_over = self.runtime.config.dispatcher and is_shared
        return (_DispatchingRunner if handed_over else Runner)(self, store, id, caller)

    def open(self, store: Store, id: SessionId, *, keep: bool = True) -> OpenSession:
        key = (asyncio.get_running_loop(), store, id)
        if (session := self._open.get(key)) is None:
            own = Log(store, id, self.runtime.hooks, skim=True)
            session = self._open[key] = OpenSession(self.runtime, self.driver, self.background, own)
            session.on_idle = self._trim
        if keep and store is self.runtime.store and session not in self._recent:
            self._recent[session] = None
            self._trim()
        return session

    def _trim(self) -> None:
        """Let go of those that there is no room for."""
        size = 0
        for count, session in enumerate(reversed(list(self._recent))):
            size += session.log.weigh()
            if count >= _KEPT_SESSIONS or size > _KEPT_BYTES:
                self._recent.pop(session, None)
                size -= session.log.weigh()

    async def checkpoint(self) -> None:
        for session in list(self._recent):
            await session.log.checkpoint(closing=True)

    async def before_deletion(self, store: Store, id: SessionId, by: str) -> None:
        if store is self.runtime.store and self.runtime.hooks.on_audit:
            await audit_deletion(self.runtime, Log(store, id, skim=True), by)

    def forget(self) -> None:
        self._recent.clear()


class Runner:
    """Runs turns in this process. Each method that runs one gives the error that ended it."""

    _runs_here = True

    def __init__(self, sessions: Sessions, store: Store, id: SessionId, caller: Caller) -> None:
        self.sessions = sessions
        self.runtime = sessions.runtime
        self.store = store
        self.id = id
        self.caller = caller
        self.is_independent = self._runs_here and not caller.parent
        """Its turns run here and within no other, so they use its `deps` and the background."""
        self._opened: OpenSession | None = None
        """What `open` gave last, which stays cached for as long as its handle lives."""

    def open(self) -> OpenSession:
        self._opened = self.sessions.open(self.store, self.id)
        return self._opened

    @property
    def current(self) -> OpenSession:
        return self._opened or self.open()

    def state(self) -> SessionState:
        """The state as it was last read."""
        return self.current.check_access(self.caller, write=False)

    async def read(self, *, write: bool = True) -> SessionState:
        """The state as it is now, if the caller may see it and, with `write`, add to it."""
        await (session := self.open()).log.refresh()
        return session.check_access(self.caller, write=write)

    def writer(self, caller: Caller) -> Writer:
        wakes = self.is_independent and caller.can_wait and not caller.should_yield
        return Writer(self.open(), caller, wakes=wakes)

    def deps_source(self, deps: object) -> Literal["", "run", "agent"]:
        if not self.is_independent:
            return ""
        return "run" if deps is not None else "" if self.runtime.config.deps is None else "agent"

    async def ready(self, caller: Caller) -> None:
        self.runtime.check_open()
        await self.runtime.start()
        self.runtime.check_scopes(caller.principal)

    def check_message(self, options: RunOptions, caller: Caller) -> None:
        """Raise for a message that could not be answered, before it is logged."""
        attended = bool(caller.can_wait or caller.approver or caller.parent)
        self.runtime.check_tools(caller.principal, attended)
        if options.force_tool:
            self.runtime.check_forced(caller.principal, caller.model, options)
        inherits = caller.parent and not self.runtime.config.model
        if self.sessions.driver.converses and not inherits:
            self.runtime.check_model(caller.model, options)

    @asynccontextmanager
    async def arriving(
        self, queued: log.InputQueued, caller: Caller
    ) -> AsyncIterator[tuple[log.InputQueued, Blocked | None]]:
        """Give an input as `screen` leaves it. Later messages wait until the block has ended."""
        (session := self.open()).arriving.append(queued)
        try:
            await self.ready(caller)
            if queued.message:
                self.check_message(queued.options, caller)
            async with session.arrival if queued.message else nullcontext():
                yield await self.screen(queued, caller)
        finally:
            session.arriving.remove(queued)

    def cancel_arriving(self, cancel: log.CancelAsked) -> bool:
        """Mark the inputs that a cancel would reach if they were logged. Say if there are any."""
        session, by = self.current, self.caller.principal
        own = [it for it in session.arriving if not by or getattr(it.principal, "id", "") == by.id]
        now = [it for it in own if not it.scheduled]
        ids = {it.id for it in now if it.steer or (it is now[0] and session.log.state.idle)}
        if cancel.input_id:
            ids = {it.id for it in own} & {cancel.input_id}
        session.early_cancels |= {id: log.CancelAsked(id, cancel.by) for id in ids}
        return bool(ids)

    async def screen(
        self, queued: log.InputQueued, caller: Caller
    ) -> tuple[log.InputQueued, Blocked | None]:
        """Put a new message through the checks of the agent that has the conversation."""
        if queued.message and (self.runtime.config.check_input or self.runtime.handoffs):
            runtime = await self.runtime.member((state := await self.read()).agent_for(queued))
            if runtime.config.check_input and not state.knows(queued.id):
                return await screened(runtime, self.current.log, caller, queued)
        return queued, None

    async def append_if(self, decide: Callable[[SessionState], Sequence[log.Event]]) -> None:
        session = self.open()
        await session.log.refresh()
        await session.log.append_if(lambda _: decide(session.check_access(self.caller)))

    def queueing(
        self, queued: log.InputQueued, state: SessionState, at: float | None = None
    ) -> list[log.Event]:
        """The events that put an input into the log, or that say it has come again."""
        if known := state.inputs.get(queued.id):
            same_message = known.changed or known.message == queued.message
            if not (same_message and self._same_call(known.call, queued.call)):
                if not self.sessions.driver.converses:
                    raise ConfigError(f"Session {self.id!r} holds a run with another input.")
                raise ConfigError(f"The id {queued.id!r} names another input. Give a new one.")
            goes_on = state.resend_goes_on(queued.id) and known.agent == queued.agent
            return [log.InputResent(queued.id)] if goes_on else []
        if state.inputs and not self.sessions.driver.converses:
            raise ConfigError(f"Session {self.id!r} is in use. A workflow's run needs its own.")
        events = self.opening(state, queued if at is None else log.InputScheduled(queued, at))
        cancel = self.current.early_cancels.get(queued.id)
        return [*events, cancel] if cancel else events

    def opening(self, state: SessionState, *events: log.Event) -> list[log.Event]:
        """Events, after the one that begins the session if that is still to come."""
        if state.started or not events:
            return list(events)
        principal, parent = self.caller.principal, self.caller.parent
        owner, above = principal.id if principal else None, parent.session if parent else None
        return [log.SessionStarted(AgentId(self.runtime.config.name), owner, above), *events]

    def lend(self, input_id: str) -> None:
        """Let a background writer use this handle's `deps`, model and approver for an input."""
        if self.is_independent:
            self.open().senders[input_id] = self.caller

    async def wake(self, caller: Caller) -> None:
        """Have whatever can go on do so, and do not wait for it."""
        session = self.open()
        if session.log.state.idle or not self.is_independent:
            return
        ahead = session.log.state.next_input
        lends = ahead.principal == caller.principal and not session.lacks(ahead, caller)
        if lends and session.lacks(ahead, None):  # Its sender's process may have ended.
            session.senders.setdefault(ahead.id, caller)
        session.wake()

    async def run(self, queued: log.InputQueued, caller: Caller) -> Exception | None:
        """Join the log only when the way is clear, holding the claim.

        So no one else answers this input, this call runs no one else's, and `SessionBusy` leaves
        no trace.
        """
        session, writer, since = self.open(), self.writer(caller), time.monotonic()
        while True:
            async with writer.holding(since) as state:
                resent = state.knows(queued.id)
                try:
                    await writer.log.append_if(partial(self._if_clear, queued), durable=False)
                    # What `send` has queued runs in the background, whoever else waits for it.
                    sent = resent and queued.id in state.queue and not caller.parent
                    if state.knows(queued.id) and (state.idle or not sent):
                        await writer.answer(queued.id, revive=resent)
                        return writer.error
                except asyncio.CancelledError:
                    if not resent:
                        await uninterrupted(self._take_back(queued.id))
                    raise
                if sent and caller.principal == state.inputs[queued.id].principal:
                    session.senders.setdefault(queued.id, caller)  # Its own may have crashed.
                if state.idle:  # This message withdraws the request that the queue stands behind.
                    await writer.log.append([log.CancelAsked(by=name_of(caller))])
            if time.monotonic() - since > self.runtime.config.busy_timeout:
                raise session.busy()
            await self.wake(caller)
            await asyncio.sleep(0.02)

    async def go_on(self, input_id: str) -> Exception | None:
        """Carry on an input's turn after a decision."""
        writer = self.writer(self.caller)
        self.open().senders.pop(input_id, None)  # This handle's `deps` hold from here on.
        async with writer.holding():
            await writer.answer(input_id, revive=True)
        return writer.error

    async def resume(self, caller: Caller) -> Exception | None:
        writer = self.writer(caller)
        async with writer.holding():
            await writer.reopen()
            await writer.drain(revive=True, heard=True)
        return writer.error

    async def watch(self, input_id: str | None, listener: Listener | None = None) -> None:
        """Wait while another writer runs an input's turn or, with none, all that there is."""
        own = self.open().log
        after = own.state.seq
        await self.wake(self.caller)
        await _watch(own, after, input_id, listener, self.runtime.config.busy_timeout)

    def _if_clear(self, queued: log.InputQueued, state: SessionState) -> list[log.Event]:
        events = self.queueing(queued, self.open().check_access(self.caller))
        granted = state.decided and state.turn and not state.turn.undecided
        clear = state.knows(queued.id) or not (state.queue or state.resent or granted)
        return events if clear else []

    async def _take_back(self, input_id: str) -> None:
        """A run whose caller has gone must not start, or go on, in the background."""

        def if_open(state: SessionState) -> list[log.Event]:
            turn = state.turn
            running = turn and turn.input.id == input_id and not (turn.stop or turn.paused)
            return [log.CancelAsked(input_id)] if running or input_id in state.queue else []

        with suppress(TreadleError):
            await self.append_if(if_open)

    def _same_call(self, known: ToolCall | None, call: ToolCall | None) -> bool:
        if known == call or not (known and call) or known.name != call.name:
            return known == call
        tool = self.runtime.tools.get(call.name)
        first, second = (tool and identity(tool, it.arguments or {}) for it in (known, call))
        return first is not None and first == second  # Invalid ones must match to the letter.


class _DispatchingRunner(Runner):
    """Workers run the turns, with the agent's own `deps` and model. This only waits for them."""

    _runs_here = False

    async def ready(self, caller: Caller) -> None:
        if caller.model or caller.deps is not None:
            raise ConfigError(
                "Workers cannot see a run's `model` or `deps`. Set them on the agent."
            )
        await super().ready(caller)

    async def wake(self, caller: Caller) -> None:
        config = self.runtime.config
        if config.dispatcher and (not (state := self.open().log.state).idle or state.timed):
            dispatch = config.dispatcher.dispatch
            more = {"store": self.store} if "store" in signature(dispatch).parameters else {}
            await dispatch(AgentId(config.name), self.id, **more)

    async def run(self, queued: log.InputQueued, caller: Caller) -> None:
        resent = (await self.open().log.refresh()).knows(queued.id)
        try:
            await self.append_if(partial(self.queueing, queued))
            await self.watch(queued.id, caller.listener)
        except asyncio.CancelledError:
            if not resent:
                await uninterrupted(self._take_back(queued.id))
            raise

    async def go_on(self, input_id: str) -> None:
        await self.watch(input_id)

    async def resume(self, caller: Caller) -> None:
        if (writer := self.writer(caller)).can_reopen:
            async with writer.holding():
                await writer.reopen()
        await self.watch(None, caller.listener)

    async def _take_back(self, input_id: str) -> None:
        await super()._take_back(input_id)
        with suppress(TreadleError):
            await self.wake(self.caller)


def name_of(caller: Caller, given: str | None = None) -> str:
    """Who is logged as having decided, cancelled or resolved something."""
    return encodable(given) if given else caller.principal.id if caller.principal else "program"


async def _watch(
    own: Log, after: int, input_id: str | None, listener: Listener | None, patience: float
) -> None:
    """Wait for a turn, and give up once nobody has held its session or added to it for a while."""
    if _has_stopped(own.state, input_id, after):
        return
    watching = asyncio.create_task(_until_stopped(own, after, input_id, listener))
    try:
        while not (await asyncio.wait([watching], timeout=max(patience, 0.1)))[0]:
            before, after = after, (await own.refresh()).seq
            if after == before and (claim := await own.store.claim(own.id)):
                await own.store.release(claim)
                raise SessionBusy(
                    f"Nobody has run session {own.id!r} for {patience} s. Its input is saved. "
                    "Resume it or, with a dispatcher, check that `treadle worker` has this store."
                )
        watching.result()
    finally:
        watching.cancel()


async def _until_stopped(
    own: Log, after: int, input_id: str | None, listener: Listener | None
) -> None:
    """Follow the log until an input's turn has ended, or nothing can go on."""
    if not listener:  # A follower would have each delta relayed to it.
        with own.channel.watch((bell := Bell()).ring):
            while not _has_stopped(await own.refresh(), input_id, own.state.seq):
                await bell.wait()
        return
    turn = own.state.turn_of.get(input_id or "")
    begun = input_id is None or (turn is not None and turn.seq <= after)
    async with aclosing(follow(own.store, own.id, after)) as events:
        async for event in events:
            if isinstance(event, log.TurnStarted | log.InputTaken):
                begun = begun or event.input_id == input_id
            if begun:
                listener(event)
            if isinstance(event, log.TurnEnded | log.TurnPaused):
                await own.refresh()
                if _has_stopped(own.state, input_id, event.seq):
                    return


def _has_stopped(state: SessionState, input_id: str | None, by: int) -> bool:
    ended = has_ended(state, input_id or "")
    return ended.seq <= by if ended else state.idle and state.stopped_at <= by
