"""Logs that last as long as the process."""

import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from threading import Lock

from treadle.sessions.effects import children_in
from treadle.sessions.store import (
    Claim,
    Selection,
    SessionInfo,
    Store,
    check_id,
    deleted,
    numbered,
    superseded,
)
from treadle.types.data import SessionId
from treadle.types.events import Event


class MemoryStore(Store):
    claims_expire = False

    def __init__(self) -> None:
        super().__init__()
        self._lock = Lock()
        self._logs: dict[SessionId, list[Event]] = {}
        self._index: dict[SessionId, SessionInfo] = {}
        self._claims: dict[SessionId, Claim] = {}
        self._epoch = 0
        self._uses: OrderedDict[str, deque[float]] = OrderedDict()
        """When each use stops counting. The key that was used longest ago comes first."""

    async def read(self, session: SessionId, after: int = 0) -> list[Event]:
        return self._logs.get(session, [])[max(after, 0) :]

    async def append(
        self,
        session: SessionId,
        events: Sequence[Event],
        *,
        after: int,
        claim: Claim | None = None,
        exclusive: bool = False,
        durable: bool = False,
    ) -> list[Event]:
        with self._lock:
            if claim and self._claims.get(session) != claim:
                raise superseded(session)
            log = self._logs.get(session, [])
            if events and not (log or after):
                check_id(session)
                self._logs[session] = log
            if len(log) < after:
                raise deleted(session)
            log += numbered(events, log[after:], after, exclusive)
            return log[after:]

    async def claim(self, session: SessionId) -> Claim | None:
        with self._lock:
            if session in self._claims:
                return None
            self._epoch += 1
            claim = self._claims[session] = Claim(session, self._epoch)
            return claim

    async def release(self, claim: Claim) -> None:
        with self._lock:
            if self._claims.get(claim.session) == claim:
                del self._claims[claim.session]

    async def sessions(
        self,
        *,
        owner: str | None = None,
        parent: SessionId | None = None,
        waiting: bool = False,
        before: float | None = None,
        limit: int | None = None,
    ) -> list[SessionInfo]:
        with self._lock:
            for session, log in self._logs.items():  # Brought up to date here, off a run's path.
                info = self._index.get(session) or SessionInfo(id=session)
                self._index[session] = info.after(log[info.seq :])
            return Selection(owner, parent, waiting, before, limit).of(self._index.values())

    async def children(self, parent: SessionId) -> list[SessionId]:
        named = children_in(await self.read(parent))
        rows = (SessionInfo(id=id).after(self._logs.get(id, [])[:1]) for id in named)
        return [row.id for row in rows if row.parent == parent]

    async def delete(self, session: SessionId, head: int | None = None) -> bool:
        with self._lock:
            if head is not None and len(self._logs.get(session, ())) > head:
                return False
            self._index.pop(session, None)
            self._logs.pop(session, None)
            return True

    async def take(self, key: str, limit: int, seconds: float) -> float:
        if limit < 1:
            return seconds
        now = time.monotonic()
        with self._lock:
            uses = self._uses.pop(key, deque())
            while self._uses and self._uses[idle := next(iter(self._uses))][-1] <= now:
                del self._uses[idle]
            while uses and uses[0] <= now:
                uses.popleft()
            self._uses[key] = uses
            if len(uses) >= limit:
                return uses[-limit] - now
            uses.append(now + seconds)
            return 0.0
