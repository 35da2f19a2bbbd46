"""Both type checkers infer an agent's output, and catch the usual mistakes."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.node import node_env, node_modules

PROGRAM = Path(__file__).with_name("program.py")
WRONG = {n for n, line in enumerate(PROGRAM.read_text().splitlines(), 1) if "# wrong" in line}


def test_mypy(tmp_path):
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", PROGRAM]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert set(map(int, re.findall(r":(\d+): error", report))) == WRONG, report


@pytest.mark.needs("npm")
def test_pyright(tmp_path):
    command = [node_modules() / ".bin/pyright", "--outputjson", "--pythonpath", sys.executable]
    done = subprocess.run([*command, PROGRAM], cwd=tmp_path, env=node_env(), capture_output=True)
    found = json.loads(done.stdout)["generalDiagnostics"]
    assert {it["range"]["start"]["line"] + 1 for it in found} == WRONG, found
