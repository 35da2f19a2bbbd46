"""The events of a session's log. Their tags and fields are the stored format."""

import time
from dataclasses import dataclass
from dataclasses import field as attribute
from functools import reduce
from operator import or_
from typing import Any, Literal

from msgspec import field

from treadle.types.data import AgentId, CallId, Data, SessionId, next_id
from treadle.types.messages import Content, Message, ToolCall, text_of
from treadle.types.principal import Principal
from treadle.types.reply import Charge, Reply, Source
from treadle.types.settings import RunOptions, Setup

Outcome = Literal[
    "ok",
    "error",  # The tool raised `ToolError`, or is read-only and raised.
    "invalid",  # No such tool, or bad arguments.
    "denied",  # By scope, policy or run target.
    "rate_limited",
    "rejected",
    "expired",
    "not_run",  # Withdrawn or cancelled before it started.
    "waiting",  # Its request has been kept open, and a later turn runs it.
    "interrupted",  # Started and never finished, and harmless to repeat.
    "unknown",  # Started, and did not say how it ended: it may have had its effect.
]
WaitKind = Literal[
    "approval",
    "answer",  # The client runs the tool, and hands in its result.
    "question",  # A person answers. `arguments` has the `question` and the answer's `schema`.
    "timer",  # Until `expires_at`.
    "signal",  # `arguments` has its `name`.
    "outcome",  # Until the call is resolved.
]
GuardKind = Literal[
    "reworded",  # Its outcome is open, and a reworded call may repeat it too.
    "identical",  # Its outcome is open, but it looks like a mistake that other arguments mend.
    "unlisted",  # The same, and no person is asked to settle it.
    "finished",  # It had its effect where the model of this session cannot see it.
]
NO_TIME_OUT = 10 * 365 * 86400
"""A request that expires more seconds ahead than this has been given no time-out."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Pending:
    """A call that waits for someone. It shows the request, and none of the conversation.

    It is a dataclass, so that a web framework can send it to an approver as it is.
    """

    id: str
    session: SessionId
    """The session that takes the decision."""
    call_id: CallId
    tool: str
    arguments: dict[str, Any]
    """Redacted, if `kind` is `approval`."""
    principal: str | None
    asked_at: float
    expires_at: float
    kind: WaitKind = "approval"
    reason: str = ""
    agent: str = ""
    replaces: dict[str, Any] | None = None
    """For a workflow's changed step: the `call_id`, `tool` and `arguments` of the logged one."""

    on_message: Literal["withdraw", "keep", "answer"] = "withdraw"
    """What a new message does to it."""
    summary: str = ""
    """The call in its tool's own words."""
    task: str = ""
    """If a sub-agent asks: what it was told to do, redacted."""
    unmasked: dict[str, Any] | None = attribute(default=None, repr=False, compare=False)
    """Arguments that `arguments` hides only by their names. Show them to whoever decides."""

    @property
    def asks_someone(self) -> bool:
        """Whether it waits for a decision or an answer."""
        return self.kind in ("approval", "answer", "question")


@dataclass(frozen=True, kw_only=True, slots=True)
class Unsettled:
    """A call that may have had its effect. `Session.resolve` says what came of it."""

    session: SessionId
    call_id: CallId
    tool: str
    arguments: dict[str, Any]
    """Redacted."""
    principal: str | None
    started_at: float


class Event(Data, frozen=True, kw_only=True, tag=True):
    """The base of the events that a log holds."""

    seq: int = 0
    """Its place in the log, from 1. The store sets it."""
    id: str = field(default_factory=next_id)
    at: float = field(default_factory=time.time)


# Anyone may append these, without the session's claim.


class SessionStarted(Event, frozen=True):
    """The first event of a log."""

    agent: AgentId
    owner: str | None = None
    parent: SessionId | None = None
    """Set in a sub-agent's session."""
    forked_from: SessionId | None = None


class InputQueued(Event, frozen=True):
    """A message or a direct call has come, and waits for its turn."""

    message: Message | None = None
    call: ToolCall | None = None
    """In place of a message: one call, to run with no model."""
    steer: bool = False
    principal: Principal | None = None
    options: RunOptions = RunOptions()
    agent: str = ""
    deps: Literal["", "run", "agent"] = ""
    """Where its `deps` came from. They are not logged, and its turn goes on only with some."""
    own_model: str = ""
    """The name of the model that its run chose or, for an object, `#` and an id."""
    scheduled: bool = False
    """The program set it for this time, so no user has just said it."""
    request: str | None = None
    """The request, kept open past its turn, whose `call` this is."""
    answers: str | None = None
    """The one question that it answers."""
    checked_for: str = ""
    """The agent whose `check_input` judged the message before it was logged."""
    changed: bool = False
    """Those checks replaced or blocked what was sent, so `message` is a stand-in."""
    blocked: str | None = None
    """Why they blocked it."""
    spent: "tuple[Spent, ...]" = ()
    """Their requests, which count in the turn that takes it."""


class InputScheduled(Event, frozen=True):
    """An input is to be queued at a time, or as soon after as the session has no open turn."""

    input: InputQueued
    due: float


class Seeded(Event, frozen=True):
    """Past history, from elsewhere."""

    messages: tuple[Message, ...]


class Signalled(Event, frozen=True):
    """Something has happened that a workflow waits for, now or later."""

    name: str
    payload: Any = None


class DueNoted(Event, frozen=True):
    """Tells the store's index when a writer next has something to do. It changes no state."""

    due: float | None = None
    seen: int = 0
    """The number of the event before it, as its writer knew. If it is another, `due` is void."""


class InputResent(Event, frozen=True):
    """A known input came again, so its turn goes on if it failed, crashed or lost its caller."""

    input_id: str


class CancelAsked(Event, frozen=True):
    """Someone wants a turn stopped."""

    input_id: str | None = None
    """By default, the input whose turn runs or is next."""
    by: str = ""
    """Who asks. With an `input_id` and no name, that input's caller has gone."""


class ApprovalDecided(Event, frozen=True):
    """Someone has decided or answered a request."""

    request_id: str
    approved: bool
    by: str
    reason: str = ""
    answer: tuple[Content, ...] | None = None
    """For a request of kind `answer` or `question`."""
    keep: bool = False
    """A workflow's changed step is not run, and gets the result of the one that it replaces."""
    arguments: dict[str, Any] | None = None
    """Those that the approver has changed."""


class CallResolved(Event, frozen=True):
    """Someone says what came of a call whose outcome was open."""

    call_id: CallId
    content: tuple[Content, ...]
    by: str
    done: bool = True
    """`False` if it had no effect."""

    @property
    def outcome(self) -> Outcome:
        """The call's outcome from here on."""
        return "ok" if self.done else "not_run"


class PluginEvent(Event, frozen=True):
    """A plugin's own record. `data` is plain JSON."""

    name: str
    data: Any = None


# Only the holder of the claim appends these.


class TurnStarted(Event, frozen=True):
    """A turn begins, for this input."""

    input_id: str


class InputTaken(Event, frozen=True):
    """A queued input enters history or, if `unchecked`, does so with its `InputChecked`."""

    input_id: str
    unchecked: bool = False


class InputChecked(Event, frozen=True):
    """A message has passed the agent's `check_input`."""

    input_id: str
    message: Message | None = None
    """What a check has put in its place."""


class HandedOff(Event, frozen=True):
    """Another agent takes the conversation over, once the calls of this reply have finished."""

    agent: str


class SettingsChanged(Event, frozen=True):
    """The model, prompt, tools and settings from here on."""

    setup: Setup


class ToolsRevealed(Event, frozen=True):
    """Deferred tools are offered from here on."""

    names: tuple[str, ...]


class Replied(Event, frozen=True):
    """The model has given a whole reply."""

    reply: Reply
    call_ids: tuple[CallId, ...] = ()
    """Our ids for `reply.tool_calls`, in order."""
    unfinished: bool = False
    """The next reply goes on with this one."""
    forced_tool: str | None = None
    duration: float = 0.0
    private: bool = False
    """The agent checks its output, and has not checked this reply's reasoning. Do not show it."""


class Interrupted(Event, frozen=True):
    """Text that was shown before its reply broke off."""

    text: str


class Reminded(Event, frozen=True):
    """The runtime or a plugin tells the model something, as user text."""

    text: str
    source: str


class CallAsked(Event, frozen=True):
    """Code asks for a call from inside the turn. Its result does not enter history."""

    call_id: CallId
    call: ToolCall
    key: str
    parent: CallId | None = None
    """The call whose tool asks."""
    redact: tuple[str, ...] | None = None
    """The fields to hide, where its tool is not one of the agent's own."""


class SignalTaken(Event, frozen=True):
    """A workflow has received a signal."""

    signal_id: str
    step: str
    """The session and the key of the step that has received it."""


class Restarted(Event, frozen=True):
    """A workflow begins afresh, and its steps so far are no longer replayed."""

    message: Message


class CallStarted(Event, frozen=True):
    """A call has passed its checks, and its tool is about to run."""

    call_id: CallId
    name: str
    arguments: dict[str, Any]
    """As validated, with defaults filled in."""
    key: str | None = None
    """The idempotency key, where it is not the call's id."""
    read_only: bool = False
    effect: str = ""
    """The digest of what its tool's `once_per` names."""
    redact: tuple[str, ...] | None = None
    """As in `CallAsked`."""

    @property
    def idempotency_key(self) -> str:
        """The key that its tool is given."""
        return self.key or self.call_id


class CallParked(Event, frozen=True):
    """A started call waits for these requests, and holds no process meanwhile."""

    call_id: CallId
    awaiting: tuple[str, ...]


class CallFinished(Event, frozen=True):
    """A call has ended, or was refused. `outcome` says how."""

    call_id: CallId
    name: str
    outcome: Outcome
    content: tuple[Content, ...]
    """What the model is told."""
    full_text: str | None = None
    """The whole text, where `content` is clipped."""
    sources: tuple[Source, ...] = ()
    duration: float = 0.0
    guard: GuardKind | None = None
    """Which later calls may repeat it, if its outcome is `unknown` or `interrupted`."""
    value: tuple[str, str] | None = None
    """The class of what it returned, and its exact JSON. A reply's call with one ends the turn."""

    @property
    def text(self) -> str:
        """The text of what the model is told."""
        return text_of(self.content)

    @property
    def is_error(self) -> bool:
        """Whether it failed, was refused or did not finish."""
        return self.outcome not in ("ok", "waiting")


class UnknownInherited(Event, frozen=True):
    """A call of a sub-agent, or of a fork's original, is guarded against repeats here."""

    started: CallStarted
    repeatable: bool = False
    """It may be made again unasked, with the same key."""
    guard: GuardKind | None = None


class ApprovalAsked(Event, frozen=True):
    """A call waits for a decision or an answer."""

    request: Pending
    call_id: CallId
    """The call of this session that waits: for a sub-agent's request, the call that runs it."""
    binding: str = ""
    """A digest of the call, the principal and the exact arguments."""
    repeats: tuple[CallId, ...] = ()
    """The earlier calls that it may repeat, of which the approver is told."""


class Spent(Event, frozen=True):
    """A request made on the turn's behalf, by a sub-agent or a plugin."""

    charge: Charge
    source: str
    step: bool = False
    """It was a sub-agent's step, and counts as one of this turn's."""
    duration: float = 0.0


class Compacted(Event, frozen=True):
    """History is shortened for the model. The events behind it stay in the log."""

    replace: dict[int, Message] = {}  # noqa: RUF012
    """Smaller stand-ins for messages, by their place in history. Applied first."""
    drop: int = 0
    """How many messages leave the front of history, an earlier summary included."""
    summary: str = ""
    """Stands in their place, as user text."""
    reason: str = ""
    data: Any = None
    """The compactor's own state, as plain JSON."""


class TurnPaused(Event, frozen=True):
    """A turn waits for these requests, and holds no process meanwhile."""

    awaiting: tuple[str, ...]
    asks_someone: bool = True
    due: float | None = None
    """As in `DueNoted`, like `seen`."""
    seen: int = 0


class TurnResumed(Event, frozen=True):
    """A paused turn goes on, or the last turn, which failed, is opened again."""


class TurnEnded(Event, frozen=True):
    """A turn is over. `status` says how."""

    status: Literal["completed", "cancelled", "failed"]
    error_type: str = ""
    error: str = ""
    value: tuple[str, str] | None = None
    """The turn's output, as in `CallFinished`, where that is not its last reply."""
    asks_someone: bool = False
    """A request is kept open past it."""
    due: float | None = None
    """As in `DueNoted`, like `seen`."""
    seen: int = 0

    @property
    def is_shutdown(self) -> bool:
        """Whether a shutdown cut it short, so that a wake carries it on."""
        return self.error_type == "Shutdown"


LogEvent: Any = reduce(or_, Event.__subclasses__())
"""Every kind of `Event`, for decoders."""
