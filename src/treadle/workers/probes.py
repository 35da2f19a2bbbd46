"""A worker's health and readiness endpoints."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from treadle.errors import ConfigError
from treadle.workers.worker import Worker


@asynccontextmanager
async def serve_probes(worker: Worker, port: int, host: str = "127.0.0.1") -> AsyncIterator[int]:
    """Serve `/healthz` and `/readyz`, as the web app does. Gives the port, which 0 leaves open."""

    async def health(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def readiness(request: web.Request) -> web.Response:
        if problem := await worker.problem():
            return web.json_response({"error": problem}, status=503)
        return web.json_response({"status": "ready"})

    app = web.Application()
    app.add_routes([web.get("/healthz", health), web.get("/readyz", readiness)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except (OSError, OverflowError) as error:
            raise ConfigError(
                f"The probes cannot be served on {host}, port {port}: {error}. Choose another."
            ) from error
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
