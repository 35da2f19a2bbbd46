"""Workflows beside DBOS and LangGraph, and at scale.

python -m venv /tmp/peers && /tmp/peers/bin/pip install -r benchmarks/workflows/requirements.txt
python -m benchmarks.workflows faults --peers /tmp/peers/bin/python
python -m benchmarks.workflows cost --peers /tmp/peers/bin/python
python -m benchmarks.workflows replay
python -m benchmarks.workflows sleepers --runs 100000
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.workflows import scale

NO_TELEMETRY = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "DO_NOT_TRACK": "1"}
FAULTS = {
    "kill -9 in pay(alice), after the money has moved": ("killed", "recovered"),
    "New code puts pay(bob) before a finished pay(alice)": ("old-code", "new-code"),
}


def engines(options):
    peers = dict.fromkeys(["langgraph", "dbos"] if options.peers else [], options.peers)
    return {"treadle": sys.executable} | peers


def trial(python, engine, name, folder):
    command = [python, Path(__file__).with_name("engines.py"), engine, name, folder]
    done = subprocess.run(
        command, env=os.environ | NO_TELEMETRY, capture_output=True, text=True, timeout=120
    )
    if done.returncode != (-9 if name == "killed" else 0):
        sys.exit(f"{engine} failed in the trial {name}:\n{done.stderr}")
    return done.stdout.strip()


def faults(options):
    for title, trials in FAULTS.items():
        print(title)
        for engine, python in engines(options).items():
            with TemporaryDirectory() as folder:
                said = [trial(python, engine, name, folder) for name in trials][-1]
                paid = ", ".join(Path(folder, "payments").read_text().split())
            print(f"  {engine:10} paid {paid}.", *said.splitlines())


def cost(options):
    """The engines take turns, so that a busy machine slows them alike."""
    rounds = {engine: [] for engine in engines(options)}
    for _ in range(options.rounds):
        for engine, python in engines(options).items():
            with TemporaryDirectory() as folder:
                rounds[engine].append(json.loads(trial(python, engine, "cost", folder)))
    for engine, times in rounds.items():
        cpu, wall = zip(*times, strict=True)
        spread = f"{min(cpu):.2f} to {max(cpu):.2f}"
        print(f"{engine:10} {median(cpu):.2f} ms of CPU a step ({spread}), {median(wall):.2f} wall")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("what", choices=["faults", "cost", "replay", "sleepers"])
parser.add_argument("--peers", metavar="PYTHON", help="the Python that has DBOS and LangGraph")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--runs", type=int, default=100_000)
options = parser.parse_args()
if options.what in ("faults", "cost"):
    {"faults": faults, "cost": cost}[options.what](options)
else:
    with TemporaryDirectory() as folder:
        store = Path(folder, "runs.db")
        asyncio.run(
            scale.replay(store) if options.what == "replay" else scale.sleepers(store, options.runs)
        )
