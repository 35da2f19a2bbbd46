import asyncio
import json
import os
import re
import subprocess
import sys
import time

from tests.support.server import Call, Fail, Server
from treadle import Agent, load_agent

PAY = Call("pay", {"to": "bob", "cents": 500})


def waiting(treadle, *words):
    code, out, err = treadle("desk", "Pay Bob", "-s", "s", *words)
    assert (code, out) == (3, "")
    return re.search(r"treadle (approvals approve \w+.*)", err)[1].split()


def test_an_approval_carries_the_turn_on_from_any_folder(treadle, desk, effects, tmp_path):
    with Server(PAY, "Paid.") as own:
        approve = waiting(treadle, "-m", "own", "--base-url", own.url, "--store", "desk.db")
        os.chdir(desk)
        listed = treadle("approvals", "list", "--store", "../../desk.db").out
        assert listed == f'{approve[2]}\ts\tdesk\tpay(cents=500, to="bob")\tpay needs approval.\n'
        assert "give --store or --agent" in treadle(*approve[:3]).err
        assert effects() == []
        assert treadle(*approve, "--by", "ada")[:2] == (0, "Paid.\n")
    assert effects() == ["bob 500"]
    assert "no open request" in treadle(*approve).err
    assert "Approved by ada" in treadle("sessions", "show", "s", *approve[3:]).out


def test_a_piped_list_warns_that_a_request_may_repeat_an_effect(treadle, desk, server):
    (desk / "tools.py").write_text(
        "from treadle import tool\n@tool(once_per=['to'])\ndef pay(to: str, cents: int): ..."
    )
    server.script += [PAY, PAY]
    waiting(treadle)
    assert "An earlier call" in treadle("approvals", "list").out.split("\t")[4]


def test_a_piped_list_hides_only_the_declared_secrets(treadle, desk, server):
    (desk / "tools.py").write_text(
        "from treadle import tool\n"
        "@tool(approval=True, redact=['wallet'])\ndef send(token: str, wallet: str): ..."
    )
    server.script += [Call("send", {"token": "ETH", "wallet": "0xabc"})]
    waiting(treadle)
    assert 'send(token="ETH", wallet="[redacted]")' in treadle("approvals", "list").out


def test_naming_the_agent_again_keeps_the_sessions_model(treadle, desk, server):
    with Server(PAY, "Paid.") as own:
        approve = waiting(treadle, "-m", "own", "--base-url", own.url)
        assert treadle(*approve, "--agent", "desk").out == "Paid.\n"


def test_a_turn_is_carried_on_by_the_agent_that_it_was_sent_to(treadle, desk, server, effects):
    server.script += ["Hello.", PAY, "Paid."]

    async def hand_over():
        async with Agent(server.model(), name="front", store="s.db") as front:
            await front.run("Hi", session="s")
        async with load_agent("desk", store="s.db") as agent:
            return (await agent.run("Pay", session="s")).pending[0].id

    approve = ("approvals", "approve", asyncio.run(hand_over()), "--store", "s.db")
    assert treadle(*approve, "--agent", "desk").out == "Paid.\n"


def test_a_slip_in_a_path_is_named_and_makes_no_store(treadle, tmp_path):
    code, _, err = treadle("approvals", "list", "--store", "dsek.db")
    assert (code, (tmp_path / "dsek.db").exists()) == (1, False)
    assert "no store at" in err
    assert "No such file or directory: 'a.json'" in treadle("sessions", "import", "a.json").err


def test_a_rejection_tells_the_model_why(treadle, desk, server, effects):
    server.script += [PAY, "I will not."]
    assert treadle("approvals", "reject", waiting(treadle)[2], "too", "much").out == "I will not.\n"
    assert server.requests[1].last.endswith("too much")
    assert effects() == []


def test_a_decision_can_be_recorded_and_resumed_later(treadle, desk, server, effects):
    server.script += [PAY, "Paid."]
    assert treadle(*waiting(treadle), "--record-only").code == 0
    assert effects() == []
    assert treadle("sessions", "resume", "s").out == "Paid.\n"
    assert effects() == ["bob 500"]


def test_a_waiting_call_does_not_run_in_another_folder(treadle, desk, server):
    server.script += [PAY]
    approve = waiting(treadle)
    os.chdir(desk)
    assert "Go on from there" in treadle(*approve, "--agent", "desk").err
    assert "Go on from there" in treadle("chat", "desk", "-c").err
    assert "waiting" in treadle("sessions", "list").out


def test_a_request_that_outlasts_its_turn_is_not_taken_to_another_folder(treadle, desk, server):
    (desk / "tools.py").write_text(
        "from treadle import tool\n"
        "@tool(approval=True, on_message='keep')\ndef pay(to: str, cents: int): ..."
    )
    server.script += [PAY, "It still waits."]
    waiting(treadle)
    treadle("desk", "And?", "-c")
    os.chdir(desk)
    assert "Go on from there" in treadle("desk", "Hello", "-c").err


def test_an_imported_session_runs_only_the_agent_that_the_user_names(
    treadle, desk, server, effects
):
    server.script += [PAY, "Paid."]
    approve = waiting(treadle)
    exported = treadle("sessions", "export", "s").out.encode()
    assert str(desk).encode() not in exported
    assert "already exists" in treadle("sessions", "import", "-", stdin=exported).err
    treadle("sessions", "delete", "s")
    assert treadle("sessions", "import", "-", stdin=b"\xef\xbb\xbf" + exported).out == "s\n"
    assert "--agent" in treadle(*approve).err
    assert effects() == []
    assert treadle(*approve, "--agent", "desk").out == "Paid.\n"


def test_an_operator_settles_a_call_that_a_crash_left_unknown(treadle, desk, server, effects):
    server.script += [Call("ship", {"parcel": "box"}), "I cannot tell.", "Good."]
    command = [sys.executable, "-m", "treadle", "desk", "Ship it", "-s", "s"]
    assert subprocess.run(command, input=b"", capture_output=True).returncode == 9
    assert "unfinished" in treadle("sessions", "list").out
    assert treadle("sessions", "resume", "s").out == "I cannot tell.\n"
    assert "1 unknown outcome" in treadle("sessions", "list").out
    call = re.search(r"unknown: (\w+) ship\(", treadle("sessions", "show", "s").out)[1]
    assert treadle("sessions", "resolve", "s", call, "It left at noon.").code == 0
    assert "unknown" not in treadle("sessions", "list").out
    treadle("desk", "And?", "-c")
    assert "It left at noon." in "".join(server.requests[-1].user_texts)
    assert effects() == ["box"]


def test_resume_takes_a_failed_turn_up_again_but_not_a_finished_one(treadle, desk, server):
    server.script += [Fail(400, "Not now."), "Now."]
    assert treadle("desk", "Hi", "-s", "s").code == 1
    assert treadle("sessions", "resume", "s").out == "Now.\n"
    assert "no turn to resume" in treadle("sessions", "resume", "s").err


def test_show_prints_the_conversation_and_the_exact_request(treadle, desk, server):
    server.script += [Call("add", {"a": 1}), "Two."]
    treadle("desk", "Add", "-s", "s")
    lines = [line for line in treadle("sessions", "show", "s").out.splitlines() if "·" not in line]
    assert lines == ["› Add", "→ add(a=1)", "  ← 2", "Two."]
    for step, seen in enumerate(server.requests, 1):
        assert json.loads(treadle("sessions", "show", "s", "--step", step).out)["body"] == seen.body
    assert "no step 3" in treadle("sessions", "show", "s", "--step", 3).err
    assert "no session 't'" in treadle("sessions", "show", "t").err


def test_a_fork_goes_its_own_way(treadle, desk, server):
    server.default = "Fine."
    treadle("chat", "desk", "-s", "s", stdin=b"one\ntwo\n")
    assert treadle("sessions", "fork", "s", "--turns", "-1", "--id", "t").out == "t\n"
    treadle("desk", "three", "-s", "t")
    assert server.requests[-1].user_texts == ["one", "three"]


def test_delete_removes_all_that_are_named_or_none(treadle, desk, server):
    server.default = "Fine."
    for name in "abc":
        treadle("desk", "Hi", "-s", name)
    assert treadle("sessions", "delete", "a", "slip").code == 1
    assert treadle("sessions", "delete", "b", "c").code == 0
    assert json.loads(treadle("sessions", "list", "--json").out)["id"] == "a"


def test_prune_spares_what_is_recent_or_waits(treadle, desk, server, monkeypatch):
    server.script += [PAY, "Fine."]
    waiting(treadle)
    treadle("desk", "Hi", "-s", "done")
    later = time.time() + 2 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    for unclear in ("1", "6m"):
        assert "not an age" in treadle("sessions", "prune", "--older-than", unclear).err
    assert treadle("sessions", "prune", "--older-than", "1d", "--store", "").code == 2
    assert treadle("sessions", "prune", "--older-than", "3d").out == "Deleted 0 sessions.\n"
    assert treadle("sessions", "prune", "--older-than", "36h").out == "Deleted 1 session.\n"
    assert json.loads(treadle("sessions", "list", "--json").out)["id"] == "s"
