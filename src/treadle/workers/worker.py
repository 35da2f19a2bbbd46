"""Running the sessions that Temporal hands out."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from typing import Any

import temporalio.worker
from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from treadle.agent import Agent
from treadle.concurrency.tasks import uninterrupted
from treadle.errors import ConfigError, SessionBusy, StoreError, logger
from treadle.runtime import UNSHARED, Hopeless, Retries
from treadle.sessions.stores.memory import MemoryStore
from treadle.workers.temporal import Temporal, describe_namespace, task_queue
from treadle.workers.workflow import ACTIVITY, HEARTBEAT_TIMEOUT, SessionWorkflow

_HEARTBEAT = HEARTBEAT_TIMEOUT / 4
_PROBE_SECONDS = 3


class Worker:
    """Runs up to `concurrency` turns at once, for every agent with this name and `dispatcher`."""

    def __init__(self, agent: Agent[Any], *, concurrency: int = 100) -> None:
        if not isinstance(agent.dispatcher, Temporal):
            raise ConfigError(
                "A worker needs Temporal's address. Give --temporal HOST:PORT, set "
                'TREADLE_TEMPORAL, or pass dispatcher=Temporal("HOST:PORT") to the agent.'
            )
        if isinstance(agent.session("any").store, MemoryStore):
            raise ConfigError(UNSHARED)
        if agent.principal:
            raise ConfigError("A worker acts for each session's principal. Pass the agent unbound.")
        if concurrency < 1:
            raise ConfigError(f"A worker's concurrency is 1 or more, not {concurrency}.")
        self.started = asyncio.Event()
        """Set once it has reached the store and Temporal."""
        self._agent = agent
        self._temporal = agent.dispatcher
        self._concurrency = concurrency
        self._client: Client | None = None
        self._draining = asyncio.Event()
        self._retries = Retries(self._draining.is_set)

    async def run(self) -> None:
        """Work until `drain` is called or this is cancelled, and then until each step has ended."""
        await self._agent.available_tools()  # A plugin that cannot start fails here, not in a turn.
        await self._read_store()
        self._client = await self._temporal.connect()
        worker = temporalio.worker.Worker(
            self._client,
            task_queue=task_queue(self._agent.name),
            workflows=[SessionWorkflow],
            activities=[self._activity],
            max_concurrent_activities=self._concurrency,
            max_heartbeat_throttle_interval=_HEARTBEAT,
            # Workflows prefer the worker that has them cached, and it may be dead.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            on_fatal_error=self._on_fatal_error,
        )
        running = asyncio.create_task(worker.run())
        running.add_done_callback(lambda _: self.drain())
        self.started.set()
        try:
            await self._draining.wait()
        finally:
            self.drain()
            await uninterrupted(asyncio.gather(running, worker.shutdown()))

    def drain(self) -> None:
        """Take no more work, and hand each turn on before its next request to the model."""
        self._draining.set()

    async def problem(self) -> str | None:
        """Why it is not ready, in words that name no host."""
        if self._draining.is_set():
            return "The worker is shutting down."
        if not self._client:
            return "The worker is starting."
        part = "The session store"
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._read_store()
                part = "Temporal"
                await describe_namespace(self._client)
                return None
        except (StoreError, RPCError, TimeoutError):
            pass
        return f"{part} is not available."

    async def _read_store(self) -> None:
        await self._agent.session("readiness probe").state()

    async def _on_fatal_error(self, error: BaseException) -> None:
        self.drain()

    @activity.defn(name=ACTIVITY)
    async def _activity(self, session: str) -> bool:
        # Temporal cancels an activity that it has lost sight of, which would log the turn as
        # cancelled. The claim alone says who may write, so the turn goes on while it has that.
        work = asyncio.create_task(self._work(session))
        while not work.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([work], timeout=_HEARTBEAT.total_seconds())
            if not work.done():
                activity.heartbeat()
        if not (error := work.exception()):
            return work.result()
        if hopeless := isinstance(error, Hopeless):
            logger.error("Session %r is left as it is, until it is sent something new", session)
        else:
            logger.error("Session %r could not go on, and is tried again", session, exc_info=error)
        # Temporal keeps what is raised, so it gets the type alone. It is logged already.
        benign = ApplicationErrorCategory.BENIGN
        raise ApplicationError(type(error).__name__, non_retryable=hopeless, category=benign)

    async def _work(self, id: str) -> bool:
        """Whether there is nothing left to do."""
        session, info = self._agent.session(id), activity.info()
        try:
            if info.attempt > 1:
                return await self._retries.work(session, str(info.workflow_run_id))
            done = await session.work(self._draining.is_set)
        except SessionBusy:  # Another writer has it, and may yet die.
            await asyncio.sleep(0 if self._draining.is_set() else 0.5)
            return False
        if not (await session.state()).started:
            logger.warning(
                "Session %r is not in this worker's store. Unless it has just been deleted, its "
                "sender uses another one.",
                id,
            )
        return done
