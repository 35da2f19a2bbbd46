"""What a request costs once a store holds 100 times as much.

    python -m benchmarks.growth [--store sqlite|jsonl|postgres] [--sessions N] [--only NAME ...]

Each figure is this process's CPU time: the median of tries that alternate between the small
store and the large one. PostgreSQL is started on loopback, and its own CPU is not counted.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
import tracemalloc
from contextlib import AsyncExitStack, ExitStack
from itertools import count

import httpx

from benchmarks.paths.logs import copies
from treadle import Agent, Image, ModelAdapter, Principal, open_store, tool
from treadle.types import events as log
from treadle.types.messages import media_in
from treadle.web import create_app

ANN = Principal("ann")


class Model(ModelAdapter):
    sent = 0

    async def stream(self, request):
        self.sent = sum(len(it.data) for message in request.messages for it in media_in(message))
        yield "A reply of a usual length. " * 8


@tool(approval=True)
def refund(order: int) -> str:
    return "Refunded."


def agent_on(store):
    return Agent(Model(), name="desk", tools=[refund], store=store).bind(ANN)


def browser(store):
    app = create_app(Agent(Model(), name="desk", store=store), authenticate=lambda _: ANN)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")


def picture(size):
    return Image(b"\x89PNG\r\n\x1a\n" + os.urandom(size))


async def many_sessions(store, size):
    """One finished session every 10 s, of 4 agents and 25 users, and 10 that wait for Ann."""
    agent, start = agent_on(store), time.time() - size * 10

    def finished(n):
        name, at = ("desk", "a", "b", "c")[n % 4], start + n * 10
        first = log.SessionStarted(name, f"user{n % 25}" if n % 25 else "ann", at=at)
        turn = log.InputQueued(id="in"), log.TurnStarted("in"), log.TurnEnded("completed", at=at)
        return store.append(f"s{n}", [first, *turn], after=0)

    for batch in range(0, size, 200):
        await asyncio.gather(*map(finished, range(batch, batch + 200)))
    for n in range(10):
        await agent.session(f"waits{n}").call("refund", {"order": n})
    everyone, client = Agent(Model(), name="desk", store=store), browser(store)
    middle = f"{start + size * 5}_s"
    return {
        "an agent's sessions": lambda: everyone.sessions(limit=20),
        "a user's sessions": lambda: agent.sessions(limit=20),
        "a page from the middle": lambda: everyone.sessions(limit=20, after=middle),
        "open requests": agent.pending,
        "unsettled calls": everyone.unsettled,
        "the sidebar": lambda: fetch(client, "/api/sessions?limit=20"),
    }


async def fetch(client, path):
    return (await client.get(path)).raise_for_status()


async def long_session(store, size):
    """A picture and then `size` events. History is compacted after every 200 messages."""
    session = agent_on(store).session("long")
    await session.run(["Look", picture(100_000)])
    client = browser(store)
    (file,) = (await fetch(client, "/api/sessions/long/messages")).json()["messages"][0][
        "attachments"
    ]
    seq = (await session.state()).seq
    await session.run("A question of a usual length. " * 3)
    turn, events = await session.events(seq), []
    for number, copy in enumerate(copies(turn, size // len(turn)), 1):
        events += copy
        if number % 100 == 50:
            events.append(log.Compacted(drop=100 if number == 50 else 201, summary="Notes. " * 200))
    await store.append("long", events, after=seq + len(turn))

    async def next_message():
        async with agent_on(store) as stranger:
            await stranger.run("And then?", session="long")

    return {
        "a download": lambda: fetch(client, f"/api/sessions/long/attachments/{file['id']}"),
        "the next message, by a new agent": next_message,
    }


async def compare(fill, stores, size, tries):
    sides = [await fill(stores[0], size // 100), await fill(stores[1], size)]
    for name in sides[0]:
        times = [[], []]
        for _ in range(tries + 1):  # The first only warms up.
            for side, taken in zip(sides, times, strict=True):
                began = time.process_time()
                await side[name]()
                taken.append((time.process_time() - began) * 1000)
        small, large = (statistics.median(taken[1:]) for taken in times)
        print(f"| {name} | {small:.2f} ms | {large:.2f} ms | {large / small:.1f} |")


async def heavy_session(store):
    """A hundred messages, each with an image of 5 MB, and then one more by a new agent."""
    for _ in range(100):
        await agent_on(store).run(["Look", picture(5_000_000)], session="heavy")
    model = Model()
    session = Agent(model, name="desk", store=store).session("heavy")
    tracemalloc.start()
    for name, work in (("opening", session.state), ("a message", lambda: session.run("And?"))):
        began = time.process_time()
        await work()
        taken, peak = time.process_time() - began, tracemalloc.get_traced_memory()[1]
        print(f"500 MB of images, {name}: {taken * 1000:.0f} ms, {peak / 1e6:.1f} MB at the peak")
    tracemalloc.stop()
    print(f"The request held {model.sent / 1e6:.0f} MB of them.")


async def main(places, options):
    async with AsyncExitStack() as stack:

        def new():
            stack.push_async_callback((store := open_store(next(places))).aclose)
            return store

        if "listings" in options.only:
            await compare(many_sessions, (new(), new()), options.sessions, options.tries)
        if "long" in options.only:
            await compare(long_session, (new(), new()), 100_000, options.tries)
        if "images" in options.only:
            await heavy_session(new())


if __name__ == "__main__":
    parser, parts = argparse.ArgumentParser(), ["listings", "long", "images"]
    parser.add_argument("--store", choices=["sqlite", "jsonl", "postgres"], default="sqlite")
    parser.add_argument("--sessions", type=int, default=200_000, help="a multiple of 20,000")
    parser.add_argument("--tries", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        end = ".db" if options.store == "sqlite" else "/"
        places = (f"{folder}/{n}{end}" for n in count())
        if options.store == "postgres":
            from tests.support.postgres import Postgres

            server = servers.enter_context(Postgres(fsync="off"))
            places = iter(server.database, None)
        asyncio.run(main(places, options))
