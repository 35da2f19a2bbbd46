"""The store of a process that crashes at a chosen append."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from treadle.errors import StoreError
from treadle.sessions.stores.codec import encode
from treadle.sessions.stores.memory import MemoryStore
from treadle.types import Event, SessionId
from treadle.types.events import LogEvent


class Crash(BaseException):
    """No `except Exception` sees it, as none would see a kill."""


class Boundary(NamedTuple):
    append: int
    """Counted from 1, over all sessions."""
    written: bool


class CrashingStore(MemoryStore):
    def __init__(self, boundary: Boundary | None = None) -> None:
        super().__init__()
        self.appends = 0
        self.dead = False
        self.crashed_at = ""
        """The boundary at which it crashed, in words."""
        self._boundary = boundary

    @property
    def events(self) -> list[Event]:
        return [event for log in self._logs.values() for event in log]

    def restarted(self) -> "CrashingStore":
        """What the next process finds: the logs as a disk gives them back, and no claim."""
        store, decode = CrashingStore(), msgspec.json.Decoder(LogEvent).decode
        store._logs = {id: [decode(encode(it)) for it in log] for id, log in self._logs.items()}
        return store

    async def read(self, session: SessionId, after: int = 0) -> list[Event]:
        if self.dead:
            raise StoreError("The crash test has stopped this process.")
        return await super().read(session, after)

    async def append(
        self, session: SessionId, events: Sequence[Event], **options: Any
    ) -> list[Event]:
        if self.dead:
            raise Crash
        self.appends += 1
        self._reach(Boundary(self.appends, False), events)
        news = await super().append(session, events, **options)
        self._reach(Boundary(self.appends, True), events)
        return news

    def _reach(self, boundary: Boundary, events: Sequence[Event]) -> None:
        if boundary == self._boundary:
            event, when = events[0], "after" if boundary.written else "before"
            what = f"{type(event).__name__} {getattr(event, 'name', '')}".strip()
            self.dead, self.crashed_at = True, f"{when} append {boundary.append} ({what})"
            raise Crash
