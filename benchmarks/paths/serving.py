"""Treadle as a server. Requests are plain ASGI calls, so no client or HTTP parser is counted."""

import asyncio
import json
from contextlib import asynccontextmanager

from benchmarks.paths.features import ALICE, agent_for
from benchmarks.paths.workload import FOUND, Job, Plan
from treadle.mcp_server import mcp_app
from treadle.web import create_app

HEADERS = {
    "host": "127.0.0.1",
    "authorization": "Bearer alice",
    "content-type": "application/json",
    "accept": "application/json, text/event-stream",
    "mcp-protocol-version": "2025-11-25",
}


async def request(app, path, body=None, until=None):
    """The response's body. A stream is left once it has sent `until`."""
    chunks, left = [], asyncio.Event()
    inbox = [{"type": "http.request", "body": json.dumps(body).encode() if body else b""}]

    async def receive():
        if inbox:
            return inbox.pop()
        await left.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        assert message.get("status", 200) == 200, message
        chunks.append(message.get("body", b""))
        if until and until in chunks[-1]:
            left.set()

    headers = [(name.encode(), value.encode()) for name, value in HEADERS.items()]
    scope = {"type": "http", "method": "POST" if body else "GET", "scheme": "http", "path": path}
    await app(scope | {"query_string": b"", "headers": headers}, receive, send)
    return b"".join(chunks).decode()


@asynccontextmanager
async def mcp_server(place, size):
    async with agent_for(place, Job(store="sqlite")) as agent:
        app = mcp_app(agent, lambda token: ALICE)
        numbers = iter(range(10**9))

        async def work():
            for _ in range(size):
                call = {"name": "find_0", "arguments": {"query": f"order {next(numbers)}"}}
                body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
                assert FOUND in await request(app, "/mcp", body)

        yield work


@asynccontextmanager
async def web(place, size):
    """A message from the page, and its stream of events up to the rendered answer."""
    plan = Plan(steps=1, answer=size)
    async with agent_for(place, Job(store="sqlite")) as agent:
        app = create_app(agent, authenticate=lambda request: ALICE)

        async def work():
            made = json.loads(await request(app, "/api/sessions", {"text": plan.prompt}))
            path = f"/api/sessions/{made['session']}/events"
            events = await request(app, path, until=b'"phase":"complete"')
            assert json.dumps(plan.text, ensure_ascii=False) in events

        yield work
