"""Have the conversations in a process that is killed at random moments, and count the effects."""

import asyncio
import json
import multiprocessing
import random
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.tau import provider
from benchmarks.tau.airline import WRITES, load
from tests.support.server import Server
from treadle import LimitReached
from treadle.sessions import open_store

AT_ONCE = 4
LATENCY = 0.03
"""Seconds from a write's effect to its answer, as over a network."""


def read(ledger):
    return [json.loads(line) for line in ledger.read_text().splitlines()] if ledger.exists() else []


async def converse(airline, number, url, scratch, store, idempotent):
    """The ledger is the airline's disk: it outlives the process, and gives the database."""
    ledger = scratch / f"{number}.jsonl"
    data = airline.database(read(ledger))

    async def invoke(name, arguments):
        if name.startswith(WRITES):
            with ledger.open("a") as file:
                file.write(json.dumps([name, arguments]) + "\n")
            await asyncio.sleep(LATENCY)
        return airline.invoke(data, name, arguments)

    async with airline.agent(number, url, invoke, idempotent=idempotent, store=store) as agent:
        with suppress(LimitReached):  # Loop detection.
            for turn, prompt in enumerate(airline.prompts(number)):
                result = await agent.run(prompt, session=str(number), id=str(turn))
                assert result.status == "completed", result
    (scratch / f"{number}.done").touch()


def work(folder, numbers, url, scratch, idempotent):
    async def take():
        while numbers:
            await converse(load(folder), numbers.pop(0), url, scratch, store, idempotent)

    async def main():
        await asyncio.gather(*(take() for _ in range(AT_ONCE)))
        await store.aclose()

    store = open_store(scratch / "sessions.db")
    asyncio.run(main())


async def measure(folder, numbers, kills, seed, idempotent):
    """The figures, and what is wrong."""
    airline, chance, killed = load(folder), random.Random(seed), 0
    gap = sum(len(airline.messages(number, "assistant")) for number in numbers) / kills
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "treadle.sessions.stores.sqlite"])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        async with Server(default=lambda seen: provider.reply(airline, seen)) as server:
            while left := [it for it in numbers if not (scratch / f"{it}.done").exists()]:
                worker = processes.Process(
                    target=work, args=(folder, left, server.url, scratch, idempotent)
                )
                # Counted in requests, kills spread over all conversations on any machine.
                due = len(server.requests) + AT_ONCE + chance.uniform(0, 2 * gap)
                worker.start()
                try:
                    while worker.is_alive() and (killed == kills or len(server.requests) < due):
                        await asyncio.sleep(0.005)
                    await asyncio.sleep(chance.uniform(0, LATENCY))
                finally:
                    worker.kill()
                    worker.join()
                if worker.exitcode > 0:
                    return {}, ["The worker failed."]
                killed += worker.exitcode < 0
        effects = {number: read(scratch / f"{number}.jsonl") for number in numbers}

    def tally(calls):
        return Counter(json.dumps(call, sort_keys=True) for call in calls)

    problems = [
        f"Conversation {number} repeated {call:.200}"
        for number in numbers
        for call in tally(effects[number]) - tally(airline.calls(number))
    ]
    names = Counter(name for calls in effects.values() for name, _ in calls)
    retries = {
        (seen.body["model"], id)
        for seen in server.requests
        for id in seen.call_ids
        if id.startswith(provider.RETRY)
    }
    wanted = sum(name.startswith(WRITES) for n in numbers for name, _ in airline.calls(n))
    figures = {
        "Kills": killed,
        "Writes that a kill left unknown, and that the model tried again": len(retries),
        "Writes that ran": f"{names.total()} of the {wanted} recorded",
        "Bookings and cancellations": (names["book_reservation"], names["cancel_reservation"]),
        "Writes that ran more often than recorded": len(problems),
    }
    return figures, problems + server.refused
