"""What a person is shown of a session. `static/treadle.d.ts` has the same shapes."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from msgspec import Struct, field

from treadle.types import Pending, Source
from treadle.types.events import Outcome

Phase = Literal["idle", "thinking", "tool-calling", "waiting", "complete", "error"]
UNFINISHED = ("queued", "waiting", "running")


class Attachment(Struct, frozen=True):
    """A message's file, without its bytes."""

    id: str
    name: str
    media_type: str
    size: int


class _ShownMessage(Struct, frozen=True, kw_only=True, tag_field="role"):
    id: str
    turn: int
    """Counted from 0, so `fork(turn)` keeps all that came before its turn. Seeded: -1."""
    at: float


class UserMessage(_ShownMessage, frozen=True, tag="user"):
    """What the user sent."""

    text: str
    attachments: tuple[Attachment, ...] = ()
    scheduled: bool = False
    """The program set it for this time, and the user did not write it."""


class AssistantMessage(_ShownMessage, frozen=True, tag="assistant"):
    """A reply of the model, which may still be growing."""

    text: str
    reasoning: str = ""
    sources: tuple[Source, ...] = ()
    attachments: tuple[Attachment, ...] = ()


class ToolMessage(_ShownMessage, frozen=True, tag="tool"):
    """A call, with its status and its result."""

    name: str
    arguments: dict[str, Any] | None
    """Redacted. `None` if they are unreadable, or if it is not known which to redact."""
    kind: Literal["tool", "agent", "client", "wait", "hosted"] = "tool"
    """What runs the call. A sub-agent's own session is `sub-` and this message's id."""
    status: Literal["queued", "waiting", "running"] | Outcome = "queued"
    result: str = ""
    attachments: tuple[Attachment, ...] = ()
    sources: tuple[Source, ...] = ()
    duration: float = 0.0
    parent: str | None = None
    """The call whose tool made this one."""
    decision: str = ""
    """`approved`, `rejected`, `kept`, `answered` or `settled`, as soon as someone has done so."""
    decided_by: str = ""
    summary: str = ""
    """Its tool's own words for it, once it has asked for approval."""


class Notice(_ShownMessage, frozen=True, tag="notice"):
    """Tells the user of something that nobody said, such as a stop, an error or a handoff."""

    kind: Literal["stopped", "error", "compacted", "blocked", "handoff", "warning"]
    text: str


ChatMessage = UserMessage | AssistantMessage | ToolMessage | Notice
Show = Callable[[ChatMessage], ChatMessage | None]
"""Gives a message as it is to be shown, or `None` to hide it. It sees unfinished ones too."""


class Totals(Struct, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0.0
    """USD, or `None` if any price is unknown."""


class Snapshot(Struct, frozen=True, kw_only=True):
    """A session as a front end sees it."""

    session: str | None = None
    seq: int = 0
    """The number of the last logged event in it."""
    phase: Phase = "idle"
    messages: tuple[ChatMessage, ...] = ()
    queued: tuple[UserMessage, ...] = ()
    """Messages that no turn has taken yet."""
    scheduled: tuple[UserMessage, ...] = ()
    """Messages that are set for a later time, which is their `at`."""
    text: str = ""
    """The reply that is streaming, until it is whole and joins `messages`."""
    reasoning: str = ""
    retry: int = 0
    """The attempt at the model's request that is being waited for, after a failed one."""
    retry_in: float = 0.0
    """The seconds that come before that attempt."""
    calls: tuple[ToolMessage, ...] = ()
    """The calls that have not finished."""
    output: Mapping[str, str] = field(default_factory=dict)
    """The latest live output of those calls, by their id."""
    todos: tuple[Mapping[str, str], ...] = ()
    pending: tuple[Pending, ...] = ()
    waits: tuple[Pending, ...] = ()
    """What else a workflow waits for: its timers, signals and unknown outcomes."""
    unknown: tuple[Pending, ...] = ()
    """Calls that may have had their effect, until `resolve` is told what came of them."""
    usage: Totals = Totals()
    error: str | None = None
    resumable: bool = False
    """The last turn failed, or nothing is running it, and `resume` would carry it on."""

    @property
    def busy(self) -> bool:
        """Whether the model or a tool is at work."""
        return self.phase in ("thinking", "tool-calling")
