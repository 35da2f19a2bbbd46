"""Whole sessions: fork, export, import, delete, and the requests that wait in them."""

import time
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from treadle.errors import SessionBusy, StoreError
from treadle.sessions.fold import fold
from treadle.sessions.log import Log
from treadle.sessions.store import Store
from treadle.types import events as log
from treadle.types.ids import SessionId, new_id
from treadle.types.messages import Text


async def fork_session(
    store: Store, session: SessionId, *, turns: int | None = None, id: str | None = None
) -> SessionId:
    """Copy a session's first `turns` turns, or all; a negative number counts from the end."""
    events = await _existing(store, session)
    starts = [event.seq for event in events if type(event) is log.TurnStarted]
    if turns is not None and abs(turns) > len(starts):
        raise StoreError(f"Session {session!r} has {len(starts)} turns, not {abs(turns)}.")
    if turns is not None and turns < len(starts):
        events = events[: starts[turns] - 1]
    state = fold(events)
    assert state.started
    copy = [log.SessionStarted(state.started.agent, state.started.owner, forked_from=session)]
    kept = [event for event in events[1:] if event.id not in state.queue]
    if state.turn:  # It goes on in the original, so the fork must not run its calls too.
        for call in state.turn.calls.values():
            if not call.finished:
                text = Text("The conversation was forked before this call had a result.")
                outcome: log.Outcome = "unknown" if call.started else "not_run"
                kept.append(log.CallFinished(call.id, call.call.name, outcome, (text,)))
        kept.append(log.TurnEnded("cancelled"))
    return await _create(store, SessionId(id or new_id()), [*copy, *kept])


class _Export(msgspec.Struct):
    format: int
    session: SessionId
    events: msgspec.Raw


async def export_session(store: Store, session: SessionId) -> bytes:
    """One JSON document with the whole log."""
    from treadle.sessions.stores.codec import FORMAT, encode

    lines = b",\n".join(map(encode, await _existing(store, session)))
    return msgspec.json.encode(_Export(FORMAT, session, msgspec.Raw(b"[\n%b\n]" % lines))) + b"\n"


async def import_session(store: Store, data: bytes, *, id: str | None = None) -> SessionId:
    """Add an exported session, under its own id or another. It never overwrites one."""
    from treadle.sessions.stores.codec import FORMAT

    try:
        export = msgspec.json.decode(data.decode("utf-8-sig"), type=_Export)
        if export.format > FORMAT:
            raise StoreError(f"This export has format {export.format}. Upgrade Treadle to read it.")
        events = msgspec.json.decode(export.events, type=list[log.LogEvent])
        if type(events[0]) is not log.SessionStarted:
            raise ValueError("it does not begin with SessionStarted")
        fold(events)
    except (ValueError, LookupError, AssertionError, RecursionError) as error:
        raise StoreError(f"This is not a whole exported session: {error!r}") from error
    return await _create(store, SessionId(id or export.session), events)


async def delete_session(store: Store, session: SessionId) -> None:
    """Remove a session and those of its sub-agents. One that is running is refused."""
    claim = await store.claim(session)
    if not claim:
        raise SessionBusy(f"Session {session!r} is running. Cancel it before you delete it.")
    try:
        for child in await store.sessions(parent=session):
            await delete_session(store, child.id)
        await store.delete(session)
    finally:
        await store.release(claim)


async def delete_idle_sessions(store: Store, seconds: float) -> list[SessionId]:
    """Remove sessions with no event for this long, except those that run or await a decision."""
    deleted, before = [], time.time() - seconds
    for info in await store.sessions(before=before):
        if await store.read(info.id, info.seq):  # It has woken since it was listed.
            continue
        if info.waiting and (await Log(store, info.id).refresh()).pending:
            continue
        try:
            await delete_session(store, info.id)
        except SessionBusy:
            continue
        deleted.append(info.id)
    return deleted


async def pending_requests(
    store: Store, *, owner: str | None = None, agent: str | None = None
) -> list[log.Pending]:
    """The open requests of all sessions, oldest first."""
    found = []
    for info in await store.sessions(owner=owner, waiting=True):
        if agent in (None, info.agent):
            found += (await Log(store, info.id).refresh()).pending
    return sorted(found, key=lambda request: request.asked_at)


async def _existing(store: Store, session: SessionId) -> list[log.Event]:
    if events := await store.read(session):
        return events
    raise StoreError(f"There is no session {session!r}.")


async def _create(store: Store, session: SessionId, events: Sequence[log.Event]) -> SessionId:
    # A new first id tells this log from any that had the same name, and from a retried append.
    first = replace(events[0], id=new_id())
    written = await store.append(
        session, [first, *events[1:]], after=0, exclusive=True, durable=True
    )
    if written[0].id != first.id:
        raise StoreError(f"Session {session!r} already exists. Choose another id.")
    return session
