"""Workflows from the command line, on `examples/onboarding`."""

import re
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.support.server import Call

FLOW = "onboarding.py:onboarding"
STORE = ("--store", "onboarding.db")


@pytest.fixture
def treadle(treadle, tmp_path, monkeypatch):
    """Each command loads the code anew, as its own process would."""
    monkeypatch.delenv("TREADLE_MODEL", raising=False)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copy(Path(__file__).parents[2] / "examples/onboarding/onboarding.py", tmp_path)

    def run(*words, **more):
        for name in [it for it in sys.modules if it.endswith((".onboarding", ".sums"))]:
            del sys.modules[name]
        return treadle(*words, **more)

    return run


def request(ran, command):
    assert ran.code == 3, ran
    return re.search(rf"treadle approvals {command} (\w+)", ran.err)[1]


def ledger():
    return Path("ledger.txt").read_text().splitlines()


def until_signature(treadle, name):
    asked = treadle("run", FLOW, f"Sign us up. ada@{name}.example", "-s", name)
    return treadle("approvals", "answer", request(asked, "answer"), "true", *STORE)


def sign(treadle, name):
    return treadle("sessions", "signal", name, "signed", '{"by": "Ada"}', *STORE)


def test_the_example_runs_from_its_form_to_its_check_in(treadle, monkeypatch):
    asked = treadle("run", FLOW, "Sign us up. ada@acme.example", "-s", "acme")
    assert "Is this Acme, at ada@acme.example?" in asked.err
    misfit = treadle("approvals", "answer", request(asked, "answer"), "perhaps", *STORE)
    assert (misfit.code, "does not fit" in misfit.err) == (1, True)
    asked = treadle("approvals", "answer", request(asked, "answer"), "false", *STORE)
    who = '{"company": "Acme Ltd", "email": "ada@acme.example"}'
    waiting = treadle("approvals", "answer", request(asked, "answer"), who, *STORE)
    assert (waiting.code, "sessions signal acme signed PAYLOAD --store" in waiting.err) == (3, True)
    assert re.search('PAYLOAD has the schema .*"by"', waiting.err)
    assert "does not fit" in treadle("sessions", "signal", "acme", "signed", "Ada", *STORE).err
    sleeping = treadle("approvals", "approve", request(sign(treadle, "acme"), "approve"), *STORE)
    assert (sleeping.code, "Waiting until 20" in sleeping.err) == (3, True)
    shown = treadle("sessions", "show", "acme", *STORE).out
    steps = ["extractor", "ask", "ask", "send_mail", "receive", "provision"]
    assert re.findall(r"→ (\w+)", shown) == steps
    assert "Waiting until 20" in shown and shown.endswith("waiting\n")
    assert treadle("sessions", "wake", FLOW)[:2] == (0, "")

    later = time.time() + 11
    monkeypatch.setattr("time.time", lambda: later)
    assert treadle("sessions", "wake", FLOW)[:2] == (0, "acme\tcompleted\n")
    again = treadle("run", FLOW, "Sign us up. ada@acme.example", "-s", "acme")
    assert (again.code, again.out[:21]) == (0, "Acme Ltd has account-")
    assert [line.split()[0] for line in ledger()] == ["mail", "account", "mail"]
    assert 'Result: "Acme Ltd has' in treadle("sessions", "show", "acme", *STORE).out


def test_check_finds_a_changed_step_whose_result_can_be_kept(treadle):
    assert "no saved runs" in treadle("check", FLOW).err
    for name in ("one", "two", "three"):
        until_signature(treadle, name)
    assert treadle("check", FLOW)[:2] == (0, "")
    code = Path("onboarding.py")
    code.write_text(code.read_text().replace("Please sign", "Do sign"))
    found = treadle("check", FLOW)
    stopping = {line.split()[0] for line in found.out.splitlines() if "Do sign" in line}
    assert (found.code, stopping) == (1, {"one", "two", "three"})

    kept = treadle("approvals", "keep", request(sign(treadle, "one"), "keep"), *STORE)
    assert "? provision" in kept.err
    stopped = request(sign(treadle, "two"), "keep")
    assert "--agent" in treadle("approvals", "keep", stopped, "--all", *STORE).err
    assert treadle("approvals", "keep", stopped, "--all", "--agent", FLOW).code == 0
    assert treadle("sessions", "wake", FLOW).out == "two\twaiting\n"
    assert treadle("check", FLOW).code == 0
    assert "? provision" in sign(treadle, "three").err
    assert len(ledger()) == 3


def test_an_input_is_typed_or_absent(treadle, tmp_path):
    (tmp_path / "sums.py").write_text(
        "from treadle import Workflow\n"
        "async def total(flow, numbers: list[int]) -> int: return sum(numbers)\n"
        "async def bare(flow) -> str: return 'ran'\n"
        "total, bare = Workflow(total), Workflow(bare)\n"
    )
    assert treadle("run", "sums.py:total", "[1, 2]")[:2] == (0, "3\n")
    assert treadle("chat", "sums.py:total", stdin=b"[3, 4]\n")[:2] == (0, "7\n")
    assert "not an input" in treadle("run", "sums.py:total", "one").err
    assert treadle("run", "sums.py:bare")[:2] == (0, "ran\n")
    assert "Only a Workflow" in treadle("check", "echo").err


def test_waking_leaves_a_turn_that_began_in_another_folder(
    treadle, desk, server, effects, monkeypatch
):
    server.script += [Call("pay", {"to": "ann", "cents": 5}), "Paid."]
    asked = request(treadle("run", "desk", "Pay", "-s", "s"), "approve")
    treadle("approvals", "approve", asked, "--record-only")
    with monkeypatch.context() as patch:
        patch.chdir(desk)
        assert "left: It was started in" in treadle("sessions", "wake", "desk").out
    assert treadle("sessions", "wake", "desk").out == "s\tcompleted\n"
    assert effects() == ["ann 5"]


def test_a_signal_that_came_early_and_did_not_fit_is_shown(treadle, tmp_path):
    (tmp_path / "sums.py").write_text(
        "from treadle import Workflow\n"
        "async def count(flow) -> int:\n"
        "    await flow.receive('go')\n"
        "    return await flow.receive('seats', int)\n"
        "count = Workflow(count)\n"
    )
    treadle("run", "sums.py:count", "-s", "s")
    treadle("sessions", "signal", "s", "seats", "many")
    treadle("sessions", "signal", "s", "go")
    assert "skipped. The value should be an integer" in treadle("sessions", "show", "s").out
    assert treadle("sessions", "signal", "s", "seats", "4")[:2] == (0, "4\n")


@pytest.mark.parametrize(
    ("kind", "typed", "read"),
    [("bool", "Yes", "True"), ("bool | None", "n", "False"), ("bool | str", "no", "'no'")],
)
def test_yes_and_no_answer_a_question_that_takes_no_text(treadle, tmp_path, kind, typed, read):
    (tmp_path / "sums.py").write_text(
        "from treadle import Workflow\n"
        f"async def sure(flow) -> str: return repr(await flow.ask('Sure?', {kind}))\n"
        "sure = Workflow(sure)\n"
    )
    id = request(treadle("run", "sums.py:sure"), "answer")
    if kind == "bool":
        assert "true or false" in treadle("approvals", "answer", id, "perhaps").err
    assert treadle("approvals", "answer", id, typed)[:2] == (0, f"{read}\n")
