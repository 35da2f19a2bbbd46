import json
import subprocess
import sys
from pathlib import Path

import pytest


def kill_at_random(*arguments):
    command = [sys.executable, "-m", "tests.crashes", "--kills", "40", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_scripts_repeat_nothing():
    code, figures = kill_at_random("--store", "sqlite", "--workload", "scripts", "--kills", "10")
    assert code == 0, figures
    assert figures["effects"] > 0


@pytest.mark.parametrize("store", ["sqlite", "jsonl"])
def test_nothing_is_repeated_lost_or_stuck(store):
    code, figures = kill_at_random("--store", store)
    assert code == 0, figures
    assert figures["effects"] > 0
    assert figures["failed_after_effect"] > 0
    assert figures["acknowledged"] > 0


def test_workflows_repeat_and_lose_nothing():
    code, figures = kill_at_random("--store", "sqlite", "--workload", "workflows", "--kills", "15")
    assert code == 0, figures
    assert figures["effects"] > 0
