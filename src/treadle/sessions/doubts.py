"""The unfinished calls that another session must know of, so as not to repeat them."""

from treadle.sessions.fold import fold
from treadle.sessions.state import SessionState
from treadle.sessions.store import Store
from treadle.types.events import UnknownInherited
from treadle.types.ids import CallId, SessionId


def child_session(call_id: CallId) -> SessionId:
    """The session of the sub-agent that a call runs."""
    return SessionId(f"sub-{call_id}")


async def doubts(store: Store, state: SessionState) -> list[UnknownInherited]:
    """Those of a session, and of the sub-agents that it has running."""
    found = [UnknownInherited(started) for started in state.unknown.values()]
    found += [UnknownInherited(started, repeatable=True) for started in state.interrupted.values()]
    for call in tuple(state.turn.calls.values()) if state.turn else ():
        if call.started and not call.finished:
            if not call.parked:
                found.append(UnknownInherited(call.started))
            found += await doubts(store, fold(await store.read(child_session(call.id))))
    return found
