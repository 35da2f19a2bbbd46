import asyncio
import getpass
import hmac
import json
import os
import subprocess
import sys

import httpx
import pytest
from fastapi import FastAPI
from mcp import Client, MCPError, StdioServerParameters
from pydantic import BaseModel

from tests.support.mcp_serving import connected, served
from treadle import Agent, Principal, tool
from treadle.mcp_server import mcp_app
from treadle.plugins import Todos

USERS = {"all": Principal("a", ["tools:*"]), "reader": Principal("r", ["tools:read"])}
LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


class Sum(BaseModel):
    total: int


def authenticate(token):
    return next((USERS[known] for known in USERS if hmac.compare_digest(token, known)), None)


def calculator():
    def add(a: int) -> Sum:
        return Sum(total=a + 1) if a else {"wrong": 1}

    def fail():
        raise RuntimeError("db-secret")

    tools = [
        tool(add, name="math.add", read_only=True),
        tool(lambda: "dotted", name="a.b"),
        tool(lambda: "plain", name="a_b"),
        fail,
    ]
    return mcp_app(Agent(tools=tools, plugins=[Todos()]), authenticate, origins=["https://ok.test"])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": b"Bearer \xe9"}, 401),
        ({"Authorization": "Basic all"}, 401),
        ({"Authorization": "bearer all", "Host": "desk.test"}, 200),
        ({"Authorization": "Bearer all", "Origin": "https://ok.test"}, 200),
        ({"Authorization": "Bearer all", "Origin": "https://other.test"}, 403),
        ({"Origin": "https://other.test"}, 403),
    ],
)
async def test_a_request_needs_a_token_and_a_known_origin(headers, status):
    async with served(calculator()) as url, httpx.AsyncClient() as http:
        response = await http.post(url, json=LIST, headers=headers)
    assert response.status_code == status
    assert ("www-authenticate" in response.headers) == (status == 401)


async def test_an_oversized_body_is_refused():
    headers = {"Authorization": "Bearer all"}
    async with served(calculator()) as url, httpx.AsyncClient(headers=headers) as http:
        assert (await http.post(url, json=LIST | {"id": "x" * 5_000_000})).status_code == 413


async def test_a_client_that_cancels_stops_a_read_only_call():
    started, stopped = asyncio.Event(), asyncio.Event()

    @tool(read_only=True)
    async def watch():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with served(mcp_app(Agent(tools=[watch]), USERS.get)) as url:
        async with connected(url, "all") as client:
            call = asyncio.create_task(client.call_tool("watch"))
            await started.wait()
            call.cancel()
            await asyncio.wait([call])
        await asyncio.wait_for(stopped.wait(), 30)


async def test_a_caller_is_shown_only_what_it_may_use():
    app = FastAPI()
    app.mount("/mcp", calculator())
    async with served(app) as url, connected(f"{url}/mcp/", "reader") as client:
        [add] = (await client.list_tools()).tools
        assert (add.name, add.title, add.annotations.read_only_hint) == (
            "math_add",
            "math.add",
            True,
        )
        assert add.output_schema["required"] == ["total"]
        assert (await client.call_tool(add.name, {"a": 1})).structured_content == {"total": 2}
        assert "does not fit" in (await client.call_tool(add.name, {"a": 0})).content[0].text


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
async def test_a_tool_that_is_not_served_and_a_cursor_are_invalid_params(mode):
    async with served(calculator()) as url, connected(url, "reader", mode=mode) as client:
        for name in ("nothing", "write_todos"):
            with pytest.raises(MCPError, match=r"Known: math_add\.$") as caught:
                await client.call_tool(name, {"todos": []})
            assert caught.value.code == -32602
        with pytest.raises(MCPError, match="one page"):
            await client.list_tools(cursor="2")


async def test_a_tool_that_may_answer_pending_lists_no_output_schema():
    @tool(approval=True, idempotent=True)
    def pay() -> Sum: ...

    app = mcp_app(Agent(tools=[pay], store="memory"), USERS.get)
    async with served(app) as url, connected(url, "all") as client:
        assert (await client.list_tools()).tools[0].output_schema is None


async def test_names_that_would_collide_stay_apart_and_exceptions_stay_private():
    async with served(calculator()) as url, connected(url, "all") as client:
        names = {it.title: it.name for it in (await client.list_tools()).tools}
        assert list(names) == ["math.add", "a.b", "a_b", "fail"]
        said = [(await client.call_tool(names[it])).content[0].text for it in list(names)[1:]]
    assert [text.partition(" Whether")[0] for text in said] == [
        "dotted",
        "plain",
        "The tool failed with RuntimeError.",
    ]


AGENT = """
from pathlib import Path
from treadle import Agent, Context, tool
print("noise at import")

@tool(read_only=True)
def whoami(context: Context):
    print("noise in a tool")
    return context.principal.id

@tool(approval=True)
def pay():
    return f"paid in {Path.cwd().name}"

agent = Agent(tools=[whoami, pay], store="desk.db")
"""
TREADLE = ["-c", "from treadle.cli import main; main()"]


def client_in(folder, agent, **options):
    words = [*TREADLE, "mcp", f"{agent}:agent", "--store", str(agent.with_suffix(".db"))]
    server = StdioServerParameters(
        command=sys.executable, args=words, cwd=folder, env={**os.environ}
    )
    return Client(server, **options)


async def test_the_local_user_approves_from_a_terminal_for_one_folder_only(tmp_path):
    agent, first, second = tmp_path / "desk.py", tmp_path / "first", tmp_path / "second"
    agent.write_text(AGENT)
    first.mkdir()
    second.mkdir()
    async with client_in(first, agent) as client, client_in(second, agent, mode="legacy") as other:
        assert (await client.call_tool("whoami")).content[0].text == f"local:{getpass.getuser()}"
        id = (await client.call_tool("pay")).structured_content["id"]
        approve = [sys.executable, *TREADLE, "approvals", "approve", id, "--store", "desk.db"]
        subprocess.run(approve, cwd=tmp_path, check=True)
        assert (await other.call_tool("pay")).structured_content["status"] == "pending"
        assert (await client.call_tool("pay")).content[0].text == "paid in first"


def test_standard_output_carries_only_the_protocol(tmp_path):
    (tmp_path / "desk.py").write_text(AGENT)
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
    requests = [
        ("initialize", hello | {"clientInfo": {"name": "test", "version": "1"}}),
        ("tools/call", {"name": "whoami"}),
        ("tools/list", {}),
    ]
    words = [sys.executable, *TREADLE, "mcp", "desk:agent", "--scope", "tools:read"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*words, "--principal", "carol"], cwd=tmp_path, **pipes) as server:
        results = []
        for method, params in requests:
            request = LIST | {"id": method, "method": method, "params": params}
            print(json.dumps(request), file=server.stdin, flush=True)
            results.append(json.loads(server.stdout.readline())["result"])
        assert server.communicate(timeout=60)[0] == ""
    assert server.returncode == 0
    assert results[1]["content"][0]["text"] == "carol"
    assert [it["name"] for it in results[2]["tools"]] == ["whoami"]
