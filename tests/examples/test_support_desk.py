import json
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from examples.support_desk.api import create_api
from examples.support_desk.desk import create_desk
from examples.support_desk.stand_in import StandIn
from tests.support.mcp_serving import connected, served
from treadle import Principal
from treadle.routes import route_tools
from treadle.routes.codegen import generate
from treadle.testing import fake_models, tool_call

ROOT = Path(__file__).parents[2]
ALICE = Principal("alice", ["tools:*"])
REFUND = {"id": 1, "cents": 4900, "reason": "Broken"}


@pytest.fixture
async def desk(tmp_path):
    app = create_desk(tmp_path, "claude-sonnet-5-6")
    tokens = app.state.database.issue_tokens()
    async with app.state.agent as agent, served(app) as url, httpx.AsyncClient() as http:

        async def request(user, path, body=None, **headers):
            headers["Authorization"] = f"Bearer {tokens.get(user)}"
            method = "GET" if body is None else "POST"
            return await http.request(method, url + path, json=body, headers=headers)

        async def approve(user):
            [waiting] = await agent.pending()
            path = f"/chat/api/sessions/{waiting.session}/approvals/{waiting.id}"
            response = await request(user, path, {"approved": True})
            await agent.session(waiting.session).wait()
            return response.status_code

        async def refunded():
            return (await request("alice", "/tickets/1")).json()["refunded_cents"]

        yield SimpleNamespace(
            agent=agent, url=url, tokens=tokens, request=request, approve=approve, refunded=refunded
        )


async def test_the_agent_looks_up_and_replies_as_the_customer_and_never_sees_the_card(desk):
    script = [tool_call("tickets.show", id=1), tool_call("tickets.reply", id=1, text="Hi"), "Done."]
    with fake_models(script) as fakes:
        await desk.agent.run("Note this on my ticket", principal=ALICE, session="s")
    assert json.loads(fakes.calls[0].result)["card"] == "[redacted]"
    ticket = (await desk.request("alice", "/tickets/1")).json()
    assert ticket["replies"] == [{"author": "alice", "text": "Hi"}]


async def test_another_customers_ticket_is_out_of_reach_by_every_path(desk):
    with fake_models([tool_call("tickets.show", id=3), "I cannot find it."]) as fakes:
        await desk.agent.run("Show ticket 3", principal=ALICE, session="s")
    async with connected(f"{desk.url}/mcp", desk.tokens["alice"]) as client:
        over_mcp = (await client.call_tool("tickets_show", {"id": 3})).content[0].text
    assert fakes.calls[0].result == over_mcp == "404 Not Found: You have no ticket 3."
    assert (await desk.request("alice", "/tickets/3")).status_code == 404
    assert (await desk.request("bob", "/chat/api/sessions/s/messages")).status_code == 404
    assert (await desk.request("nobody", "/tickets/1")).status_code == 401


async def test_a_refund_waits_for_the_manager_and_is_audited(desk):
    with fake_models([tool_call("refunds.create", **REFUND), "Not yet.", "Refunded."]):
        await desk.agent.run("Refund my kettle", principal=ALICE, session="s")
        await desk.agent.run("Any news?", principal=ALICE, session="s")
        assert [await desk.approve("alice"), await desk.approve("bob")] == [403, 403]
        assert await desk.refunded() == 0
        assert await desk.approve("manager") == 204
    assert await desk.refunded() == 4900
    *_, record = (await desk.request("manager", "/audit")).json()
    assert (record["principal"], record["approver"], record["outcome"]) == (
        "alice",
        "manager",
        "ok",
    )
    assert (await desk.request("alice", "/audit")).status_code == 403


async def test_a_refund_over_mcp_waits_for_the_same_manager_and_obeys_the_apps_rules(desk):
    async with connected(f"{desk.url}/mcp", desk.tokens["alice"]) as client:
        for arguments, words in [(REFUND, '"cents":4900'), (REFUND | {"cents": 1}, "Only 0 cents")]:
            waiting = await client.call_tool("refunds_create", arguments)
            assert waiting.structured_content["status"] == "pending"
            await desk.approve("manager")
            assert words in (await client.call_tool("refunds_create", arguments)).content[0].text
    assert await desk.refunded() == 4900


async def test_a_customer_cannot_go_round_the_manager(desk):
    response = await desk.request("alice", "/tickets/1/refunds", REFUND, **{"Idempotency-Key": "k"})
    assert (response.status_code, await desk.refunded()) == (403, 0)


async def test_it_remembers_a_customer_after_a_restart_and_tells_no_other(tmp_path):
    async with create_desk(tmp_path, StandIn()).state.agent as agent:
        await agent.run("Remember that I am away on Fridays", principal=ALICE, session="a")
    async with create_desk(tmp_path, StandIn()).state.agent as agent:
        to_alice = await agent.run("What do you remember?", principal=ALICE, session="b")
        to_bob = await agent.run("What do you remember?", principal=Principal("bob"), session="c")
    assert (to_alice.text, to_bob.text) == ("- I am away on Fridays", "Nothing yet.")


def test_the_typed_module_is_up_to_date():
    written = (ROOT / "examples/support_desk/app_tools.py").read_text()
    assert written == generate(route_tools(create_api()))


async def test_it_serves_a_conversation_with_no_key(tmp_path):
    command = [sys.executable, "-m", "examples.support_desk", "--port", "0", "--data", tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            link = next(line.split()[1] for line in server.stdout if line.startswith("alice"))
            url = re.match(r"http://[^/]+", link)[0]
            async with httpx.AsyncClient(
                base_url=url, follow_redirects=True, timeout=60
            ) as browser:
                assert "<html" in (await browser.get(link)).text
                sent = await browser.post("/chat/api/sessions", json={"text": "list my tickets"})
                events = f"/chat/api/sessions/{sent.json()['session']}/events"
                async with browser.stream("GET", events) as stream:
                    async for line in stream.aiter_lines():
                        if "Where is my teapot?" in line:
                            break
                    else:
                        pytest.fail("The stream ended with no answer.")
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
