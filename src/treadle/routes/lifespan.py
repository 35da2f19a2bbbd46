"""An app's lifespan: the state that it hands to requests, and running it with no server."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI

from treadle.runtime import Host


class Watched:
    """Stands in for an app's lifespan function, and keeps what that yields."""

    def __init__(self, app: FastAPI) -> None:
        self.state: dict[str, Any] = {}
        self.running = False
        self._inner = app.router.lifespan_context

    @asynccontextmanager
    async def __call__(self, app: FastAPI) -> AsyncIterator[Any]:
        self.running = True
        try:
            async with self._inner(app) as state:
                self.state.update(state or {})
                yield state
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
        self._served = app.middleware_stack is not None  # Built by the first ASGI call.

    def setup(self, host: Host) -> None:
        @host.on_start
        async def start() -> None:
            if self._served or self._watched.running:
                return
            started, stop = asyncio.get_running_loop().create_future(), asyncio.Event()
            # One task enters and leaves it, as task groups and cancel scopes demand.
            holder = asyncio.create_task(self._hold(started, stop))

            @host.on_dispose
            async def shut_down() -> None:
                stop.set()
                if started.done():
                    await holder

            await asyncio.wait([started, holder], return_when=asyncio.FIRST_COMPLETED)
            if not started.done():
                await holder

    async def _hold(self, started: asyncio.Future[None], stop: asyncio.Event) -> None:
        async with self._app.router.lifespan_context(self._app):
            started.set_result(None)
            await stop.wait()
