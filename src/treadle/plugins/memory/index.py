"""The search of one principal's sessions. It is kept in memory only, and follows the store."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from treadle.errors import ConfigError, StoreError
from treadle.plugins.kit import RECALL, Ranking, call_maybe_async, passages
from treadle.runtime import Turn
from treadle.sessions import SessionInfo, Store, fold
from treadle.types import Event, InputQueued, Interrupted, Replied, SessionId

Embed = Callable[[list[str]], Any]

_PASSAGE, _BATCH = 1000, 64
_LATEST, _RELIST_SECONDS = 100, 60
"""Of more sessions than this, a search lists only the latest, and all of them this often."""
_ECHOES = (RECALL, "search_memory", "update_memory")
"""The results of these tools only repeat what is kept elsewhere."""


class Scope(NamedTuple):
    """Whose memory it is."""

    store: Store
    agent: str
    owner: str | None

    @classmethod
    def of(cls, turn: Turn) -> "Scope":
        """That of the session's owner, the only principal who can run a turn in it."""
        started = turn.lineage[-1].state.started
        assert started
        return cls(turn.shared_store, started.agent, started.owner)


@dataclass(frozen=True, slots=True)
class Hit:
    """A message, a passage of a long one, or a fact, with the event that it comes from."""

    id: str
    session: SessionId = field(compare=False)  # A fork's copy is the same hit.
    seq: int = field(compare=False)
    at: float
    role: Literal["user", "assistant", "tool", "fact"]
    text: str


class Index:
    """It only grows. Once it finds that a session has been deleted, it begins again."""

    def __init__(self, scope: Scope, embed: Embed | None) -> None:
        self._scope, self._embed = scope, embed
        self._clear()

    def _clear(self) -> None:
        self._ranking, self._relist_at = Ranking[Hit](), 0.0
        self._indexed: dict[SessionId, SessionInfo] = {}

    async def search(self, query: str, limit: int, nearby: bool, without: str = "") -> list[Hit]:
        """Each hit is checked against the store, where another process may have deleted it."""
        if limit < 1 or not query.strip():
            return []
        [vector], (ranking, indexed) = await self._vectors([query]), await self._catch_up()
        found = await call_maybe_async(ranking.search, query, nearby=nearby, vector=vector)
        hits = [hit for hit in found if hit.session != without][:limit]
        for info in {indexed[hit.session] for hit in hits if hit.session in indexed}:
            last = await self._scope.store.read(info.id, info.seq - 1)
            if not last or last[0].at != info.updated_at:
                self._clear()
                return await self.search(query, limit, nearby, without)
        return hits

    async def _catch_up(self) -> tuple[Ranking[Hit], dict[SessionId, SessionInfo]]:
        store, agent, owner = self._scope
        rows = await store.sessions(owner=owner, limit=_LATEST)
        current = len(rows) == _LATEST and self._indexed.get(rows[-1].id) == rows[-1]
        known = [self._indexed.get(it.id, it) for it in rows]
        if not current or time.monotonic() > self._relist_at:
            known, rows = list(self._indexed.values()), await store.sessions(owner=owner)
            self._relist_at = time.monotonic() + _RELIST_SECONDS
        if {(it.id, it.created_at) for it in known} - {(it.id, it.created_at) for it in rows}:
            self._clear()
            return await self._catch_up()
        ranking, indexed = self._ranking, self._indexed
        for info in sorted(rows, key=lambda it: it.created_at):  # An original before its forks.
            if indexed.get(info.id) != info and (info.agent, info.owner) == (agent, owner):
                new = [hit for hit in await self._hits(info) if hit not in ranking]
                vectors = await self._vectors([hit.text for hit in new])
                await call_maybe_async(_add, ranking, new, vectors)
            indexed[info.id] = info
        return ranking, indexed

    async def _hits(self, info: SessionInfo) -> list[Hit]:
        try:
            events = await self._scope.store.read(info.id)
            if events and events[0].at == info.created_at:  # Or its id has a new owner by now.
                return list(await call_maybe_async(_hits_in, info.id, events))
        except (StoreError, LookupError, AssertionError) as error:
            await self._scope.store.sessions(limit=1)  # If the whole store is down, this raises.
            logging.getLogger("treadle").error("Memory passes over session %r: %r", info.id, error)
        return []

    async def _vectors(self, texts: list[str]) -> list[Any]:
        if not self._embed:
            return [None] * len(texts)
        batches = [texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH)]
        vectors = [it for batch in batches for it in await call_maybe_async(self._embed, batch)]
        if len(vectors) != len(texts):
            raise ConfigError(f"Memory: embed gave {len(vectors)} vectors for {len(texts)} texts.")
        return vectors


def _add(ranking: Ranking[Hit], hits: list[Hit], vectors: list[Any]) -> None:
    for hit, vector in zip(hits, vectors, strict=True):
        month = time.strftime("%B %Y", time.gmtime(hit.at))  # A question often says when.
        ranking.add(hit, f"{hit.text} {month}", hit.session, vector)


def _hits_in(session: SessionId, events: list[Event]) -> list[Hit]:
    """What has entered its history, so nothing that a check has blocked or replaced."""
    said: list[tuple[str, Event, Any, str]] = []
    for entry in fold(events).transcript:
        if isinstance(entry, tuple):
            said += [(it.call_id, it, "tool", it.text) for it in entry if it.name not in _ECHOES]
        elif isinstance(entry, InputQueued) and entry.message:
            said.append((entry.id, entry, "user", entry.message.text))
        elif isinstance(entry, Replied | Interrupted):
            text = entry.reply.text if isinstance(entry, Replied) else entry.text
            said.append((entry.id, entry, "assistant", text))
    hits, seq = list[Hit](), 0
    for id, event, role, text in said:
        seq = event.seq or seq  # A seeded result has the number of the message before it.
        hits += [Hit(id, session, seq, event.at, role, it) for it in passages(text, _PASSAGE)]
    return hits
