"""One runtime's process. It times each path that it is sent, and answers with a line of JSON."""

import asyncio
import gc
import inspect
import json
import pkgutil
import resource
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, redirect_stdout
from itertools import count
from pathlib import Path

from benchmarks.paths.catalogue import CASES, Place
from benchmarks.paths.isolation import allow_only_loopback
from benchmarks.paths.peers import PEERS, Unsupported

BUDGET = 0.4
"""CPU seconds of repeats, past the first, after which there are no more."""
TIME_LIMIT = 600
SYNC_THREAD = ThreadPoolExecutor(1)


def cpu() -> float:
    """Seconds of all threads, and of child processes that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def find(name: str):
    return pkgutil.resolve_name(f"benchmarks.paths.{name}")


@asynccontextmanager
async def doing(driver, place, job):
    sessions = map(str, count())
    async with driver(place, job) as turn:

        async def work():
            session = job.store and next(sessions)
            for _ in range(job.turns):
                if inspect.iscoroutinefunction(turn):
                    job.plan.check(await turn(session))
                else:
                    job.plan.check(await asyncio.wrap_future(SYNC_THREAD.submit(turn, session)))

        yield work


def prepare(runtime, place, name, size):
    case = CASES[name]
    if case.is_shared:
        return doing(PEERS.get(runtime) or find("features.driver"), place, case.work(size))
    return find(case.work)(place, size, *case.options)


async def least(prepared, repeats: int) -> float:
    """Milliseconds of the cheapest repeat. The first also warms up, so it gets a second."""
    samples = []
    async with asyncio.timeout(TIME_LIMIT), prepared as work:
        gc.collect()
        while len(samples) < repeats and sum(samples[1:]) < BUDGET:
            began = cpu()
            await work()
            samples.append(cpu() - began)
    return min(samples) * 1000


async def main(runtime, url, tls_url):
    allow_only_loopback()
    while line := await asyncio.to_thread(sys.stdin.readline):
        name, size, repeats, service = json.loads(line)
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            place = Place(url, tls_url, Path(folder), service)
            try:
                figure = await least(prepare(runtime, place, name, size), repeats)
            except Unsupported:
                figure = None
            except Exception as error:
                traceback.print_exc(-6)
                figure = f"failed: {error!r:.200}"
        print(json.dumps(figure), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
