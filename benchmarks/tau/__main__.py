"""Replay tau-bench's recorded GPT-4o airline conversations over HTTP, with its real tools.

    python -m benchmarks.tau FOLDER

FOLDER is a checkout of sierra-research/tau-bench, whose tools' code is run.
"""

import argparse
import asyncio
import sys
from pathlib import Path

from benchmarks.tau import kills, verdicts
from benchmarks.tau.airline import load


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("--count", type=int, help="only the first so many conversations")
    add("--kills", type=int, default=200, help="the most kills; with 0, only the verdicts")
    add("--seed", type=int, default=0)
    add("--mislabel", action="store_true", help="call the writes idempotent, to see repeats found")
    options = parser.parse_args()
    try:
        airline = load(folder := options.folder.resolve())
    except (OSError, ImportError) as error:
        parser.error(f"{options.folder} is not a checkout of tau-bench: {error}")
    numbers = range(len(airline.recordings))[: options.count]
    problems = show(*asyncio.run(verdicts.measure(airline, numbers)))
    if options.kills > 0:
        killing = kills.measure(folder, numbers, options.kills, options.seed, options.mislabel)
        problems += show(*asyncio.run(killing))
    sys.exit("\n".join(problems) or 0)


def show(figures, problems):
    for name, figure in figures.items():
        print(f"{name}: {figure}", flush=True)
    return problems


if __name__ == "__main__":
    main()
