"""The CPU of each step, at the start and at the end of a long run in a small window.

    python -m benchmarks.memory.run --steps 2000 --window 8000

The server runs in a process of its own, refuses invalid or oversized requests, and is not counted.
The agent has its default plugins, and is not told the window.
"""

import argparse
import asyncio
import json
import multiprocessing
import time
from itertools import count

from tests.support.server import PROTOCOLS, Call, Server
from treadle import Agent, Model
from treadle.types import Compacted

TASK = "Read every page, and never skip one."
NOTES = {"task": ["Read every page."], "findings": [f"Page {n} was read." for n in range(12)]}


def serve(options, pipe):
    numbers = count(1)

    def reply(seen):
        if not seen.tools:  # The summariser.
            return json.dumps(NOTES)
        if (number := next(numbers)) <= options.steps:
            return Call("read_page", {"number": number})
        return "kept" if TASK in seen.user_texts[0] else "lost"

    with Server(default=reply, window=options.window) as server:
        pipe.send(server.url)
        pipe.recv()
        pipe.send(len(server.refused))


async def measure(options, url):
    clock = []

    async def read_page(number: int) -> str:
        clock.append(time.process_time())
        return f"Page {number}. " + "Some words of the page. " * (options.chars // 24)

    model = Model("scripted", protocol=options.protocol, base_url=url)
    async with Agent(model, tools=[read_page], store=options.store, max_steps=None) as agent:
        session = agent.session(f"run-{time.time_ns()}")
        result = await session.run(TASK)
        compactions = [event for event in await session.events() if type(event) is Compacted]
    return clock, result.text, compactions


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--window", type=int, default=8000)
    parser.add_argument("--chars", type=int, default=240, help="the size of each result")
    parser.add_argument("--protocol", choices=PROTOCOLS, default="openai-chat")
    parser.add_argument("--store", default="memory")
    options = parser.parse_args()
    pipe, other_end = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(options, other_end), daemon=True)
    server.start()
    clock, verdict, compactions = asyncio.run(measure(options, pipe.recv()))
    pipe.send("stop")
    folds = sum(bool(event.summary) for event in compactions)
    print(f"{len(clock)} steps; first instruction {verdict}; {pipe.recv()} requests refused")
    print(f"{folds} folds, {len(compactions) - folds} other compactions")
    server.join()
    # The first fifth has the imports and the look-up of the window, which would flatter the ratio.
    span = (len(clock) - 1) // 5
    fifths = [(clock[(n + 1) * span] - clock[n * span]) / span * 1e3 for n in range(5)]
    print("CPU ms a step, by fifths:", " ".join(f"{ms:.2f}" for ms in fifths))
    print(f"last fifth / second fifth: {fifths[-1] / fifths[1]:.2f}")


if __name__ == "__main__":
    main()
