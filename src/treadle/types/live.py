"""Events that are shown as they happen and never stored."""

from collections.abc import Callable
from typing import Any, Literal

from treadle.types.data import CallId, Data, SessionId
from treadle.types.events import Event
from treadle.types.messages import HostedCall
from treadle.types.reply import Usage


class LiveEvent(Data, frozen=True, tag=True):
    """Deltas have the `index` of the block that they belong to, counted within a reply."""


class BlockStart(LiveEvent, frozen=True):
    """A block of the reply begins."""

    index: int
    kind: Literal["text", "reasoning", "call"]
    name: str = ""
    """The tool, for a call."""


class TextDelta(LiveEvent, frozen=True):
    """A piece of the reply's text."""

    text: str
    index: int = 0


class ReasoningDelta(LiveEvent, frozen=True):
    """A piece of the model's thinking."""

    text: str
    index: int = 0


class ArgumentsDelta(LiveEvent, frozen=True):
    """A piece of a call's arguments, as JSON text."""

    text: str
    index: int = 0


class BlockEnd(LiveEvent, frozen=True):
    """A block of the reply is complete."""

    index: int


class HostedProgress(LiveEvent, frozen=True):
    """The provider has begun a call of its own or, if that has a `result`, has finished it."""

    call: HostedCall


class UsageReported(LiveEvent, frozen=True):
    """The provider's count of tokens for a reply."""

    usage: Usage


class Retrying(LiveEvent, frozen=True):
    """The request will be made again. Discard what was streamed of its reply."""

    attempt: int
    delay: float
    reason: str


class OutputDelta(LiveEvent, frozen=True):
    """Output of a tool that is still running."""

    call_id: CallId
    text: str


class PartialOutput(LiveEvent, frozen=True, gc=True):
    """The typed output so far. Only a run's own stream has these."""

    data: Any
    """As plain JSON, whose last value may be cut short."""
    output: Any = None
    """As the agent's type, once `data` fits that."""


class ChildEvent(LiveEvent, frozen=True):
    """An event of the sub-agent that `call_id` runs."""

    call_id: CallId
    agent: str
    session: SessionId
    event: "Event | LiveEvent"


Emit = Callable[[LiveEvent], None]
Listener = Callable[[Event | LiveEvent], None]
