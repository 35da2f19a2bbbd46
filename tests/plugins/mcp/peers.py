"""Ways to start the faulty server, and to look at what came of a call."""

import asyncio
import json
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from aiohttp import web

from tests.plugins.mcp import faulty
from tests.support.waiting import until


class Journal:
    def __init__(self, path):
        self.path = str(path)
        path.touch()

    def __call__(self):
        return Path(self.path).read_text().split()

    def stdio(self, **options):
        arguments = ["-S", faulty.__file__, json.dumps({"journal": self.path, **options})]
        return {"command": sys.executable, "args": arguments}


class Site:
    """The faulty server over HTTP. `fault` is a function from a call's request to a response."""

    def __init__(self, journal):
        self.server = faulty.Faulty(journal.path)
        self.sessions = set()
        self.requests = []
        self.fault = self.gate = None
        self.unknown_session = 404
        self.port = 0

    async def start(self, ssl=None):
        server = web.Server(self.handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=ssl).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http{'s' * bool(ssl)}://127.0.0.1:{self.port}/mcp"

    async def stop(self):
        await self._runner.cleanup()

    async def handle(self, request):
        self.requests.append(request)
        if self.gate:
            return self.gate(request)
        if request.method != "POST":
            self.sessions.discard(request.method == "DELETE" and request.headers["mcp-session-id"])
            return web.Response(status=405)
        body, headers = await request.json(), {}
        if body["method"] == "initialize":
            headers["mcp-session-id"] = f"session-{len(self.requests)}"
            self.sessions.add(headers["mcp-session-id"])
        elif request.headers.get("mcp-session-id") not in self.sessions:
            return web.Response(status=self.unknown_session)
        messages = self.server.answer(body)
        if body["method"] == "tools/call" and self.fault:
            fault, self.fault = self.fault, None
            return fault(request)
        if "id" not in body:
            return web.Response(status=202)
        if not messages:
            await asyncio.Event().wait()
        if len(messages) == 1 and body.get("params", {}).get("arguments", {}).get("sse") is None:
            return web.json_response(messages[0], headers=headers)
        events = "".join(f"data: {json.dumps(message)}\n\n" for message in messages)
        return web.Response(text=events, content_type="text/event-stream")


async def call(agent, name, **arguments):
    return (await agent.call(name, arguments)).calls[0]


async def names(agent):
    return [tool.name for tool in await agent.available_tools() if "." in tool.name]


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


@asynccontextmanager
async def serving(app, port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=0.1, ws="none")
        server = uvicorn.Server(config)
        task = asyncio.create_task(server.serve([listener]))
        await until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task
