"""What other sessions must know of a session's side effects, so as not to repeat them."""

import os
import re
from collections.abc import AsyncIterator, Container, Sequence
from hashlib import sha256
from typing import Any

import msgspec

from treadle.errors import ConfigError
from treadle.sessions.fold import fold
from treadle.sessions.log import Log
from treadle.sessions.state import SessionState
from treadle.sessions.store import Store
from treadle.types import events as log
from treadle.types.data import AgentId, CallId, SessionId

RECORDS = SessionId("once-" + "0" * 64)
"""The parent of the small logs that are no conversation. It keeps them out of listings."""
KEPT_AT = "kept at"
"""Names an event in an owner's record, whose data is a path that `erase` removes."""
FORKED = "forked"
"""Names the `PluginEvent` that says that a session has a fork, whose effects may guard it."""
DERIVED = "derived"
"""Names an event whose data is the id of a record that was made from a session."""


def check_session_id(id: object) -> None:
    """Refuse an id that a program may not give to a conversation."""
    if not (isinstance(id, str) and 0 < len(id) <= 256 and id.isprintable()):
        raise ConfigError(f"A session's id is 1 to 256 printable characters, not {id!r:.300}.")
    refuse_record_id(id)


def refuse_record_id(id: str) -> None:
    if id.startswith("once-") and re.fullmatch("once-[0-9a-f]{64}", id):
        raise ConfigError(f"The id {id!r} has the form that Treadle's own records have.")


def child_session(call_id: CallId) -> SessionId:
    """The session of the sub-agent that a call runs."""
    return SessionId(f"sub-{call_id}")


def children_in(events: Sequence[log.Event]) -> list[SessionId]:
    """The sessions that a log's calls may have begun. Those that a fork names are not its own."""
    return sorted({child_session(it.call_id) for it in events if type(it) is log.CallStarted})


def unfinished(state: SessionState) -> list[log.CallStarted]:
    """The calls that are running, or that were when their process stopped."""
    calls = state.turn.open.values() if state.turn else ()
    return [it.started for it in calls if it.started and not it.resolved]


async def with_open_children(own: Log) -> AsyncIterator[Log]:
    """A log, and then those of the sub-agents that its unfinished calls run, at any depth."""
    yield own
    for started in unfinished(own.state):
        child = Log(own.store, child_session(started.call_id))
        if (await child.refresh()).started:
            async for below in with_open_children(child):
                yield below


def guards_of(state: SessionState) -> list[log.UnknownInherited]:
    return [
        log.UnknownInherited(it.started, it.repeatable, it.kind) for it in state.guards.values()
    ]


async def guards_to_inherit(
    store: Store, events: Sequence[log.Event], seen: Container[CallId] = ()
) -> list[log.UnknownInherited]:
    """A log's guards, and one for each effect of the calls that are not `seen`."""
    state = fold(events)
    found = guards_of(state)
    outcomes = {it.call_id: it.outcome for turn in state.turns for it in turn.results}
    open_calls = state.turn.open if state.turn else {}
    for id, started in {it.call_id: it for it in events if type(it) is log.CallStarted}.items():
        if started.read_only or (id in outcomes and id in seen):
            continue
        if outcomes.get(id) == "ok":
            found.append(log.UnknownInherited(started, guard="finished"))
        elif id not in outcomes and not open_calls[id].parked:
            found.append(log.UnknownInherited(started, guard="reworded"))
        found += await guards_to_inherit(store, await store.read(child_session(id)))
    return found


def record_id(*name: Any, owner: str | None = None) -> SessionId:
    return SessionId(f"once-{EffectRecord.digest('record', (owner, *name))}")


def checkpoint_id(session: SessionId) -> SessionId:
    return record_id("checkpoint", session)


async def open_record(
    store: Store, *name: Any, owner: str | None = None, source: str | None = None
) -> Log:
    """A small log beside the sessions, for `PluginEvent`s. `erase` removes those of an `owner`.

    Deleting the session that is its `source` removes it too, and pruning that session does not.
    """
    record = Log(store, record_id(*name, owner=owner))
    if source:
        kept = await open_record(store, KEPT_AT, source)
        await kept.append([log.PluginEvent(DERIVED, record.id)], durable=True)
    await record.refresh()
    started = log.SessionStarted(AgentId(""), owner, RECORDS)
    await record.append_if(lambda state: [] if state.started else [started])
    return record


async def store_identity(store: Store) -> str:
    """A random name that the store keeps in a record, so it is the same however that is reached."""
    return (await open_record(store, "the store's identity")).state.last_id


async def note_kept(
    store: Store, owner: str | None, path: str | os.PathLike[str], *, session: str | None = None
) -> None:
    """Log that a file or a folder holds only this owner's data, so that `erase` removes it.

    With `session`, it is that session's, and goes when that is deleted. Its own log cannot say
    so, since forks copy a log and anyone may write an export.
    """
    path = os.path.abspath(path)
    record = await open_record(store, KEPT_AT, session or path, owner=None if session else owner)
    if not any(
        type(it) is log.PluginEvent and it.data == path for it in await store.read(record.id)
    ):
        await record.append([log.PluginEvent(KEPT_AT, path)], durable=True)


class EffectRecord:
    """The calls that have had, or may have had, the effect that a tool's `once_per` names.

    It is a log of its own, so it outlasts their sessions. It holds a digest and no argument.
    """

    def __init__(self, store: Store, digest: str) -> None:
        self._log = Log(store, SessionId(f"once-{digest}"))

    @staticmethod
    def digest(tool: str, effect_name: Any) -> str:
        return sha256(msgspec.json.encode((tool, effect_name), order="sorted")).hexdigest()

    async def calls(self) -> list[CallId]:
        return _calls(await self._log.refresh())

    async def add(self, call_id: CallId) -> bool:
        """Add a call, unless the record has changed since `calls` read it."""
        state = self._log.state
        if call_id in _calls(state):
            return True
        first = [] if state.started else [log.SessionStarted(AgentId(""), parent=RECORDS)]
        events = [*first, log.PluginEvent("calls", [*_calls(state), call_id])]
        return await self._log.append(events, exclusive=True, durable=True)

    async def remove(self, *call_ids: CallId) -> None:
        """These calls are known to have had no effect."""

        def if_there(state: SessionState) -> list[log.Event]:
            others = [id for id in _calls(state) if id not in call_ids]
            return [] if others == _calls(state) else [log.PluginEvent("calls", others)]

        await self._log.refresh()
        await self._log.append_if(if_there)


def _calls(record: SessionState) -> list[CallId]:
    calls: list[CallId] = record.plugin_data.get("calls", [])
    return calls
