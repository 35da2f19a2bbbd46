"""What a process holds over 100,000 runs of every kind: `python -m benchmarks.soak`.

It prints a Markdown table and then JSON, and needs Linux with glibc. See docs/paths.md.
"""

import argparse
import asyncio
import ctypes
import gc
import json
import logging
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from benchmarks.paths.catalogue import PROTOCOLS, Place
from benchmarks.paths.features import agent_for
from benchmarks.paths.isolation import provider
from benchmarks.paths.workload import Job, Plan
from treadle import CallStarted, ModelError, Principal, delete_session, tool

PLAN = Plan(steps=1, arguments={"query": "kettle"}, answer=20)
JOB = Job(tools=3, result=100)
AT_ONCE = 20
REGULARS = 200
"""Sessions that are returned to. Each is deleted after some turns, as its log would only grow."""


@tool(idempotent=True)
async def stall(query: str) -> str:
    """Wait to be cancelled."""
    await asyncio.sleep(600)


def crash(query: str) -> str:
    """Fail."""
    raise LookupError(query)


class Traffic:
    """Each method that `MIX` names does one run, and checks how it ended."""

    MIX = {  # noqa: RUF012
        "plain": 30,
        "streamed": 20,
        "new_session": 10,
        "returning": 10,
        "background": 3,
        "approved": 2,
        "delegated": 3,
        "blocking": 4,
        "closed_agent": 3,
        "dropped_agent": 3,
        "left_early": 3,
        "cancelled": 2,
        "timed_out": 2,
        "refused": 3,
        "crashing_tool": 2,
    }

    def __init__(self, place):
        self.place = place
        self.random = random.Random(0)
        refund = tool(name="refund", approval=True)(JOB.functions()[0])
        clerk = agent_for(place, JOB, name="clerk", description="Searches the orders.")
        tools = [*JOB.functions(), stall, crash, clerk]
        self.bare = [agent_for(place, replace(JOB, protocol=p), tools=tools) for p in PROTOCOLS]
        self.stored = [
            agent_for(place, replace(JOB, store=store), tools=[*tools, refund])
            for store in ("sqlite", "jsonl")
        ]
        self.sync = agent_for(place, replace(JOB, sync_tools=True))
        self.agents = [*self.bare, *self.stored, self.sync, clerk]
        self.busy = set()

    def agent(self):
        return self.random.choice(self.bare)

    def session(self, number):
        user = Principal(f"user-{number}", ["tools:*"])
        return self.random.choice(self.stored).session(f"s{number}", principal=user)

    async def plain(self, number):
        PLAN.check((await self.agent().run(PLAN.prompt)).output)

    async def streamed(self, number):
        async with self.agent().stream(PLAN.prompt) as run:
            assert [event async for event in run]
        PLAN.check(run.result.output)

    async def new_session(self, number):
        PLAN.check((await self.session(number).run(PLAN.prompt)).output)

    async def returning(self, number):
        while (regular := self.random.randrange(REGULARS)) in self.busy:
            pass
        self.busy.add(regular)
        session = self.stored[regular % 2].session(f"regular-{regular}")
        PLAN.check((await session.run(PLAN.prompt)).output)
        if len((await session.state()).turns) > regular % 8:
            await delete_session(session.store, session.id)
        self.busy.remove(regular)

    async def background(self, number):
        session = self.session(number)
        await session.send(PLAN.prompt)
        PLAN.check((await session.wait()).output)

    async def approved(self, number):
        session = self.session(number)
        waiting = await session.run(replace(PLAN, tool="refund").prompt)
        PLAN.check((await session.approve(waiting.pending[0].id)).output)

    async def delegated(self, number):
        plan = replace(PLAN, tool="clerk", arguments={"task": PLAN.prompt}, expect=PLAN.text)
        plan.check((await self.agent().run(plan.prompt)).output)

    async def blocking(self, number):
        PLAN.check((await asyncio.to_thread(self.sync.run_sync, PLAN.prompt)).output)

    async def closed_agent(self, number):
        async with agent_for(self.place, replace(JOB, store="sqlite")) as agent:
            PLAN.check((await agent.run(PLAN.prompt, session=f"s{number}")).output)

    async def dropped_agent(self, number):
        """Never closed, and every other one has a store of its own."""
        session = f"s{number}" if number % 2 else None
        agent = agent_for(self.place, replace(JOB, store=session and "sqlite"))
        PLAN.check((await agent.run(PLAN.prompt, session=session)).output)

    async def left_early(self, number):
        async with self.agent().stream(replace(PLAN, tool="stall").prompt) as run:
            async for event in run:
                if isinstance(event, CallStarted):
                    return
        raise AssertionError("The call never started.")

    async def cancelled(self, number):
        session = self.session(number)
        async with session.stream(replace(PLAN, tool="stall").prompt) as run:
            async for event in run:
                if isinstance(event, CallStarted):
                    await session.cancel()
        assert run.result.status == "cancelled"

    async def timed_out(self, number):
        """At any moment: while it connects, reads, writes its log or runs the tool."""
        target = self.session(number) if number % 2 else self.agent()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.random.uniform(0, 0.1)):
                await target.run(replace(PLAN, tool="stall").prompt)
            raise AssertionError("The tool returned.")

    async def refused(self, number):
        target = self.session(number) if number % 2 else self.agent()
        with suppress(ModelError):
            await target.run(replace(PLAN, fails=True).prompt)
            raise AssertionError("The run did not fail.")

    async def crashing_tool(self, number):
        plan = replace(PLAN, tool="crash", expect="LookupError")
        plan.check((await self.agent().run(plan.prompt)).output)


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def c_heap():
    """The bytes that malloc has handed out. Unlike resident memory, it leaves out the gaps."""
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = MallocInfo
    counts = ask().counts
    return counts[4] + counts[7]  # hblkhd and uordblks.


def holdings():
    gc.collect()
    kinds = Counter()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            kinds["sockets" if os.readlink(descriptor).startswith("socket:") else "files"] += 1
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident MB": round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1),
        "C heap MB": round(c_heap() / 1e6, 1),
        "Python blocks": sys.getallocatedblocks(),
        "sockets": kinds["sockets"],
        "files": kinds["files"],
        "threads": threading.active_count(),
        "tasks": len(asyncio.all_tasks()),
    }


async def soak(place, runs, samples, mix):
    """Yield the holdings after each equal share of the runs."""
    traffic, share = Traffic(place), runs // samples

    async def client(work):
        for number, kind in work:
            async with asyncio.timeout(120):
                await getattr(traffic, kind)(number)

    deck = list(Counter(mix).elements())
    traffic.random.shuffle(deck)
    async with AsyncExitStack() as stack:
        for agent in traffic.agents:
            await stack.enter_async_context(agent)
        for done in range(share, runs + 1, share):
            began = time.process_time()
            work = ((n, deck[(n + n // len(deck)) % len(deck)]) for n in range(done - share, done))
            shared = iter(list(work))
            await asyncio.gather(*(client(shared) for _ in range(AT_ONCE)))
            cost = round((time.process_time() - began) / share * 1000, 2)
            yield {"runs": done, **holdings(), "CPU ms a run": cost}


async def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--samples", type=int, default=10)
    parser.add_argument("--without", nargs="+", choices=Traffic.MIX, default=[])
    options, rows = parser.parse_args(arguments), []
    mix = {kind: share for kind, share in Traffic.MIX.items() if kind not in options.without}
    with tempfile.TemporaryDirectory() as folder, provider(folder) as urls:
        async for row in soak(Place(*urls, Path(folder)), options.runs, options.samples, mix):
            if not rows:
                print(f"| {' | '.join(row)} |", "| --- " * len(row) + "|", sep="\n")
            rows.append(row)
            print(f"| {' | '.join(f'{value:,}' for value in row.values())} |", flush=True)
    print(f"\n{json.dumps(rows)}")


if __name__ == "__main__":
    # The tool that crashes would print its traceback 2,000 times.
    logging.getLogger("treadle").addFilter(lambda record: "crash" not in record.getMessage())
    asyncio.run(main())
