"""Long runs, and many runs, on SQLite."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from treadle import Workflow

lateness = []


async def double(number: int) -> int:
    return 2 * number


async def long_run(flow, plan: tuple[int, int]) -> int:
    (steps, width), total = plan, 0
    for first in range(0, steps, width):
        calls = [flow.call(double, number) for number in range(first, first + width)]
        total += sum(await asyncio.gather(*calls)) if width > 1 else await calls[0]
    await flow.receive("go")
    return total


async def replay(store):
    """Each replay is by a new workflow, so it includes reading the log."""
    for width in (1, 100):
        for steps in (100, 1000, 10_000):
            id, began = f"{steps} by {width}", time.process_time()
            async with Workflow(long_run, store=store) as workflow:
                await workflow.run((steps, width), session=id)
            ran = time.process_time()
            async with Workflow(long_run, store=store) as workflow:
                assert (await workflow.session(id).signal("go")).output == steps * (steps - 1)
            first, again = ran - began, time.process_time() - ran
            print(
                f"{steps:6} steps, {width:3} at a time: {first / steps * 1000:.2f} ms of CPU a "
                f"step to run, and {again / steps * 1000:.3f} to replay"
            )


async def note_lateness(due: float) -> None:
    lateness.append(time.time() - due)


async def sleeper(flow, seconds: float) -> None:
    due = flow.now().timestamp() + seconds
    await flow.sleep(seconds)
    await flow.call(note_lateness, due)


def megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


async def sleepers(store, runs):
    await in_new_process(store, "no sleeping run")
    async with Workflow(sleeper, store=store) as workflow:
        for first in range(0, runs, 100):
            ids = range(first, min(first + 100, runs))
            await asyncio.gather(*(workflow.run(7 * 86400, session=f"run {n}") for n in ids))
            if ids.stop in (runs // 10, runs):
                print(f"The process that started {ids.stop} runs has {megabytes():.0f} MB")
    await in_new_process(store, f"{runs} sleeping runs")


async def in_new_process(store, label):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"With {label}: {await asyncio.wrap_future(pool.submit(watch, store, label))}")


def watch(store, label):
    async def main():
        async with Workflow(sleeper, store=store) as workflow, asyncio.timeout(60):
            workflow.keep_waking()
            for n in range(20):
                await workflow.run(1 + n * 0.137, session=f"due {n} with {label}")
            while len(lateness) < 20:
                await asyncio.sleep(0.1)
            began = time.process_time()
            await asyncio.sleep(3)
            idle = (time.process_time() - began) / 3
            return (
                f"a waking process has {megabytes():.0f} MB and idles at {idle:.1%} of a core; 20 "
                f"due runs started {median(lateness):.2f} s late, {max(lateness):.2f} s at worst"
            )

    return asyncio.run(main())
