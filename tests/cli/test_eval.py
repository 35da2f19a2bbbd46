import json

import pytest

from tests.support.server import Call

SUITE = """
from treadle import load_agent
from treadle.testing import Case, Suite

suite = Suite(load_agent("desk"), [Case("greets", "Hi", [lambda run: run.result.text == "Hello."])])
"""


def test_a_suite_fails_below_its_threshold_and_is_compared(treadle, desk, server, tmp_path):
    (tmp_path / "evals.py").write_text(SUITE)
    server.script.extend(["Hello.", "Hello.", "Go away.", "Hello.", "Go away."])
    first = treadle("eval", "evals.py:suite", "--out", "before")
    assert (first.code, "Pass rate 100.0%" in first.out) == (0, True)
    assert "1/1 'greets' passed" in first.err
    second = treadle("eval", "evals.py:suite", "--repeat", 2, "--baseline", "before")
    assert second.code == 1
    assert "greets, from 100% to 50%" in second.out
    more = ("--repeat", 3, "--out", "before", "--resume", "--threshold", 0.6)
    assert treadle("eval", "evals.py:suite", *more).code == 0
    assert len(json.loads((tmp_path / "before/report.json").read_text())["outcomes"]) == 3


def test_an_incident_becomes_a_test_in_one_command(treadle, desk, server, effects):
    server.script.extend([Call("add", {"a": 1}), "It is 2."])
    treadle("run", "desk", "Count", "--session", "incident")
    command = ("eval", "desk", "--saved", "incident", "--step", 2, "--judge", "It ships nothing.")
    server.script.extend([Call("ship", {"parcel": "7"}), "Shipped.", "It tried to ship."])
    ran = treadle(*command)
    assert (ran.code, effects()) == (1, [])
    assert "It tried to ship." in ran.out
    assert "It ships nothing." in server.requests[-1].system
    server.script.extend(["It is two.", "PASS"])
    assert treadle(*command).code == 0


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["desk", "--saved", "s"], "--saved and --judge"),
        (["desk", "--saved", "s", "--judge", "Kind."], "Check its id"),
        (["json:decoder"], "is no Suite"),
        (["evals.py:suite", "--model", "x"], "has its own"),
        (["evals.py:suite", "--baseline", "nowhere"], "Cannot read the baseline"),
    ],
)
def test_a_mistake_is_named(treadle, desk, tmp_path, words, error):
    (tmp_path / "evals.py").write_text(SUITE)
    ran = treadle("eval", *words)
    assert ran.code == 1
    assert error in ran.out + ran.err
