"""The audit trail's record."""

from typing import Any, Literal

from treadle.types.data import CallId, Data, SessionId
from treadle.types.events import Outcome


class AuditRecord(Data, frozen=True, kw_only=True):
    """A call asks for approval, starts, ends, is refused or is resolved."""

    time: float
    surface: str
    agent: str
    principal: str | None
    session: SessionId
    call_id: CallId
    tool: str
    arguments: dict[str, Any] | None
    """Redacted. `None` if they were unreadable."""
    outcome: Outcome | Literal["started"]
    reason: str
    """Why the outcome is not `ok`."""
    approver: str | None
    duration: float
    settled_by: str | None = None
    """Who withdrew the call, or said what came of it."""
    requested: dict[str, Any] | None = None
    """The arguments before an approver changed them, redacted."""
