"""Where an agent has no store: the logs of those calls that a retry could still repeat."""

import time
from collections import Counter
from contextlib import suppress
from heapq import heappop, heappush

from treadle.errors import SessionBusy
from treadle.sessions import delete_session
from treadle.sessions.stores.memory import MemoryStore


class Memory:
    def __init__(self) -> None:
        self._store = MemoryStore()
        self._holders: Counter[str] = Counter()
        self._releases: list[tuple[float, str]] = []

    async def hold(self, key: str) -> MemoryStore:
        """Keep a log, and first forget those that all their holders have released."""
        while self._releases and self._releases[0][0] <= time.monotonic():
            _, released = heappop(self._releases)
            self._holders[released] -= 1
            if not self._holders[released]:
                del self._holders[released]
                with suppress(SessionBusy):
                    await delete_session(self._store, released)
        self._holders[key] += 1
        return self._store

    def release(self, key: str, after: float) -> None:
        heappush(self._releases, (time.monotonic() + after, key))
