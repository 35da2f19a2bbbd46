"""Kill a real process with SIGKILL at random moments, and count what was repeated or lost.

    python -m tests.crashes --store sqlite --kills 1000 --seed 1

The last line is JSON. The exit code is 1 if any promise was broken.

A workload is a module with these names:

    model(seen)                     the model server's answer to a request
    live(round, seed, ready)        async: call `ready()`, and work until the process is killed
    inspect(round, server)          async: finish the round's sessions, and return its figures
    MISTAKES                        what `--careless` can have its app get wrong
    PROCESSES                       how many live at once, if more than one
"""

import argparse
import asyncio
import json
import logging
import multiprocessing
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.crashes import conversations, scripts, workflows
from tests.crashes.rounds import Round, is_unplanned, run_life
from tests.support.server import Server

WORKLOADS = {"conversations": conversations, "scripts": scripts, "workflows": workflows}
KILLS_A_ROUND = 5
FAULTS = ("repeated", "unapproved", "lost", "stuck", "stopped", "invalid_history", "died_alone")


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", choices=["sqlite", "jsonl"], required=True)
    parser.add_argument("--workload", choices=WORKLOADS, default="conversations")
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--careless", metavar="MISTAKE", help="have the app make this mistake")
    options = parser.parse_args()
    if options.careless not in (None, *(mistakes := WORKLOADS[options.workload].MISTAKES)):
        parser.error(
            "A mistake is one of:" + "".join(f"\n  {n}: {it}" for n, it in mistakes.items())
        )
    return options


def kill_all(processes, workload, round, dice):
    """Live a round's lives. Returns how many ended before their kill."""
    alive, died_alone = [], 0
    for left in reversed(range(KILLS_A_ROUND)):
        hear, tell = processes.Pipe(duplex=False)
        life = (workload.live, round, dice.getrandbits(40), tell)
        alive.append(processes.Process(target=run_life, args=life))
        alive[-1].start()
        hear.poll(60)
        while len(alive) >= (getattr(workload, "PROCESSES", 1) if left else 1):
            time.sleep(dice.random() * 0.15)
            process = alive.pop(dice.randrange(len(alive)))
            process.kill()
            process.join()
            died_alone += process.exitcode != -signal.SIGKILL
    return died_alone


def main():
    options = parse()
    workload, dice, figures = WORKLOADS[options.workload], random.Random(options.seed), Counter()
    logging.getLogger("treadle").addFilter(is_unplanned)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([workload.__name__])
    with Server(default=workload.model) as server, TemporaryDirectory() as root:
        store = f"{root}/sessions.db" if options.store == "sqlite" else f"{root}/sessions/"
        while figures["kills"] < options.kills:
            round = Round(server.url, store, Path(root, str(figures["kills"])), options.careless)
            round.folder.mkdir()
            figures["died_alone"] += kill_all(processes, workload, round, dice)
            figures["kills"] += KILLS_A_ROUND
            figures.update(asyncio.run(workload.inspect(round, server)))
            server.requests.clear()
        figures["invalid_history"] = len(server.refused)
    print(json.dumps(figures))
    return any(figures[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
