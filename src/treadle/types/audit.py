"""The audit trail's record."""

from typing import Any

from treadle.types.data import Data
from treadle.types.events import Outcome
from treadle.types.ids import CallId, SessionId


class AuditRecord(Data, frozen=True, kw_only=True):
    """One call, whether it ran or was refused."""

    time: float
    surface: str
    agent: str
    principal: str | None
    session: SessionId
    call_id: CallId
    tool: str
    arguments: dict[str, Any] | None
    """Redacted. `None` if they were unreadable."""
    outcome: Outcome
    reason: str
    """Why the outcome is not `ok`."""
    approver: str | None
    duration: float
