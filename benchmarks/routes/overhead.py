"""CPU that the pipeline adds to a direct in-process request to the same route.

python benchmarks/routes/overhead.py
"""

import asyncio
import json
import tempfile
import time
from statistics import median

from fastapi import Depends, FastAPI, Request
from pydantic import BaseModel

from treadle import Agent, Principal, RateLimit
from treadle.plugins import Audit
from treadle.routes import expose, principal_of, route_tools

ROUNDS, CALLS = 15, 200
ALICE = Principal("alice", ["tools:*"])
app = FastAPI()


class Line(BaseModel):
    sku: str
    cents: int


class Order(BaseModel):
    lines: list[Line]


async def user(request: Request) -> str:
    return principal.id if (principal := principal_of(request)) else request.headers["x-user"]


@app.get("/orders/{id}", dependencies=[Depends(user)])
@expose("orders.show")
async def show(id: int) -> Order:
    return Order(lines=[Line(sku="a", cents=id)])


@app.put("/orders/{id}", dependencies=[Depends(user)])
@expose("orders.replace")
async def replace(id: int, order: Order) -> Order:
    return order


async def direct(method, fields):
    """The least that a caller can do: one ASGI call, with no client library."""
    body, sent = json.dumps(fields).encode() if fields else b"", []

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        sent.append(message)

    headers = [(b"x-user", b"alice"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": method, "path": "/orders/7", "query_string": b""}
    await app(scope | {"headers": headers}, receive, send)
    assert sent[0]["status"] == 200


async def through(agent, name, fields, session):
    result = await agent.call(name, {"id": 7, **fields}, principal=ALICE, session=session)
    assert result.calls[0].outcome == "ok"


async def milliseconds(call):
    began = time.process_time()
    for _ in range(CALLS):
        await call()
    return (time.process_time() - began) / CALLS * 1000


async def compare(label, method, name, lines, store=None):
    fields = {"lines": [{"sku": f"s{i}", "cents": i} for i in range(lines)]} if lines else {}
    async with Agent(
        tools=route_tools(app),
        scopes=["tools:orders.*"],
        policies=[lambda principal, tool, arguments: True],
        rate_limits=[RateLimit(10**6)],
        plugins=[Audit(lambda record: None)],
        store=store,
    ) as agent:
        rounds = [  # In turn, so that a busy machine weighs on both alike.
            (
                await milliseconds(lambda: direct(method, fields)),
                await milliseconds(lambda: through(agent, name, fields, store and "bench")),
            )
            for _ in range(ROUNDS)
        ]
    bare, governed = map(median, zip(*rounds, strict=True))
    print(f"{label:34}{bare:8.3f}{governed:10.3f}{governed - bare:8.3f}")


async def main():
    print(f"{'ms of CPU a call':34}{'direct':>8}{'pipeline':>10}{'added':>8}")
    await compare("GET", "GET", "orders.show", 0)
    await compare("PUT, 3 lines", "PUT", "orders.replace", 3)
    await compare("PUT, 200 lines", "PUT", "orders.replace", 200)
    with tempfile.TemporaryDirectory() as folder:
        await compare(
            "PUT, 3 lines, in a SQLite session", "PUT", "orders.replace", 3, f"{folder}/s.db"
        )


if __name__ == "__main__":
    asyncio.run(main())
