"""A line for a limited number of places, which tasks on any thread or event loop share."""

import asyncio
import heapq
import sys
from concurrent.futures import Future
from itertools import count
from threading import RLock

from treadle.concurrency.threads import fork_aware

next_ticket = count().__next__


def open_files_allowed() -> int:
    """How many files and sockets this process may have open."""
    if sys.platform != "win32":
        import resource

        if (soft := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) != resource.RLIM_INFINITY:
            return soft
    return 8192  # The C runtime's limit on Windows.


class Gate:
    """Lets `limit` tasks in at once. Of those that wait, the lowest ticket is next."""

    check_every: float | None = None
    """Seconds after which a task that is still waiting calls `stalled`."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.forked()
        fork_aware.add(self)

    def forked(self) -> None:
        self.inside = 0
        self._lock = RLock()
        self._line: list[tuple[int, Future[None]]] = []

    async def __aenter__(self) -> None:
        await self.enter(next_ticket())

    async def __aexit__(self, *_: object) -> None:
        self.leave()

    async def enter(self, ticket: int) -> None:
        with self._lock:
            if self.inside + 1 <= self.limit and not self._line:
                self.inside += 1
                return
            place: Future[None] = Future()
            heapq.heappush(self._line, (ticket, place))
            self._admit()
        try:
            admitted = asyncio.wrap_future(place)
            while not (await asyncio.wait([admitted], timeout=self.check_every))[0]:
                self.stalled()
        except BaseException:
            if not place.cancel():  # It had just been let in.
                self.leave()
            raise

    def leave(self) -> None:
        with self._lock:
            self.inside -= 1
            if self._line:
                self._admit()

    def stalled(self) -> None:
        """A subclass may raise `limit` here."""

    def _admit(self) -> None:
        while self._line and self.inside + 1 <= self.limit:
            _, place = heapq.heappop(self._line)
            if place.set_running_or_notify_cancel():
                self.inside += 1
                place.set_result(None)
