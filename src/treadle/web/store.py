"""A session's current snapshot, kept up to date, for any number of listeners."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from treadle.agent import Agent
from treadle.concurrency.callbacks import tell, without
from treadle.concurrency.tasks import uninterrupted
from treadle.errors import StoreError, TreadleError, logger
from treadle.runtime import Session
from treadle.web.snapshot import Show, Snapshot
from treadle.web.tool_facts import ToolFacts
from treadle.web.transcript import Transcript

_QUIET_SECONDS = 2


class ChatStore:
    """Holds the latest `snapshot` of a session, and tells subscribers when it changes."""

    def __init__(
        self, agent: Agent[Any], show: Show | None = None, error_texts: bool = True
    ) -> None:
        self._transcript_of = partial(Transcript, ToolFacts(agent), show, error_texts)
        self.transcript = self._transcript_of(None)
        self.failure: str | None = None
        """Why the store has stopped following its session."""
        self._agent = agent
        self._snapshot: Snapshot | None = None
        self._listeners: tuple[Callable[[], None], ...] = ()
        self._tasks: list[asyncio.Task[None]] = []
        self._quiet = True

    @property
    def snapshot(self) -> Snapshot:
        """Immutable, and the same object until something changes."""
        if self._snapshot is None:
            self._snapshot = self.transcript.snapshot()
            if self.failure:
                self._snapshot = replace(self._snapshot, phase="error", error=self.failure)
        return self._snapshot

    def subscribe(self, listener: Callable[[], None]) -> Callable[[], None]:
        """Call `listener` after each change, until the function that is returned is called."""
        self._listeners += (listener,)

        def unsubscribe() -> None:
            self._listeners = without(self._listeners, listener)

        return unsubscribe

    async def load(self, session: Session[Any], after: int = 0) -> Snapshot | None:
        """Show a session as it is now. Returns the snapshot that it had at event `after`."""
        await self.aclose()
        await self._agent.start()  # Plugins find some tools only as they start.
        transcript, earlier = self._transcript_of(session.id), None
        for event in await session.events(data=False):
            transcript.add(event)
            if event.seq == after:
                earlier = transcript.snapshot()
            if event.seq % 200 == 0:
                await asyncio.sleep(0)  # A long log must not hold other chats up.
        self.transcript, self.failure = transcript, None
        self._changed()
        return earlier

    def follow(self, session: Session[Any]) -> None:
        """Keep the session that was loaded up to date, until `aclose`."""
        self._tasks = [
            asyncio.create_task(self._take_events(session)),
            asyncio.create_task(self._watch_for_crash(session)),
        ]

    async def aclose(self) -> None:
        """Stop following the session."""
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def _changed(self) -> None:
        self._snapshot, self._quiet = None, False
        tell(self._listeners)

    async def _take_events(self, session: Session[Any]) -> None:
        transcript = self.transcript
        try:
            async with aclosing(session.follow(transcript.state.seq)) as events:
                async for event in events:
                    transcript.add(event)
                    self._changed()
        except Exception as error:
            logger.exception("Session %s can no longer be shown", session.id)
            self.failure = str(error) if isinstance(error, TreadleError) else type(error).__name__
            self._changed()

    async def _watch_for_crash(self, session: Session[Any]) -> None:
        """A crash leaves no event. It shows as work to do, in a session whose claim is free."""
        transcript = self.transcript
        while True:
            self._quiet = True
            await asyncio.sleep(_QUIET_SECONDS)
            if not self._quiet or transcript.state.idle:
                continue
            with suppress(StoreError):
                stalled = await uninterrupted(_is_unclaimed(session))
                if stalled != transcript.stalled:
                    logged = await session.state()
                    if self._quiet and logged.seq == transcript.state.seq:
                        transcript.mark_stalled(stalled)
                        self._changed()


async def _is_unclaimed(session: Session[Any]) -> bool:
    if claim := await session.store.claim(session.id):
        await session.store.release(claim)
    return claim is not None
