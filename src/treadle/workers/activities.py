"""Running the sessions that Temporal hands out."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

from treadle.agent import Agent
from treadle.errors import SessionBusy, logger
from treadle.runtime import Hopeless, Retries
from treadle.types.events import NO_TIME_OUT
from treadle.workers.temporal import task_queue
from treadle.workers.workflow import ACTIVITY, HEARTBEAT_TIMEOUT, SessionWorkflow

_HEARTBEAT = HEARTBEAT_TIMEOUT / 4


class Activities:
    def __init__(self, agent: Agent[Any], concurrency: int, draining: asyncio.Event) -> None:
        self._agent, self._concurrency, self._draining = agent, concurrency, draining
        self._room = asyncio.Semaphore(concurrency)  # All of the queues share it.
        self._retries = Retries(draining.is_set)

    async def serve(self, client: Client, route: str) -> None:
        """Take a queue's work until the worker drains."""
        worker = Worker(
            client,
            task_queue=task_queue(route),
            workflows=[SessionWorkflow],
            activities=[self._activity],
            max_concurrent_activities=self._concurrency,
            max_heartbeat_throttle_interval=_HEARTBEAT,
            # Workflows prefer the worker that has them cached, and it may be dead.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            on_fatal_error=self._on_fatal_error,
        )
        running = asyncio.create_task(worker.run())
        running.add_done_callback(lambda _: self._draining.set())
        await self._draining.wait()
        await asyncio.gather(running, worker.shutdown())

    async def _on_fatal_error(self, error: BaseException) -> None:
        self._draining.set()

    @activity.defn(name=ACTIVITY)
    async def _activity(self, session: str) -> Any:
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

    async def _work(self, id: str) -> bool | float:
        """Whether there is nothing left to do, or else the seconds until there is."""
        session, info = self._agent.session(id), activity.info()
        try:
            async with self._room:
                if info.attempt > 1:
                    done = await self._retries.work(session, str(info.workflow_run_id))
                else:
                    done = await session.work(self._draining.is_set)
        except SessionBusy:  # Another writer has it, and may yet die.
            await asyncio.sleep(0 if self._draining.is_set() else 0.5)
            return False
        if not (state := await session.state()).started:
            logger.warning(
                "Session %r is not in this worker's store. Unless it has just been deleted, its "
                "sender uses another one.",
                id,
            )
        if done and state.due is not None and state.due < time.time() + NO_TIME_OUT:
            return max(state.due - time.time(), 0.0)
        return done
