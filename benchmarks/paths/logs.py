"""Long and many sessions, made by repeating the events of a real turn."""

import re
from contextlib import asynccontextmanager
from itertools import chain

from benchmarks.paths.features import agent_for, following
from benchmarks.paths.workload import Job, Plan
from treadle import Agent, delete_idle_sessions, export_session
from treadle.sessions.stores.codec import decode, encode

PLAN = Plan(steps=3, answer=200)


async def sample(agent):
    """The events of a session's first turn, and those of its second."""
    session = agent.session("sample")
    await session.run(PLAN.prompt)
    first = await session.events()
    await session.run(PLAN.prompt)
    return first, await session.events(len(first))


def copies(events, count):
    """The same events again and again, each time with new ids."""
    lines = b"\n".join(map(encode, events))
    ids = [rb"call_\w+", *(event.id.encode() for event in events)]
    pieces = re.split(rb'(?<=")(%b)(?=")(?!":)' % b"|".join(ids), lines)
    for number in range(count):
        renamed = (p + b"n%d" % number if at % 2 else p for at, p in enumerate(pieces))
        yield [decode(line) for line in b"".join(renamed).splitlines()]


@asynccontextmanager
async def long_session(place, size, store):
    """An agent, and its session of at least `size` events."""
    async with agent_for(place, Job(store=store)) as agent:
        first, later = await sample(agent)
        session = agent.session("long")
        events = [*first, *chain.from_iterable(copies(later, size // len(later) + 1))]
        await session.store.append(session.id, events, after=0)
        del events  # They would weigh on the garbage collector.
        yield agent, session


@asynccontextmanager
async def opening(place, size, store):
    async with long_session(place, size, store) as (_, session):

        async def work():
            async with Agent(store=session.store) as stranger:
                assert (await stranger.session(session.id).state()).seq >= size

        yield work


@asynccontextmanager
async def one_more_turn(place, size, store):
    async with long_session(place, size, store) as (agent, session):
        yield following(agent, PLAN, session=session.id)


@asynccontextmanager
async def turn_elsewhere(place, size):
    """The next turn, by an agent that has not seen the session."""
    async with long_session(place, size, "sqlite") as (_, session):

        async def work():
            async with agent_for(place, Job(store="sqlite")) as stranger:
                await following(stranger, PLAN, session=session.id)()

        yield work


@asynccontextmanager
async def fork(place, size, store):
    async with long_session(place, size, store) as (_, session):

        async def work():
            assert await session.store.read((await session.fork()).id, size - 1)

        yield work


@asynccontextmanager
async def export(place, size, store):
    async with long_session(place, size, store) as (_, session):

        async def work():
            assert b'"seq":%d,' % size in await export_session(session.store, session.id)

        yield work


@asynccontextmanager
async def listing(place, size, store):
    """The newest twenty, as a page would show them."""
    async with agent_for(place, Job(store=store)) as agent:
        first, _ = await sample(agent)
        for number, events in enumerate(copies(first, size)):
            await agent.session("sample").store.append(f"s{number}", events, after=0)

        async def work():
            assert len(await agent.sessions(limit=20)) == min(20, size + 1)

        yield work


@asynccontextmanager
async def pruning(place, size, store):
    """Adding that many sessions, and then deleting them by age."""
    async with agent_for(place, Job(store=store)) as agent:
        first, _ = await sample(agent)
        kept = agent.session("sample").store

        async def work():
            for number in range(size):
                await kept.append(f"s{number}", first, after=0)
            assert len(await delete_idle_sessions(kept, seconds=0)) >= size

        yield work
