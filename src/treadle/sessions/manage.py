"""Whole sessions: fork, export, import, delete, and what waits for a person in them."""

import os
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

import msgspec
from msgspec.structs import replace

from treadle.concurrency.threads import in_thread
from treadle.errors import ConfigError, SessionBusy, StoreError, logger
from treadle.sessions import effects
from treadle.sessions.fold import fold
from treadle.sessions.log import Log
from treadle.sessions.state import SessionState
from treadle.sessions.store import Selection, SessionInfo, Store
from treadle.types import events as log
from treadle.types.data import CallId, SessionId, encodable, new_id
from treadle.types.messages import Text

Claims = dict[str, Any] | None
_NOT_FORKED = (log.InputResent, log.InputScheduled, log.DueNoted)


class Witness(Protocol):
    async def before_deletion(self, store: Store, session: SessionId, by: str) -> None: ...


witnesses: WeakSet[Witness] = WeakSet()
"""This process's agents, which audit the requests that go with a deleted session."""


class _Open(NamedTuple):
    """What a session has open."""

    pending: list[log.Pending]
    unknown: list[log.CallStarted]
    unfinished: bool
    claims: dict[str, Any]
    """Those of the principal of its last turn."""

    @classmethod
    def of(cls, state: SessionState) -> "_Open":
        principal = state.turns[-1].input.principal if state.turns else None
        unknown, unfinished = list(state.unknown.values()), bool(effects.unfinished(state))
        return cls(state.pending, unknown, unfinished, principal.claims if principal else {})


_listed: WeakKeyDictionary[Store, dict[Selection, dict[SessionInfo, _Open]]] = WeakKeyDictionary()
"""What each listing found last, so that only the logs which have changed since are read."""
_erasers: WeakKeyDictionary[Store, set[Callable[[str], Awaitable[object]]]] = WeakKeyDictionary()


async def fork_session(
    store: Store, session: str, *, turns: int | None = None, id: str | None = None
) -> SessionId:
    """Copy a session's first `turns` turns, or all; a negative number counts from the end."""
    events = await _existing(store, session)
    starts = [event.seq for event in events if type(event) is log.TurnStarted]
    if turns is not None and abs(turns) > len(starts):
        raise StoreError(f"Session {session!r} has {len(starts)} turns, not {abs(turns)}.")
    whole = turns is None or turns == len(starts)
    kept = events if whole else events[: starts[turns or 0] - 1]
    # Leaving a turn out does not undo what it did.
    seen = {it.call_id for it in kept if type(it) is log.CallStarted}
    guards = await effects.guards_to_inherit(store, events, seen)
    effects.check_session_id(id := id or new_id())
    copy = await _create(store, SessionId(id), [*_forked(SessionId(session), kept), *guards])
    if not any(type(it) is log.PluginEvent and it.name == effects.FORKED for it in events):
        note = log.PluginEvent(effects.FORKED, True, at=events[-1].at)  # It stays put in listings.
        await store.append(SessionId(session), [note], after=len(events), durable=True)
    return copy


async def open_forks(store: Store, state: SessionState) -> Log:
    """The record of an owner's forks. Its data gives the session from which each one's line comes.

    So a line holds together whichever of its sessions are deleted.
    """
    assert state.started
    record = await effects.open_record(store, effects.FORKED, owner=(owner := state.started.owner))
    if state.has_format_1 and "" not in record.state.plugin_data:  # That format had no such record.
        own = [it for it in await store.sessions(owner=owner) if it.owner == owner]
        for info in sorted(own, key=lambda it: it.created_at):
            async with costing_only(store, info.id):
                await _note_fork(record, info.id, await store.event(info.id, 1))
        await record.append([log.PluginEvent("", "")])
    return record


async def _note_fork(forks: Log, session: SessionId, first: log.Event | None) -> None:
    if type(first) is log.SessionStarted and (original := first.forked_from):
        line = forks.state.plugin_data.get(original, original)
        await forks.append([log.PluginEvent(session, line)], durable=True)


def _forked(original: SessionId, events: Sequence[log.Event]) -> list[log.Event]:
    """A copy with nothing left to run, since whatever is open goes on in the original."""
    state = fold(events)
    assert state.started
    copy: list[log.Event] = [
        log.SessionStarted(state.started.agent, state.started.owner, forked_from=original),
        *(it for it in events[1:] if it.id not in state.queue and type(it) not in _NOT_FORKED),
    ]
    if state.turn:
        text = Text("The conversation was forked before this call had a result.")
        for call in state.turn.open.values():
            outcome: log.Outcome = "unknown" if call.started else "not_run"
            copy.append(log.CallFinished(call.id, call.call.name, outcome, (text,)))
        copy.append(log.TurnEnded("cancelled"))
    copy += [log.CancelAsked(id, "the fork") for id in state.kept]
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
    for session, events in logs.items():
        effects.refuse_record_id(session)
        await _record_effects(store, events)
    if id and id != export.session:
        effects.check_session_id(id)
        return await _create(store, SessionId(id), _forked(export.session, logs[export.session]))
    if await store.read(export.session):
        raise _exists(export.session)
    for session, events in logs.items():  # Children first, so that no parent lacks its own.
        if session == export.session or not await store.read(session):
            await _create(store, session, events)
    return export.session


async def _record_effects(store: Store, events: Sequence[log.Event]) -> None:
    """What `once_per` named in another store is not to be repeated in this one."""
    for guard in await effects.guards_to_inherit(store, events):
        if guard.started.effect:
            record = effects.EffectRecord(store, guard.started.effect)
            await record.calls()
            while not await record.add(guard.started.call_id):
                pass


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


async def delete_session(store: Store, session: str, *, by: str = "program") -> None:
    """Remove a session and those of its sub-agents. One that is running is refused.

    The audit trail says that its open requests were withdrawn `by` this name.
    """
    async with _claimed(store, SessionId(session)):
        for witness in list(witnesses):
            await witness.before_deletion(store, SessionId(session), encodable(by))
        await _delete(store, SessionId(session))


async def erase(store: Store, owner: str) -> list[SessionId]:
    """Remove all that is kept of one principal, and return the sessions that they had.

    That is those sessions with their sub-agents', and whatever plugins keep for that owner.
    If a turn of theirs is running, it raises `SessionBusy`. Cancel that, and erase again.
    """
    if not (isinstance(owner, str) and owner):
        raise ConfigError(f"`owner` is a principal's id, not {owner!r:.80}.")
    sessions = [info.id for info in await store.sessions(owner=owner)]
    for session in sessions:
        await delete_session(store, session)
    for remove in list(_erasers.get(store, ())):
        await remove(owner)
    for record in await store.sessions(owner=owner, parent=effects.RECORDS):
        await _delete_record(store, record.id)
    return sessions


def on_erase(store: Store, remove: Callable[[str], Awaitable[object]]) -> None:
    """Have `erase` on this very object give its owner to `remove`, for data that has no path."""
    _erasers.setdefault(store, set()).add(remove)


async def _delete_record(store: Store, record: SessionId, *, pruning: bool = False) -> None:
    """Remove the paths and, unless `pruning`, the records that a record names, and then itself."""
    for event in (events := await store.read(record)):
        if type(event) is log.PluginEvent and event.name == effects.KEPT_AT:
            await in_thread(partial(remove_tree, Path(event.data)))
        elif type(event) is log.PluginEvent and event.name == effects.DERIVED and not pruning:
            await store.delete(event.data, None)
    if events:
        await store.delete(record, None)


def remove_tree(folder: Path) -> None:
    """Remove a file, or a folder that may hold read-only ones, as Go's cache is."""
    if not folder.is_dir() or folder.is_symlink():
        return folder.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    for parent, folders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    if folder.exists():
        shutil.rmtree(folder)


async def delete_idle_sessions(store: Store, seconds: float) -> list[SessionId]:
    """Remove sessions with no event for this long.

    It spares those that run, wait, are damaged, or have a scheduled message or unsettled call.
    """
    if not seconds >= 0:
        raise ConfigError(f"`seconds` is an age of zero or more, not {seconds}.")
    deleted, cutoff = [], time.time() - seconds
    old = await store.sessions(before=cutoff)
    to_read = {info.id for info in await store.select(Selection(before=cutoff, unsettled=True))}
    for info in old:
        if info.created_at >= cutoff:  # A new fork, whose copied events keep their times.
            continue
        async with costing_only(store, info.id):
            if info.id in to_read and await _is_needed(store, info):
                continue
            async with _claimed(store, info.id):
                last = await store.read(info.id, info.seq - 1)
                as_listed = [event.at for event in last] == [info.updated_at]
                if as_listed and await _delete(store, info.id, info.seq):
                    deleted.append(info.id)
    return deleted


async def _is_needed(store: Store, info: SessionInfo) -> bool:
    state = await Log(store, info.id, skim=True).refresh()
    waits = state.timed or (state.turn and (state.turn.keyed or state.turn.waits))
    return bool(waits or await _unsettled_in(store, info, _Open.of(state)))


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
    if (deleted := await store.delete(session, head)) or head is None:
        await _delete_record(store, effects.record_id(effects.KEPT_AT, session), pruning=bool(head))
    return deleted


async def pending_requests(
    store: Store, *, owner: str | None = None, agent: str | None = None, claims: Claims = None
) -> list[log.Pending]:
    """The open requests of all sessions, or of principals who have these `claims`, oldest first."""
    listed = await _open_in(store, Selection(owner, agent=agent, waiting=True), claims)
    found = (it for _, known in listed for it in known.pending if it.expires_at > time.time())
    return sorted(found, key=lambda it: it.asked_at)


async def unsettled_calls(
    store: Store,
    *,
    owner: str | None = None,
    agent: str | None = None,
    claims: Claims = None,
    prefix: str = "",
) -> list[tuple[SessionInfo, log.CallStarted]]:
    """The calls that may have had their effect, in sessions with that `prefix`, oldest first."""
    found, wanted = [], Selection(owner, agent=agent, unsettled=True)
    for info, known in await _open_in(store, wanted, claims, prefix):
        async with costing_only(store, info.id):
            found += [(info, started) for started in await _unsettled_in(store, info, known)]
    return sorted(found, key=lambda it: it[1].at)


async def _unsettled_in(store: Store, info: SessionInfo, known: _Open) -> list[log.CallStarted]:
    """Its unknown outcomes and, if nobody is running it, the calls that a crash has cut short."""
    if not (known.unfinished and (claim := await store.claim(info.id))):
        return known.unknown
    await store.release(claim)
    found: dict[CallId, log.CallStarted] = {}
    own, logs = Log(store, info.id), set()
    if (await own.refresh()).seq != info.seq:
        return list(own.state.unknown.values())  # Its writer was alive a moment ago.
    async for each in effects.with_open_children(own):
        found |= each.state.unknown
        logs.add(each.id)
        for started in effects.unfinished(each.state):
            if not (started.read_only or each.state.turns[-1].open[started.call_id].parked):
                found[started.call_id] = started
    # The call of a sub-agent is not in doubt itself, since its log says what it did.
    return [started for id, started in found.items() if effects.child_session(id) not in logs]


async def _open_in(
    store: Store, wanted: Selection, claims: Claims, prefix: str = ""
) -> list[tuple[SessionInfo, _Open]]:
    listings = _listed.setdefault(store, {})
    known, found = listings.get(wanted, {}), {}
    for info in await store.select(wanted):
        async with costing_only(store, info.id):
            if not info.id.startswith(prefix):
                continue
            found[info] = known.get(info) or _Open.of(
                await Log(store, info.id, skim=True).refresh()
            )
    listings[wanted] = found
    if not found:
        del listings[wanted]
    return [(info, it) for info, it in found.items() if (claims or {}).items() <= it.claims.items()]


@asynccontextmanager
async def costing_only(store: Store, session: SessionId) -> AsyncIterator[None]:
    """A log that is busy or damaged does not stop the work on all the others."""
    try:
        yield
    except SessionBusy:
        pass
    except StoreError as error:
        await store.sessions(limit=1)  # If the whole store is out of reach, this raises too.
        logger.error("Session %r is passed over: %s", session, error)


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
    if type(first) is log.SessionStarted and first.forked_from:
        await _note_fork(await open_forks(store, fold(written)), session, first)
    return session


def _exists(session: SessionId) -> StoreError:
    return StoreError(f"Session {session!r} already exists. Choose another id.")
