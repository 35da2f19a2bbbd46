"""Turns a second with one worker and with two, and what a step costs each part of the cluster."""

import asyncio
import os
import random
import string
import time
from collections import Counter
from pathlib import Path

import psycopg

from treadle import Agent, ModelAdapter, ToolCall, tool
from treadle.workers import Temporal

REFERENCE = f"{__name__}:shop"
TURNS, STEPS = 4, 5
"""A session's turns, and a turn's steps. All but the last step call a tool with a side effect."""
AT_ONCE = 50
_COUNTERS = """
    SELECT (SELECT count(DISTINCT xmin::text) FROM treadle_events),
        pg_current_xact_id()::text::bigint, pg_current_wal_lsn() - '0/0',
        pg_total_relation_size('treadle_events') + pg_total_relation_size('treadle_sessions')
"""


def filler(size):
    """Text that PostgreSQL cannot compress away."""
    return "".join(random.choices(string.ascii_lowercase + "    ", k=size))


class InstantModel(ModelAdapter):
    async def stream(self, request):
        steps = sum(message.role == "assistant" for message in request.messages) + 1
        yield ToolCall("", "update", {"note": filler(50)}) if steps % STEPS else filler(500)


def shop(store=None, dispatcher=None):
    @tool
    async def update(note: str) -> str:
        return filler(1000)

    model = InstantModel()
    return Agent(model, name="shop", tools=[update], store=store, dispatcher=dispatcher)


def cpu_seconds(pids):
    """Of these processes and their children, as Linux counts it. Elsewhere it is 0."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(")")[2].split()
        except OSError:
            continue
        if int(path.parent.name) in pids or int(fields[1]) in pids:
            ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def counters(cluster, workers):
    with psycopg.connect(cluster.store) as connection:
        appends, transactions, wal, stored = connection.execute(_COUNTERS).fetchone()
        (folder,) = connection.execute("SHOW data_directory").fetchone()
    postgres = int(Path(folder, "postmaster.pid").read_text().split()[0])
    return {
        "appends": appends,
        "transactions": transactions,
        "wal_bytes": int(wal),
        "stored_bytes": stored,
        "worker_cpu_ms": 1000 * cpu_seconds({worker.pid for worker in workers}),
        "postgres_cpu_ms": 1000 * cpu_seconds({postgres}),
        "temporal_cpu_ms": 1000 * cpu_seconds({cluster.temporal.process.pid}),
        "sender_cpu_ms": 1000 * time.process_time(),
    }


async def converse(agent, prefix, sessions):
    numbers = iter(range(sessions))

    async def customer():
        for number in numbers:
            for _ in range(TURNS):
                result = await agent.run(filler(200), session=f"{prefix}-{number}")
                if len(result.steps) != STEPS or any(call.is_error for call in result.calls):
                    raise RuntimeError(f"A turn went wrong: {result}")

    await asyncio.gather(*(customer() for _ in range(AT_ONCE)))


async def throughput(cluster, options):
    """Rounds of one and of two workers alternate, so that a drifting machine favours neither."""
    totals, workers = {1: Counter(), 2: Counter()}, []
    async with shop(cluster.store, Temporal(cluster.temporal.address)) as agent:
        for number, count in enumerate((1, 2, 2, 1)):
            if len(workers) < count:
                workers += await cluster.workers(1, REFERENCE)
                await converse(agent, f"warm-{number}", 5)
            elif len(workers) > count:
                (leaving := workers.pop().process).terminate()
                await asyncio.to_thread(leaving.wait)
            before, began = counters(cluster, workers), time.monotonic()
            await converse(agent, number, options.sessions)
            totals[count].update(seconds=time.monotonic() - began, turns=options.sessions * TURNS)
            totals[count].update(counters(cluster, workers))
            totals[count].subtract(before)
    return {"one_worker": rates(totals[1]), "two_workers": rates(totals[2])}, True


def rates(total):
    seconds, turns = total.pop("seconds"), total.pop("turns")
    cpu = sum(value for name, value in total.items() if name.endswith("cpu_ms")) / 1000
    return {
        "turns_per_s": round(turns / seconds, 1),
        "steps_per_s": round(turns * STEPS / seconds),
        "cores_used": round(cpu / seconds, 1),
        "per_step": {name: round(value / turns / STEPS, 1) for name, value in total.items()},
    }
