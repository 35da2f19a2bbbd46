"""Where an agent has no store: the logs of those calls that a retry could still repeat."""

import asyncio
from collections import Counter, defaultdict

from treadle.sessions.stores.memory import MemoryStore


class Memory:
    def __init__(self) -> None:
        self._stores: defaultdict[str, MemoryStore] = defaultdict(MemoryStore)
        self._holders: Counter[str] = Counter()
        self.in_doubt: dict[str, MemoryStore] = {}
        """The logs that have had an unknown outcome."""

    def hold(self, key: str) -> MemoryStore:
        self._holders[key] += 1
        return self._stores[key]

    def release(self, key: str, after: float = 0) -> None:
        """A log is forgotten once all who held it have released it."""
        if after:
            asyncio.get_running_loop().call_later(after, self.release, key)
            return
        self._holders[key] -= 1
        if not self._holders[key]:
            del self._holders[key], self._stores[key]
            self.in_doubt.pop(key, None)
