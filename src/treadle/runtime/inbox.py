"""What anyone, in any process, may do to a session without holding its claim."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import Any, Literal, Unpack

from treadle.errors import ConfigError, Forbidden
from treadle.prompts.messages import user_message
from treadle.runtime import approvals
from treadle.runtime.config import checked
from treadle.runtime.core import OpenSession, Runtime
from treadle.runtime.options import Options, check_run, logged_options
from treadle.runtime.resolving import resolve
from treadle.runtime.turn import Caller
from treadle.runtime.writer import check_deps, lacks_deps, wake
from treadle.sessions import SessionState, Store
from treadle.sessions.follow import follow
from treadle.tools.results import to_content
from treadle.types import AgentId, CallId, LiveEvent, Message, Principal, SessionId, ToolCall
from treadle.types import events as log
from treadle.types.data import encodable
from treadle.types.ids import new_id


class Inbox:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        id: SessionId,
        principal: Principal | None,
        caller: Caller,
    ) -> None:
        self.id = id
        self.store = store
        self.principal = principal
        self._runtime = runtime
        self._caller = caller
        caller.principal = principal
        self._opened: OpenSession | None = None

    async def send(self, prompt: Any, **options: Unpack[Options]) -> str:
        """Queue a message for the next turn, which runs in the background. Returns its id."""
        return await self._send(self._input(options, user_message(prompt)))

    async def steer(self, prompt: Any, **options: Unpack[Options]) -> str:
        """Like `send`, but a running turn takes the message at its next step."""
        return await self._send(self._input(options, user_message(prompt), steer=True))

    async def cancel(self) -> None:
        """Stop the turn that is running, waiting or about to start. Later messages still run."""
        asked = log.CancelAsked(by=self._by(None))
        await self._append_if(lambda state: [asked] if state.turn or not state.idle else [])
        await self._wake()

    async def decide(
        self,
        id: str,
        approved: bool,
        *,
        by: str | None = None,
        reason: str = "",
        answer: Any = None,
        go_on: bool = False,
    ) -> None:
        """Record a decision or, for a tool that the client runs, its `answer`.

        The turn goes on at the next `resume` or, if `go_on`, in the background.
        """
        if not isinstance(approved, bool):
            raise ConfigError(f"A decision is True or False, not {approved!r}.")
        content = None if answer is None else to_content(answer)
        id, reason = checked("id", id, str), encodable(checked("reason", reason or "", str))
        decided = log.ApprovalDecided(id, approved, self._by(by), reason, content)

        def if_open(state: SessionState) -> list[log.ApprovalDecided]:
            events, asked = approvals.decision(decided, state), state.turn and state.turn.input
            # A decision that is only recorded is carried out by the agent, with its own `deps`.
            if asked and (go_on or asked.deps == "run") and not self._caller.parent:
                check_deps(self._runtime, asked, self._caller)
            # An outside caller has no conversation in which a person could have agreed.
            caller = asked.principal if asked and asked.options.surface == "mcp" else None
            if approved and not content and caller and (self.principal or by == caller.id):
                raise Forbidden("An MCP caller cannot approve their own call.")
            return events

        await self._append_if(if_open)
        if go_on:
            if turn := (opened := self._open()).log.state.turn:
                opened.senders[turn.input.id] = self._caller
            await self._wake()

    async def resolve(self, call_id: str, result: Any, *, by: str | None = None) -> None:
        """Say what came of a call whose outcome is open: its result, or `NOT_DONE`.

        The model hears at its next step.
        """
        self._writable(await self.state())
        await resolve(self._runtime, self._open().log, CallId(call_id), result, self._by(by))

    async def state(self) -> SessionState:
        """The folded log. It is shared and live, so do not change it."""
        return self._permitted(await self._open().log.refresh())

    async def pending(self) -> list[log.Pending]:
        return (await self.state()).pending

    async def events(self, after: int = 0) -> list[log.Event]:
        events = await self.store.read(self.id, after)
        await self.state()  # Afterwards, in case someone else has begun the session meanwhile.
        return events

    async def follow(self, after: int = 0) -> AsyncGenerator[log.Event | LiveEvent, None]:
        """The log past `after`, then the partial reply, then events as they come, without end."""
        state = await self.state()
        begun = state.started
        async with aclosing(follow(self.store, self.id, min(after, state.seq))) as events:
            async for event in events:
                begun = begun or (await self.state()).started
                yield event

    def _open(self) -> OpenSession:
        shared = self.store is self._runtime.store
        self._opened = self._runtime.open(self.store, self.id, keep=shared)
        return self._opened

    def _permitted(self, state: SessionState) -> SessionState:
        if self.principal and state.started and state.started.owner != self.principal.id:
            raise Forbidden(f"Session {self.id!r} does not belong to {self.principal.id!r}.")
        return state

    def _writable(self, state: SessionState) -> SessionState:
        started = self._permitted(state).started
        if started and started.parent and not self._caller.parent:
            raise Forbidden(f"Session {self.id!r} is a sub-agent's. Use {started.parent!r}.")
        return state

    def _by(self, name: str | None) -> str:
        return encodable(name) if name else self.principal.id if self.principal else "program"

    def _input(
        self,
        options: Options,
        message: Message | None,
        call: ToolCall | None = None,
        steer: bool = False,
    ) -> log.InputQueued:
        logged, agent = logged_options(options), self._runtime.config.name
        id = encodable(checked("id", options.get("id"), str | None) or new_id())
        deps: Literal["", "run", "agent"] = ""
        if not (self._caller.parent or self._dispatched):  # Those have the deps of who runs them.
            if options.get("deps", self._caller.deps) is not None:
                deps = "run"
            elif self._runtime.config.deps is not None:
                deps = "agent"
        return log.InputQueued(message, call, steer, self.principal, logged, agent, deps, id=id)

    def _queueing(self, queued: log.InputQueued, state: SessionState) -> list[log.Event]:
        if known := self._writable(state).inputs.get(queued.id):
            if known.message != queued.message or not self._same_call(known.call, queued.call):
                raise ConfigError(f"The id {queued.id!r} names another input. Give a new one.")
            goes_on = state.resend_goes_on(queued.id) and known.agent == queued.agent
            return [log.InputResent(queued.id)] if goes_on else []
        if state.started:
            return [queued]
        owner, parent = self.principal.id if self.principal else None, self._caller.parent
        agent = AgentId(self._runtime.config.name)
        return [log.SessionStarted(agent, owner, parent.session if parent else None), queued]

    def _same_call(self, known: ToolCall | None, call: ToolCall | None) -> bool:
        if known == call or not (known and call) or known.name != call.name:
            return known == call
        tool = self._runtime.tools.get(call.name)
        with suppress(Exception):  # Invalid arguments are the same only to the letter.
            if tool:
                first, second = (tool.validate(it.arguments or {}) for it in (known, call))
                return tool.plain(first) == tool.plain(second)
        return False

    async def _ready(self, caller: Caller | None = None) -> None:
        caller = caller or self._caller
        if self._dispatched and (caller.model or caller.deps is not None):
            raise ConfigError(
                "Workers cannot see a run's `model` or `deps`. Set them on the agent."
            )
        self._runtime.check_open()
        await self._runtime.stack.start()
        self._runtime.check_scopes(self.principal)

    async def _send(self, queued: log.InputQueued) -> str:
        await self._ready()
        check_run(self._runtime, self.principal, queued.options, self._caller)
        senders = self._open().senders

        def queueing(state: SessionState) -> list[log.Event]:
            events = self._queueing(queued, state)
            if events and not self._dispatched:  # Now, as a running writer may take it at once.
                senders[queued.id] = self._caller
            return events

        await self._append_if(queueing)
        await self._wake()
        return queued.id

    async def _append_if(self, decide: Callable[[SessionState], Sequence[log.Event]]) -> None:
        opened = self._open()
        await opened.log.refresh()
        await opened.log.append_if(lambda state: decide(self._writable(state)))

    @property
    def _dispatched(self) -> bool:
        """A sub-agent runs within its parent's turn, wherever that is."""
        return self._runtime.hands_over(self.store) and not self._caller.parent

    async def _wake(self, caller: Caller | None = None) -> None:
        opened, config, caller = self._open(), self._runtime.config, caller or self._caller
        if opened.log.state.idle or self._caller.parent:
            return
        if self._dispatched and config.dispatcher:
            await config.dispatcher.dispatch(AgentId(config.name), self.id)
        else:
            ahead = opened.log.state.next_input
            lends = caller.deps is not None and ahead.principal == self.principal
            if lends and lacks_deps(self._runtime, ahead, None):  # Its sender may have gone.
                opened.senders.setdefault(ahead.id, caller)
            wake(self._runtime, opened)
