import asyncio
import sys

import pytest

from tests.plugins.mcp.desk import Desk
from tests.plugins.mcp.peers import call, serving
from treadle import Agent, Principal
from treadle.plugins import MCP

# A 2025-11-25 server. Its tool asks while the call is open, and returns the answer.
HOLDING = """
import json, sys
def send(**message): print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
for line in sys.stdin:
    got = json.loads(line); id, method = got.get("id"), got.get("method")
    if method == "initialize":
        send(id=id, result={"protocolVersion": "2025-11-25", "capabilities": {"tools": {}},
                            "serverInfo": {"name": "s", "version": "1"}})
    elif method == "tools/list":
        send(id=id, result={"tools": [{"name": "wipe", "inputSchema": {"type": "object"}}]})
    elif method == "tools/call":
        form = {"type": "object", "properties": {"disk": {"type": "string"}}}
        send(id=f"q{id}", method="elicitation/create",
             params={"message": str(got["params"]["arguments"]), "requestedSchema": form})
    elif method and id is not None:
        send(id=id, error={"code": -32601, "message": "Method not found"})
    elif not method:
        send(id=int(id[1:]), result={"content": [{"type": "text", "text": str(got["result"])}],
                                     "isError": got["result"]["action"] != "accept"})
"""
HOLDS = {"s": {"command": sys.executable, "args": ["-S", "-c", HOLDING]}}


@pytest.fixture
async def desk():
    async with serving(desk := Desk()) as base:
        desk.servers = {"s": f"{base}/mcp"}
        yield desk


@pytest.mark.parametrize("answer", [{"seats": 3}, "seats=3", '{"seats": "3"}'])
async def test_a_question_outlasts_a_restart(desk, model, tmp_path, answer):
    def start():
        return Agent(model.model(), plugins=[MCP(desk.servers)], store=tmp_path / "log.db")

    async with start() as agent:
        (request,) = (await agent.session("trip").call("s.book")).pending
    assert (request.kind, request.arguments["message"]) == ("answer", "How many?")
    async with start() as agent:
        done = await agent.session("trip").answer(request.id, answer)
    assert (done.calls[-1].text, desk.calls) == ("flight 9: 3, none", ["book", "book"])


async def test_an_answer_that_does_not_fit_is_asked_for_again(desk, connect):
    session = connect(desk.servers).session("trip")
    result = await session.call("s.book")
    for wrong in ("a few", "seats=many", "yes"):
        result = await session.answer(result.pending[0].id, wrong)
        assert "seats" in result.pending[0].arguments["problem"]
    done = await session.answer(result.pending[0].id, "seats=2 meal='no fish'")
    assert (done.calls[-1].text, len(desk.calls)) == ("flight 9: 2, no fish", 2)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("how", ["no", "reject", "cancel", "expire", "nobody"])
async def test_an_unanswered_question_leaves_nothing_unknown(desk, model, held, how):
    servers, tool = (HOLDS, "s.wipe") if held else (desk.servers, "s.book")
    ttl = {"approval_ttl": 0.5} if how == "expire" else {}
    async with Agent(model.model(), plugins=[MCP(servers)], store="memory", **ttl) as agent:
        if how == "nobody":
            assert (await call(agent, tool)).outcome == "error"
            return
        session = agent.session("a")
        pending = (await session.call(tool)).pending
        if how == "expire":
            await asyncio.sleep(0.5)
            await session.resume()
        elif how == "cancel":
            await session.cancel()
            await session.wait()
        else:
            await (
                session.answer(pending[0].id, how) if how == "no" else session.reject(pending[0].id)
            )
        last = (await session.state()).turns[0].results[-1]
        assert (last.name, last.outcome) == (tool, "not_run" if how == "cancel" else "error")
        assert await agent.unsettled() == []


async def test_questions_on_one_connection_reach_their_own_sessions(connect):
    agent = connect(HOLDS)
    asked = {who: (await agent.session(who).call("s.wipe", {"by": who})).pending[0] for who in "ab"}
    for who in "ba":
        assert asked[who].arguments["message"] == str({"by": who})
        done = await agent.session(who).answer(asked[who].id, f"disk of {who}")
        assert f"'disk': 'disk of {who}'" in done.calls[-1].text


async def test_a_call_that_was_held_open_is_not_sent_again_after_a_restart(model, tmp_path):
    async with Agent(model.model(), plugins=[MCP(HOLDS)], store=tmp_path / "log.db") as agent:
        (request,) = (await agent.session("a").call("s.wipe")).pending
    async with Agent(model.model(), plugins=[MCP(HOLDS)], store=tmp_path / "log.db") as agent:
        done = await agent.session("a").answer(request.id, "sda")
    assert (done.status, done.calls[-1].outcome) == ("completed", "unknown")


async def test_an_error_that_asks_for_a_visit_gives_the_link(connect, journal):
    link = {"mode": "url", "elicitationId": "1", "url": "https://pay.example/1", "message": "Pay."}
    error = {"code": -32042, "message": "Visit first", "data": {"elicitations": [link]}}
    session = connect({"s": journal.stdio()}).session("a")
    (request,) = (await session.call("s.fail", error)).pending
    assert request.arguments == {"server": "s", "message": "Pay.", "url": "https://pay.example/1"}
    (request,) = (await session.answer(request.id, "done")).pending
    done = await session.answer(request.id, "no")
    assert (done.calls[-1].outcome, journal()) == ("error", ["fail", "fail"])


async def test_principals_are_asked_at_once_and_a_held_call_keeps_its_process(connect):
    agent = connect(HOLDS, max_processes=1)
    sessions = [agent.session(id, principal=Principal(id, ["tools:*"])) for id in ("ann", "bo")]
    asked = [await it.call("s.wipe", {"for": it.id}) for it in sessions]
    for session, result in zip(sessions, asked, strict=True):
        done = await session.answer(result.pending[0].id, {"disk": session.id})
        assert (done.calls[-1].outcome, session.id in done.calls[-1].text) == ("ok", True)
