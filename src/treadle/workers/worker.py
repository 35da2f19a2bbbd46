"""A worker's life: starting, being ready, and draining."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from treadle.agent import Agent
from treadle.concurrency.tasks import uninterrupted
from treadle.errors import ConfigError
from treadle.runtime import UNSHARED
from treadle.sessions.stores.memory import MemoryStore

_PROBE_SECONDS = 3


class Worker:
    """Runs up to `concurrency` turns at once, for every agent with this name and store.

    With Temporal as the agent's `dispatcher`, it runs them all. With none, it runs those that
    are due, or that a crash has left, and closes the agent when it ends.
    """

    def __init__(self, agent: Agent[Any], *, concurrency: int = 100) -> None:
        if isinstance(agent.session("any").store, MemoryStore):
            raise ConfigError(UNSHARED)
        if agent.principal:
            raise ConfigError("A worker acts for each session's principal. Pass the agent unbound.")
        if concurrency < 1:
            raise ConfigError(f"A worker's concurrency is 1 or more, not {concurrency}.")
        self.started = asyncio.Event()
        """Set once it has reached the store, and Temporal if it uses that."""
        self._agent = agent
        self._concurrency = concurrency
        self._draining = asyncio.Event()
        self._check_temporal: Callable[[], Awaitable[None]] | None = None

    async def run(self) -> None:
        """Work until `drain` is called or this is cancelled, and then until each step has ended."""
        agent = self._agent
        await agent.available_tools()  # A plugin that cannot start fails here, not in a turn.
        await self._read_store()
        ended = await self._serve_temporal() if agent.dispatcher else None
        # With Temporal, this finds what a sender has saved and could not hand over.
        agent.keep_waking(concurrency=self._concurrency)
        self.started.set()
        try:
            await self._draining.wait()
        finally:
            self.drain()
            await uninterrupted(ended or agent.aclose(grace=math.inf))

    async def _serve_temporal(self) -> Awaitable[object]:
        from treadle.workers.activities import Activities
        from treadle.workers.temporal import Temporal, describe_namespace

        agent = self._agent
        if not isinstance(temporal := agent.dispatcher, Temporal):
            raise ConfigError("A worker's agent has Temporal as its `dispatcher`, or has none.")
        # What is dispatched with no store, as by a user's wrapper, comes by the name alone.
        routes = agent.name, await temporal.route(agent.name, agent.open_store)
        client = await temporal.connect()
        self._check_temporal = partial(describe_namespace, client)
        activities = Activities(agent, self._concurrency, self._draining)
        return asyncio.gather(*(activities.serve(client, route) for route in routes))

    def drain(self) -> None:
        """Take no more work, and hand each turn on before its next request to the model."""
        self._draining.set()

    async def problem(self) -> str | None:
        """Why it is not ready, in words that name no host."""
        if self._draining.is_set():
            return "The worker is shutting down."
        if not self.started.is_set():
            return "The worker is starting."
        part = "The session store"
        with suppress(Exception):
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._read_store()
                part = "Temporal"
                if self._check_temporal:
                    await self._check_temporal()
                return None
        return f"{part} is not available."

    async def _read_store(self) -> None:
        await self._agent.session("readiness probe").state()
