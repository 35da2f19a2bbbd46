"""The benchmark's own workings, on a made-up airline in tau-bench's layout."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from benchmarks.tau.provider import extensions

TOOLS = """
class Cancel:
    def invoke(data, id):
        data["reservations"][id]["refunds"] += 1
        return "Cancelled."

    def get_info():
        parameters = {"type": "object", "properties": {"id": {"type": "string"}}}
        return {"function": dict(name="cancel_reservation", description="", parameters=parameters)}

ALL_TOOLS = [Cancel]
"""


def recording(cancels, reward):
    call = {"id": "c", "function": {"name": "cancel_reservation", "arguments": json.dumps(cancels)}}
    task = {"actions": [{"name": "cancel_reservation", "kwargs": {"id": "A"}}], "outputs": ["1200"]}
    traj = [
        {"role": "system", "content": "You run an airline."},
        {"role": "user", "content": "Cancel A."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Cancelled."},
        {"role": "assistant", "content": "You get $1,200."},
        {"role": "user", "content": "###STOP###"},
    ]
    return {"task_id": 0, "reward": reward, "info": {"task": task}, "traj": traj}


def benchmark(folder, recordings, kills):
    rows = {"A": {"refunds": 0}, "B": {"refunds": 0}}
    for name, text in {
        "historical_trajectories/gpt-4o-airline.json": json.dumps(recordings),
        "tau_bench/envs/airline/data/reservations.json": json.dumps(rows),
        "tau_bench/envs/airline/tools/__init__.py": TOOLS,
    }.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "benchmarks.tau", folder, "--kills", str(kills)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_verdicts_come_from_the_database_and_no_kill_repeats_a_write(tmp_path):
    done = benchmark(tmp_path, [recording({"id": "A"}, 1), recording({"id": "B"}, 0)] * 8, 4)
    assert done.returncode == 0, done.stderr
    assert "Verdicts as recorded: 16 of 16\nPasses: 8\n" in done.stdout
    assert "more often than recorded: 0" in done.stdout


def test_a_verdict_that_differs_fails_it(tmp_path):
    done = benchmark(tmp_path, [recording({"id": "B"}, 1)], 0)
    assert (done.returncode, "Conversation 0" in done.stderr) == (1, True)


def test_a_request_that_changes_its_past_or_its_tools_extends_nothing():
    bodies = [([1], []), ([1, 2], []), ([1, 3, 4], []), ([1, 3, 4, 5], ["new"])]
    requests = [SimpleNamespace(body={"model": "m", "messages": m, "tools": t}) for m, t in bodies]
    assert extensions(requests) == [True, False, False]
