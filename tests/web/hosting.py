"""Apps on real loopback ports, and a client that folds their event streams."""

import asyncio
import json
import socket
import sys
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from types import SimpleNamespace

import httpx
import uvicorn

from treadle import Agent, ModelAdapter, Principal
from treadle.web import create_app


class Puppet(ModelAdapter):
    """A model that says each piece as the test hands it over. `None` ends a reply."""

    name = "puppet"

    def __init__(self):
        self.pieces = asyncio.Queue()
        self.requests = []

    def say(self, *pieces):
        for piece in pieces:
            self.pieces.put_nowait(piece)

    def reply(self, *pieces):
        self.say(*pieces, None)

    async def stream(self, request):
        self.requests.append(request)
        while (piece := await self.pieces.get()) is not None:
            if isinstance(piece, Exception):
                raise piece
            yield piece


def by_bearer(request):
    """The token is the user's name."""
    name = request.headers.get("authorization", "").removeprefix("Bearer ")
    return Principal(name, ["tools:*"]) if name else None


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self):
        yield


@asynccontextmanager
async def hosted(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = _Server(uvicorn.Config(app, log_config=None, lifespan="off"))
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        await server.startup([listener])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.servers[0].close()
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.gather(*server.server_state.tasks)


@asynccontextmanager
async def sites(model, tools, store):
    """Gives a function that starts an app on a port. Several share one store, as replicas do."""

    async def start(agent=None, **options):
        settings = {"tools": tools, "store": store, "model": model, **(agent or {})}
        served = Agent(instructions="The secret system prompt.", **settings)
        stack.push_async_callback(served.aclose, 0)
        options.setdefault("can_approve", lambda user, request: user.id == request.principal)
        app = create_app(served, authenticate=options.pop("authenticate", by_bearer), **options)
        url = await stack.enter_async_context(hosted(app))
        users = {n: await stack.enter_async_context(User(url, n)) for n in ("alice", "bob", "")}
        return SimpleNamespace(agent=served, app=app, url=url, nobody=users.pop(""), **users)

    async with AsyncExitStack() as stack:
        yield start


@asynccontextmanager
async def serving(*arguments, cwd=None):
    """`treadle serve` in a process of its own. Gives the process and the link that it printed."""
    command = [sys.executable, "-c", "from treadle.cli import main; main()", "serve"]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, *map(str, arguments), cwd=cwd, stdout=pipe, stderr=pipe
    )
    try:
        yield process, (await process.stdout.readline()).decode().strip()
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


class User(httpx.AsyncClient):
    def __init__(self, url, name="alice"):
        headers = {"authorization": f"Bearer {name}"} if name else {}
        super().__init__(base_url=f"{url}/api", headers=headers, timeout=30, verify=False)

    async def start(self, text="Hello", **more):
        response = await self.post("/sessions", json={"text": text, **more})
        assert response.status_code == 200, response.text
        return response.json()["session"]

    @asynccontextmanager
    async def watch(self, session, **options):
        async with self.stream("GET", f"/sessions/{session}/events", **options) as response:
            assert response.status_code == 200
            yield View(response.aiter_lines())

    async def settled(self, session, phase="complete"):
        async with self.watch(session) as view:
            return await view.until(lambda: view.phase == phase)


class View:
    """The fields of the snapshot, as far as the stream has been read."""

    def __init__(self, lines):
        self._lines = lines
        self.received = self.text = self.reasoning = ""
        self.phase, self.resumable, self.output, self.messages = None, False, {}, {}

    @property
    def texts(self):
        return [message.get("text", message.get("result")) for message in self.messages.values()]

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                line = await anext(self._lines)
                self.received += line
                if line.startswith("data: "):
                    self._apply(json.loads(line[6:]))
        return self

    def _apply(self, patch):
        self.messages.update(patch.pop("messages", ()))
        for name in {"text", "reasoning"} & patch.keys():
            patch[name] = _changed(getattr(self, name), patch[name])
        for id, change in patch.get("output", {}).items():
            patch["output"][id] = _changed(self.output.get(id, ""), change)
        vars(self).update(patch)


def _changed(text, change):
    return change.get("set", text + change.get("add", "")) if change else text
