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


CASES = """\
- name: greets
  user: Is ${HOME} set?
  checks: [checks.py:says]
  data: {answer: no}
- name: 1042
  user: [Hello, Grüße]
  judge: It is polite.
"""


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_cases_come_from_a_file(treadle, desk, server, tmp_path, encoding, end):
    (folder := tmp_path / "evals").mkdir()
    (folder / "cases.yml").write_text(CASES, encoding, newline=end)
    (folder / "checks.py").write_text(
        "def says(run): return run.result.text == run.case.data['answer']"
    )
    server.script.extend([lambda seen: "Too curt." if "polite" in seen.system else "no"] * 4)
    ran = treadle("eval", "desk", "--cases", "evals/cases.yml")
    assert (ran.code, "50.0%" in ran.out, "1042: judge: Too curt." in ran.out) == (1, True, True)
    assert {"Is ${HOME} set?", "Grüße"} <= {seen.last for seen in server.requests}


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("- {name: a, user: b, check: []}", "`[0].check` is not a known field"),
        ("- {name: a, judge: b}", "`[0].user` is missing"),
        ("- {name: a, user: b, checks: [json:nothing]}", "Unknown name 'nothing'"),
        ("- {name: a, user: b}", "each with `checks`"),
        ("name: a", "should be an array"),
    ],
)
def test_a_mistake_in_a_file_of_cases_is_named(treadle, desk, tmp_path, text, error):
    (tmp_path / "cases.yml").write_text(text)
    ran = treadle("eval", "desk", "--cases", "cases.yml")
    assert (ran.code, error in ran.err) == (1, True), ran.err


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
        (["evals.py:suite", "--model", "x"], "a suite alone"),
        (["evals.py:suite", "--baseline", "nowhere"], "Cannot read the baseline"),
    ],
)
def test_a_mistake_is_named(treadle, desk, tmp_path, words, error):
    (tmp_path / "evals.py").write_text(SUITE)
    ran = treadle("eval", *words)
    assert ran.code == 1
    assert error in ran.out + ran.err
