"""The event log, the state that is folded from it, and the stores that keep it."""

from treadle.sessions.fold import fold
from treadle.sessions.manage import (
    delete_idle_sessions,
    delete_session,
    erase,
    export_session,
    fork_session,
    import_session,
    pending_requests,
)
from treadle.sessions.state import SessionState
from treadle.sessions.store import Claim, SessionInfo, Store
from treadle.sessions.stores import open_store

__all__ = [
    "Claim",
    "SessionInfo",
    "SessionState",
    "Store",
    "delete_idle_sessions",
    "delete_session",
    "erase",
    "export_session",
    "fold",
    "fork_session",
    "import_session",
    "open_store",
    "pending_requests",
]
