import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.needs("temporal", "initdb")
@pytest.mark.timeout(400)
def test_nothing_is_lost_or_repeated_through_a_kill_a_freeze_and_an_outage():
    small = "check --sessions 40 --seconds 20 --kills 1 --max-takeover 120"
    command = [sys.executable, "-m", "benchmarks.cluster", *small.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads(done.stdout.splitlines()[-1])
    assert (figures["finished"], figures["lost"], figures["duplicated"]) == (40, 0, 0)
    assert figures["effects"] == 160
    assert figures["faults"] == {"kill": 1, "freeze": 1, "restart_postgres": 1, "outage": 1}
    assert figures["takeovers"] >= 2
