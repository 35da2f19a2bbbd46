import pytest

from tests.support.server import Call

APP = """
from fastapi import FastAPI, Request

from treadle.routes import expose, principal_of, route_tools

app = FastAPI()

@app.get("/me")
@expose("me")
def me(request: Request) -> str:
    return principal_of(request).id

@app.post("/close")
@expose("close", approval=True)
def close(request: Request) -> str:
    return f"closed for {principal_of(request).id}"

me, close = route_tools(app, ["me", "close"])
__all__ = ["me", "close"]
"""


@pytest.fixture(autouse=True)
def routes(desk):
    (desk / "tools.py").write_text(APP)


@pytest.mark.parametrize("words", [("run", "desk", "Hi"), ("chat", "desk"), ("call", "desk", "me")])
def test_a_route_with_no_principal_names_the_flag(treadle, words):
    code, _, err = treadle(*words)
    assert code == 1
    assert "--principal ID" in err


def test_call_acts_for_a_principal_within_its_scopes(treadle):
    assert "ann" in treadle("call", "desk", "me", "--principal", "ann").out
    assert treadle("call", "desk", "close", "--principal", "ann", "--scope", "tools:read").code == 1
    code, _, err = treadle("call", "desk", "close", "--principal", "ann")
    assert code == 3
    assert "closed for ann" in treadle("approvals", "approve", err.split()[-1]).out


def test_a_session_keeps_its_principal_and_scopes(treadle, server):
    server.script += [Call("me", {}), "Ann.", "Bob.", "Again.", "Again."]
    treadle("desk", "one", "-s", "s", "--principal", "ann", "--scope", "tools:read")
    assert "ann" in server.requests[1].last
    treadle("desk", "other", "--principal", "bob")
    assert treadle("desk", "two", "-c", "--principal", "ann").code == 0
    assert treadle("desk", "three", "-s", "s").code == 0
    assert server.requests[-1].user_texts == ["one", "two", "three"]
    assert [len(seen.tools) for seen in server.requests] == [1, 1, 2, 1, 1]
    assert "does not belong to 'bob'" in treadle("desk", "x", "-s", "s", "--principal", "bob").err


def test_a_new_session_in_a_chat_has_the_same_principal(treadle, server):
    server.script += [Call("me", {}), "Ann."]
    words = ("chat", "desk", "--principal", "ann", "--scope", "tool:me")
    _, out, err = treadle(*words, stdin=b"/tools\n/new\nWho?")
    assert (out, "close" in err) == ("Ann.\n", False)
    assert "ann" in server.requests[1].last


def test_a_scope_needs_a_principal(treadle):
    assert "Say who acts" in treadle("desk", "Hi", "--scope", "tools:read").err


def test_memory_with_no_owner_names_remedies_that_work_here(treadle, desk, server):
    (desk / "tools.py").write_text("")
    stack = desk / "treadle.yml"
    before = stack.read_text() if stack.exists() else ""
    stack.write_text(f"{before}\nplugins: [memory]")
    server.script += ["Hello.", "Hello."]
    code, _, err = treadle("run", "desk", "Hi")
    assert (code, "--principal ID" in err) == (1, True)
    assert treadle("run", "desk", "Hi", "--principal", "ann").code == 0
    stack.write_text(f"{before}\nplugins:\n  - {err.split('`')[1]}")
    assert treadle("run", "desk", "Hi").code == 0
