"""Breaking into a turn when it is cancelled, from any process."""

import asyncio
from contextlib import suppress

from treadle.concurrency.tasks import Bell
from treadle.errors import StoreError
from treadle.runtime.turn import Turn


class Interrupter:
    """A watcher of the turn's channel. It starts a task only once someone else has appended."""

    __slots__ = ("_bell", "_reader", "_scope", "_turn")

    def __init__(self, turn: Turn, scope: asyncio.Timeout) -> None:
        self._turn = turn
        self._scope: asyncio.Timeout | None = scope
        self._bell: Bell | None = None
        self._reader: asyncio.Task[None] | None = None

    def __call__(self) -> None:
        """On any thread. The turn's own appends get no further than this."""
        log = self._turn.log
        if log.channel.head > log.state.seq or self._is_cancelled():
            self._turn.loop.call_soon_threadsafe(self._look)

    def close(self) -> None:
        self._scope = None
        if self._reader:
            self._reader.cancel()

    def _is_cancelled(self) -> bool:
        progress = self._turn.state.turn
        return progress is not None and progress.stop == "cancelled"

    def _look(self) -> None:
        if self._scope and not self._bell:
            self._bell = Bell()
            self._reader = asyncio.create_task(self._read(self._bell))
        if self._bell:
            self._bell.ring()

    async def _read(self, bell: Bell) -> None:
        while not self._is_cancelled():
            await bell.wait()
            with suppress(StoreError):  # The turn's next append reports it.
                await self._turn.log.refresh()
        if self._scope and not self._scope.expired():
            self._scope.reschedule(0)
