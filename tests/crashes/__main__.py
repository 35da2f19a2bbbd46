"""Kill a real process with SIGKILL at random moments, and count what was repeated or lost.

    python -m tests.crashes --store sqlite --kills 1000 --seed 1

The last line is JSON. The exit code is 1 if any promise was broken.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.crashes.workload import decide, live, make_agent, notes, stubborn_model
from tests.support.server import Server
from treadle import CallFinished, InputQueued

KILLS_A_ROUND = 5
FAULTS = ("repeated", "unapproved", "lost", "stuck", "invalid_history", "died_alone")


async def inspect(server, store, folder, sessions, figures):
    async with make_agent(server.url, store, folder, "anthropic") as agent:
        for session in map(agent.session, sessions):
            await session.resume()
            await session.send("Is that all?")
            for _ in range(100):
                if (result := await session.wait()).status != "waiting":
                    break
                await decide(session, folder, random.Random(1))
            figures["stuck"] += result.status != "completed"
            events = await session.events()
            heard = " ".join(server.requests[-1].user_texts)
            acknowledged = notes(folder, f"acknowledged-{session.id}")
            figures["acknowledged"] += len(acknowledged)
            figures["lost"] += sum(f"{order};" not in heard for order in acknowledged)
            figures["unknown_outcomes"] += sum(
                isinstance(event, CallFinished) and event.outcome == "unknown" for event in events
            )
            texts = [event.message.text for event in events if isinstance(event, InputQueued)]
            gated = {text[len("refund ") : -1] for text in texts if text.startswith("refund")}
            done = gated.intersection(notes(folder, "effects"))
            figures["unapproved"] += len(done.difference(notes(folder, "approved")))
    effects = notes(folder, "effects") + [line.partition(":")[2] for line in notes(folder, "keyed")]
    figures["effects"] += len(effects)
    figures["repeated"] += len(effects) - len(set(effects))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "jsonl"], required=True)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--careless", action="store_true", help="call a tool idempotent that is not"
    )
    options = parser.parse_args()
    dice, figures = random.Random(options.seed), Counter()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tests.crashes.workload"])
    with Server(default=stubborn_model) as server, TemporaryDirectory() as root:
        store = f"{root}/sessions.db" if options.store == "sqlite" else f"{root}/sessions/"
        while figures["kills"] < options.kills:
            folder = Path(root, str(figures["kills"]))
            folder.mkdir()
            sessions = [f"{name}{folder.name}" for name in "ab"]
            for _ in range(KILLS_A_ROUND):
                hear, tell = processes.Pipe(duplex=False)
                life = (server.url, store, folder, sessions, dice.getrandbits(40), options.careless)
                process = processes.Process(target=live, args=(*life, tell))
                process.start()
                hear.poll(60)
                time.sleep(dice.random() * 0.15)
                process.kill()
                process.join()
                figures["kills"] += 1
                figures["died_alone"] += process.exitcode != -signal.SIGKILL
            asyncio.run(inspect(server, store, folder, sessions, figures))
            server.requests.clear()
        figures["invalid_history"] = len(server.refused)
    print(json.dumps(figures))
    return any(figures[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
