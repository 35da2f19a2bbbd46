"""What a log adds up to. Only `fold` changes these; everyone else reads them.

They form no cycles, so the garbage collector need not visit them.
"""

import time
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from treadle.types import events as log
from treadle.types.data import CallId
from treadle.types.messages import Message, Part, ToolCall
from treadle.types.settings import Setup


class ApprovalState(Struct, gc=False):
    asked: log.ApprovalAsked
    decision: log.ApprovalDecided | None = None
    answered_by: str | None = None
    """The input that is its answer."""

    @property
    def expired(self) -> bool:
        return time.time() >= self.asked.request.expires_at

    @property
    def open(self) -> bool:
        return self.decision is None and not (self.answered_by or self.expired)


class CallState(Struct, gc=False):
    id: CallId
    call: ToolCall
    approvals: tuple[ApprovalState, ...] = ()
    awaiting: tuple[str, ...] = ()
    started: log.CallStarted | None = None
    parked: bool = False
    resolved: log.CallResolved | None = None
    finished: log.CallFinished | None = None
    asked: log.CallAsked | None = None
    """Set if code asked for it, and not the model or the turn's input."""
    requested: ToolCall | None = None
    """The call as it was, if an approver has changed its arguments."""


class Kept(Struct, gc=False):
    """A request for approval that has outlasted its turn."""

    approval: ApprovalState
    call: CallState
    input: log.InputQueued

    def as_input(self) -> log.InputQueued:
        """The input of the turn that sees to it, once it has been decided or has expired."""
        id, was = self.approval.asked.request.id, self.input
        return log.InputQueued(
            call=self.call.call,
            principal=was.principal,
            options=replace(was.options, force_tool=None),
            agent=was.agent,
            deps=was.deps,
            own_model=was.own_model,
            request=id,
            id=f"after {id}",
        )


class Guard(Struct, gc=False):
    """An earlier call that a later one must not repeat unasked."""

    started: log.CallStarted
    kind: log.GuardKind
    repeatable: bool = False
    """An identical call may run unasked, with the same idempotency key."""
    sent: dict[str, Any] | None = None
    """The arguments as the model wrote them."""
    turn: "TurnState | None" = None
    """The turn that has its result, if that is in this session."""

    @property
    def listed(self) -> bool:
        """A person should find out what came of it."""
        return self.kind in ("reworded", "identical")


class TurnState(Struct, gc=False):
    input: log.InputQueued
    seq: int
    """The number of its first event."""
    agent: str
    """The agent whose turn it is."""
    replies: list[log.Replied] = field(default_factory=list)
    results: list[log.CallFinished] = field(default_factory=list)
    spent: list[log.Spent] = field(default_factory=list)
    left_out: tuple[Part, ...] = ()
    steps: int = 0
    tokens: int = 0
    counted_from: int = 0
    """Limits count from this event on, which is later if the turn failed and was resumed."""
    text: str = ""
    unfinished: bool = False
    """The next reply goes on with `text`."""
    answered: bool = False
    """History ends with a whole reply that calls nothing."""
    calls: dict[CallId, CallState] = field(default_factory=dict)
    """Those of the last reply, until all have finished."""
    keyed: dict[str, CallState] = field(default_factory=dict)
    """Those that code has asked for, by their key."""
    unchecked: dict[str, log.InputQueued] = field(default_factory=dict)
    """Inputs that it has taken, and that are not in history until they have been checked."""
    final: log.CallFinished | None = None
    """The result that ends it, unless the model is told something more."""
    next_agent: str | None = None
    handoffs: int = 0
    restarted: log.Restarted | None = None
    open: dict[CallId, CallState] = field(default_factory=dict)
    """All that have not finished, whoever asked for them."""
    approvals: dict[str, ApprovalState] = field(default_factory=dict)
    """Those of calls that have not finished."""
    reminders: dict[str, int] = field(default_factory=dict)
    """How often each source has reminded the model."""
    paused: tuple[str, ...] = ()
    stop: Literal["cancelled", "withdrawn"] | None = None
    """Why it may start nothing more."""
    resent: bool = False
    """Its input has come again, and no writer has taken it up since."""
    ended: log.TurnEnded | None = None

    @property
    def waits(self) -> list[log.Pending]:
        """All that it is waiting for."""
        if self.stop or self.ended:
            return []
        return [request.asked.request for request in self.approvals.values() if request.open]

    @property
    def pending(self) -> list[log.Pending]:
        return [request for request in self.waits if request.asks_someone]

    @property
    def undecided(self) -> bool:
        """It has a request that a new message would withdraw."""
        return any(not (it.decision or it.answered_by) for it in self.approvals.values())

    @property
    def blocked(self) -> bool:
        """It is paused, and nothing has happened that would let it go on."""
        return self.waits_for(self.paused)

    def waits_for(self, ids: tuple[str, ...]) -> bool:
        return bool(ids) and not self.stop and all(self.approvals[id].open for id in ids)


class SessionState(Struct):  # One from a checkpoint is in a cycle, so the collector must see it.
    """What a session's log adds up to."""

    seq: int = 0
    last_id: str = ""
    started: log.SessionStarted | None = None
    setup: Setup | None = None
    history: list[Message] = field(default_factory=list)
    """What the model is sent."""
    transcript: list[log.Event | tuple[log.CallFinished, ...]] = field(default_factory=list)
    """What lies behind each message that has entered history, compacted ones included."""
    has_format_1: bool = False
    """Some of it may have been written in format 1."""
    has_media: bool = False
    """History has an image or a file."""
    stale_before: int = 0
    """How much of history was answered under a prefix that has since changed."""
    compacted: log.Compacted | None = None
    """The last compaction that left a summary."""
    hidden: bool = False
    """Something in the log has been clipped or compacted out of the model's sight."""
    revealed: frozenset[str] = frozenset()
    queue: dict[str, log.InputQueued] = field(default_factory=dict)
    kept: dict[str, Kept] = field(default_factory=dict)
    holders: dict[str, str] = field(default_factory=dict)
    """For an agent that has handed the conversation off, the one that has it now."""
    handed_at: dict[str, int] = field(default_factory=dict)
    """How long the transcript was when each agent last took the conversation over."""
    scheduled: dict[str, log.InputScheduled] = field(default_factory=dict)
    signals: dict[str, log.Signalled] = field(default_factory=dict)
    """By id, in order."""
    unread_signals: dict[str, log.Signalled] = field(default_factory=dict)
    received: dict[str, log.Signalled] = field(default_factory=dict)
    """The signal that each step of a workflow has taken last."""
    cancelled: set[str] = field(default_factory=set)
    """Inputs that were cancelled before their turn had started."""
    dismissed: dict[str, str] = field(default_factory=dict)
    """Inputs that a person cancelled or withdrew, and who. A resend does not carry them on."""
    turns: list[TurnState] = field(default_factory=list)
    turn: TurnState | None = None
    """The turn that has not ended."""
    inputs: dict[str, log.InputQueued] = field(default_factory=dict)
    stopped_at: int = 0
    """The number of the last event that ended or paused a turn."""
    turn_of: dict[str, TurnState] = field(default_factory=dict)
    """The turn that took each input."""
    guards: dict[CallId, Guard] = field(default_factory=dict)
    approved: set[CallId] = field(default_factory=set)
    """The calls that a person approved."""
    inherited: set[CallId] = field(default_factory=set)
    """The calls whose guard came from another session, settled ones included."""
    settled: list[tuple[log.CallStarted, log.CallResolved]] = field(default_factory=list)
    """What the model has not heard yet of calls that a person has settled."""
    plugin_data: dict[str, Any] = field(default_factory=dict)
    """The data of the last `PluginEvent` of each name."""

    @property
    def pending(self) -> list[log.Pending]:
        """The requests that wait for a decision or an answer."""
        kept = [it.approval.asked.request for it in self.kept.values() if it.approval.open]
        return [*kept, *self.turn.pending] if self.turn else kept

    @property
    def waits(self) -> list[log.Pending]:
        """What a workflow waits for, other than the `pending` requests."""
        return [it for it in self.turn.waits if not it.asks_someone] if self.turn else []

    @property
    def unknown(self) -> dict[CallId, log.CallStarted]:
        """Calls that may have had their effect, until a person settles them."""
        return {id: guard.started for id, guard in self.guards.items() if guard.listed}

    @property
    def resent(self) -> bool:
        """Whether the last turn's input has come again."""
        return bool(self.turns) and self.turns[-1].resent

    @property
    def next_input(self) -> log.InputQueued:
        """The input that a writer sees to next, where the session is not `idle`."""
        return self.turns[-1].input if self.turn or self.resent else next(iter(self.queue.values()))

    @property
    def idle(self) -> bool:
        """No writer has anything to do."""
        return self.turn.blocked if self.turn else not (self.queue or self.resent)

    @property
    def shut_down(self) -> bool:
        """A shutdown has cut its last turn short, and nothing has come since."""
        ended = self.turns[-1].ended if self.turns and self.idle else None
        return ended is not None and ended.is_shutdown

    @property
    def due(self) -> float | None:
        """When a writer next has something to do, if nothing new comes."""
        if not self.idle or self.shut_down:
            return 0.0
        if self.turn:
            return min(self.turn.approvals[id].asked.request.expires_at for id in self.turn.paused)
        return self.next_scheduled

    @property
    def next_scheduled(self) -> float | None:
        """When the next scheduled input or kept request is due."""
        return min(it.due for it in self.timed) if self.scheduled or self.kept else None

    @property
    def timed(self) -> list[log.InputScheduled]:
        """The inputs that a time brings: scheduled ones, and those of expiring kept requests."""
        expiries = [
            log.InputScheduled(it.as_input(), it.approval.asked.request.expires_at)
            for it in self.kept.values()
        ]
        return [*self.scheduled.values(), *expiries]

    @property
    def asked_for(self) -> bool:
        """There is a message or a cancel that a writer can see to."""
        return bool(self.queue or self.resent or (self.turn and self.turn.stop)) and not self.idle

    @property
    def decided(self) -> bool:
        """A paused turn can go on."""
        return bool(self.turn and self.turn.paused and not self.turn.stop) and not self.idle

    def agent_for(self, queued: log.InputQueued) -> str:
        """Who runs an input's turn. Only a message follows a handoff."""
        if turn := self.turn_of.get(queued.id):
            return turn.agent
        if kept := self.kept.get(queued.request or ""):
            return kept.approval.asked.request.agent
        return queued.agent if queued.call else self.holders.get(queued.agent, queued.agent)

    def input_behind(self, request_id: str) -> log.InputQueued:
        """The input whose turn acts on a decision of this request."""
        kept = self.kept.get(request_id)
        return kept.as_input() if kept else self.turns[-1].input

    def knows(self, input_id: str) -> bool:
        """Whether an input with this id has come before."""
        return input_id in self.inputs

    def resend_goes_on(self, input_id: str) -> bool:
        """Whether sending a known input again would carry it on. Only the last turn can."""
        turn = self.turn_of.get(input_id)
        if not turn:
            return input_id in self.cancelled and input_id not in self.dismissed
        completed = turn.ended and turn.ended.status == "completed"
        stays = completed or turn.paused or turn.resent or turn.input.id in self.dismissed
        return turn is self.turns[-1] and not stays
