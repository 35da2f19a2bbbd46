"""Whole sessions: fork, export, import, delete, and the requests that wait in them."""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace

from treadle.errors import ConfigError, SessionBusy, StoreError
from treadle.sessions.doubts import doubts
from treadle.sessions.fold import fold
from treadle.sessions.log import Log
from treadle.sessions.store import SessionInfo, Store
from treadle.types import events as log
from treadle.types.ids import SessionId, new_id
from treadle.types.messages import Text

_requests: WeakKeyDictionary[Store, dict[SessionInfo, list[log.Pending]]] = WeakKeyDictionary()
"""What each waiting session held as of a row of the index, so that only changed logs are read."""


async def fork_session(
    store: Store, session: str, *, turns: int | None = None, id: str | None = None
) -> SessionId:
    """Copy a session's first `turns` turns, or all; a negative number counts from the end."""
    events = await _existing(store, session)
    starts = [event.seq for event in events if type(event) is log.TurnStarted]
    if turns is not None and abs(turns) > len(starts):
        raise StoreError(f"Session {session!r} has {len(starts)} turns, not {abs(turns)}.")
    whole = turns is None or turns == len(starts)
    copy = _forked(SessionId(session), events if whole else events[: starts[turns or 0] - 1])
    copy += await doubts(store, fold(events))  # Leaving a turn out does not undo what it did.
    return await _create(store, SessionId(id or new_id()), copy)


def _forked(original: SessionId, events: Sequence[log.Event]) -> list[log.Event]:
    """A copy with nothing left to run, since whatever is open goes on in the original."""
    state = fold(events)
    assert state.started
    copy: list[log.Event] = [
        log.SessionStarted(state.started.agent, state.started.owner, forked_from=original),
        *(event for event in events[1:] if event.id not in state.queue),
    ]
    if state.turn:
        for call in state.turn.calls.values():
            if not call.finished:
                text = Text("The conversation was forked before this call had a result.")
                outcome: log.Outcome = "unknown" if call.started else "not_run"
                copy.append(log.CallFinished(call.id, call.call.name, outcome, (text,)))
        copy.append(log.TurnEnded("cancelled"))
    return copy


class _Export(msgspec.Struct):
    format: int
    session: SessionId
    events: msgspec.Raw
    children: "list[_Export]"


async def export_session(store: Store, session: str) -> bytes:
    """One JSON document with the whole log, and those of its sub-agents."""
    from treadle.sessions.stores.codec import FORMAT, encode

    async def export(id: SessionId) -> _Export:
        lines = b",\n".join(map(encode, await _existing(store, id)))
        children = [await export(child) for child in await store.children(id)]
        return _Export(FORMAT, id, msgspec.Raw(b"[\n%b\n]" % lines), children)

    return msgspec.json.encode(await export(SessionId(session))) + b"\n"


async def import_session(store: Store, data: bytes, *, id: str | None = None) -> SessionId:
    """Add an exported session or, under another `id`, a fork of it. Nothing is overwritten."""
    try:
        export = msgspec.json.decode(data.decode("utf-8-sig"), type=_Export)
        logs = dict(_logs_in(export))
    except (ValueError, LookupError, AssertionError, RecursionError) as error:
        raise StoreError(f"This is not a whole exported session: {error!r}") from error
    if id and id != export.session:
        return await _create(store, SessionId(id), _forked(export.session, logs[export.session]))
    if await store.read(export.session):
        raise _exists(export.session)
    for session, events in logs.items():  # Children first, so that no parent lacks its own.
        if session == export.session or not await store.read(session):
            await _create(store, session, events)
    return export.session


def _logs_in(
    export: _Export, parent: SessionId | None = None
) -> Iterator[tuple[SessionId, Sequence[log.Event]]]:
    from treadle.sessions.stores.codec import check_format

    check_format(export.format, "This export")
    events = msgspec.json.decode(export.events, type=list[log.LogEvent])
    if type(events[0]) is not log.SessionStarted or parent not in (None, events[0].parent):
        raise ValueError(f"the log of {export.session!r} does not begin with its SessionStarted")
    if [event.seq for event in events] != list(range(1, len(events) + 1)):
        raise ValueError(f"the events of {export.session!r} are not numbered from 1, with no gap")
    fold(events)
    for child in export.children:
        yield from _logs_in(child, export.session)
    yield export.session, events


async def delete_session(store: Store, session: str) -> None:
    """Remove a session and those of its sub-agents. One that is running is refused."""
    async with _claimed(store, SessionId(session)):
        await _delete(store, SessionId(session))


async def delete_idle_sessions(store: Store, seconds: float) -> list[SessionId]:
    """Remove sessions with no event for this long, except those that run or await a decision."""
    if not seconds >= 0:
        raise ConfigError(f"`seconds` is an age of zero or more, not {seconds}.")
    deleted, cutoff = [], time.time() - seconds
    for info in await store.sessions(before=cutoff):
        if info.created_at >= cutoff:  # A new fork, whose copied events keep their times.
            continue
        if info.waiting and (await Log(store, info.id).refresh()).pending:
            continue
        with suppress(SessionBusy):
            async with _claimed(store, info.id):
                last = await store.read(info.id, info.seq - 1)
                as_listed = [event.at for event in last] == [info.updated_at]
                if as_listed and await _delete(store, info.id, info.seq):
                    deleted.append(info.id)
    return deleted


@asynccontextmanager
async def _claimed(store: Store, session: SessionId) -> AsyncIterator[None]:
    if not (claim := await store.claim(session)):
        raise SessionBusy(f"Session {session!r} is running. Cancel it before you delete it.")
    try:
        yield
    finally:
        await store.release(claim)


async def _delete(store: Store, session: SessionId, head: int | None = None) -> bool:
    for child in await store.children(session):
        await delete_session(store, child)
    return await store.delete(session, head)


async def pending_requests(
    store: Store, *, owner: str | None = None, agent: str | None = None
) -> list[log.Pending]:
    """The open requests of all sessions, oldest first."""
    waiting, found = await store.sessions(waiting=True), []
    known = _requests.get(store, {})
    known = _requests[store] = {info: known[info] for info in waiting if info in known}
    for info in waiting:
        if owner in (None, info.owner) and agent in (None, info.agent):
            if info not in known:
                known[info] = (await Log(store, info.id).refresh()).pending
            now = time.time()
            found += [it for it in known[info] if it.expires_at > now]
    return sorted(found, key=lambda request: request.asked_at)


async def _existing(store: Store, session: str) -> list[log.Event]:
    if events := await store.read(SessionId(session)):
        return events
    raise StoreError(f"There is no session {session!r}.")


async def _create(store: Store, session: SessionId, events: Sequence[log.Event]) -> SessionId:
    # A new first id tells this log from any that had the same name, and from a retried append.
    first = replace(events[0], id=new_id())
    written = await store.append(
        session, [first, *events[1:]], after=0, exclusive=True, durable=True
    )
    if written[0].id != first.id:
        raise _exists(session)
    return session


def _exists(session: SessionId) -> StoreError:
    return StoreError(f"Session {session!r} already exists. Choose another id.")
