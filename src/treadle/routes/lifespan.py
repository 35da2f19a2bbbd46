"""An app's lifespan: the state that it hands to requests, and running it with no server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI

from treadle.runtime import Host

_SHUTDOWN_SECONDS = 30


class Watched:
    """Stands in for an app's lifespan function, and keeps what that yields."""

    def __init__(self, app: FastAPI) -> None:
        self.state: dict[str, Any] = {}
        self.running = app.middleware_stack is not None  # Then a server got here first.
        self.own_run: _Run | None = None
        self.background: set[asyncio.Task[None]] = set()
        """Requests in hand. One that has been answered may still have work to do."""
        self._inner = app.router.lifespan_context

    @asynccontextmanager
    async def __call__(self, app: FastAPI) -> AsyncIterator[Any]:
        self.running, loop = True, asyncio.get_running_loop()
        try:
            async with self._inner(app) as state:
                self.state.update(state or {})
                yield state
                if tasks := [task for task in tuple(self.background) if task.get_loop() is loop]:
                    await asyncio.wait(tasks, timeout=_SHUTDOWN_SECONDS)
        finally:
            self.running = False
            self.state.clear()


def watch_lifespan(app: FastAPI) -> Watched:
    if not hasattr(app.state, "treadle_lifespan"):
        app.state.treadle_lifespan = app.router.lifespan_context = Watched(app)
    watched: Watched = app.state.treadle_lifespan
    return watched


class Lifespan:
    """A plugin that starts an app before the agent's first turn, unless a server has done so."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._watched = watch_lifespan(app)

    def setup(self, host: Host) -> None:
        @host.on_start
        async def start() -> None:
            run = self._watched.own_run
            if not run or run.task.done():
                if self._watched.running:
                    return
                run = self._watched.own_run = _Run(self._app)
            host.on_dispose(run.leave)
            await run.join()


class _Run:
    """A lifespan that lasts until the last agent that needs it has closed."""

    def __init__(self, app: FastAPI) -> None:
        self._agents = 0
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stop = asyncio.Event()
        # One task enters and leaves it, as task groups and cancel scopes demand.
        self.task = asyncio.create_task(self._hold(app))

    async def join(self) -> None:
        self._agents += 1
        await asyncio.wait([self._started, self.task], return_when=asyncio.FIRST_COMPLETED)
        if not self._started.done():
            await self.task  # Raises what kept it from starting.

    async def leave(self) -> None:
        self._agents -= 1
        if not self._agents:
            self._stop.set()
            if self._started.done():
                await self.task

    async def _hold(self, app: FastAPI) -> None:
        async with app.router.lifespan_context(app):
            self._started.set_result(None)
            await self._stop.wait()
