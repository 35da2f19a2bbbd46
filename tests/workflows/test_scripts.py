"""Code mode: scripts that a model writes."""

import asyncio
import json
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

import pytest
from fastapi import FastAPI, HTTPException
from pydantic import BaseModel, SecretStr

from tests.support.waiting import until
from treadle import (
    Agent,
    ConfigError,
    Principal,
    ProxyTool,
    ScriptedModel,
    ToolCall,
    ToolError,
    tool,
)
from treadle.plugins import MCP, AskUser, CodeMode, Compaction
from treadle.routes import expose, route_tools
from treadle.testing import crash_test, replay


def script(code):
    return ToolCall("", "run_code", {"code": code})


@pytest.fixture
async def coder(tmp_path):
    """Agents on one SQLite file. Each has its own store, as a new process would."""
    made = []

    def make(tools, *replies, plugins=(), limits=None, **options):
        model = ScriptedModel(*replies, "Done.")
        plugins = [CodeMode(**limits or {}), *plugins]
        made.append(Agent(model, tools=tools, plugins=plugins, store=tmp_path / "s.db", **options))
        make.requests = model.requests
        return made[-1]

    yield make
    for agent in made:
        await agent.aclose(grace=0)


@pytest.fixture
def run(coder):
    async def run(code, *tools, **options):
        return (await coder(tools, script(code), **options).run("Go.", session="a")).calls[-1]

    return run


def shown(request):
    return next(it.description for it in request.tools if it.name == "run_code")


@dataclass
class Order:
    id: int
    state: Literal["open", "paid"]


@tool(read_only=True)
async def order(id: int) -> Order:
    if id < 0:
        raise ToolError("No such order.")
    return Order(id, "paid" if id % 2 else "open")


async def test_the_model_sees_stubs_and_hears_only_the_scripts_output(coder, world):
    code = """
for id in range(4):
    if (await order(id))["state"] == "paid":
        print(await pay(f"o{id}", cents=id))
{"seen": {4}}"""
    records = []
    agent = coder(
        [order, world.pay], script(code), plugins=[lambda it: it.on_audit(records.append)]
    )
    result = await agent.run("Go.")
    assert world.done == ["o1", "o3"]
    names = ["order", "order", "pay"] * 2 + ["run_code"]
    assert [it.name for it in result.calls] == names
    assert [it.tool for it in records if it.outcome == "ok"] == names
    [heard] = coder.requests[1].messages[-1].parts
    assert heard.content[0].text == 'receipt 1\nreceipt 2\n{"seen":[4]}'
    assert "async def pay(to: str, cents: int = ...) -> str" in shown(coder.requests[0])
    assert 'state: Literal["open", "paid"]' in shown(coder.requests[0])


@pytest.mark.parametrize(
    "mistake", ["await pay(7)", "pay('b')", "(await order(1))['stat']", "await pai('b')", "def ("]
)
async def test_a_mistake_is_found_before_anything_runs(run, world, mistake):
    end = await run(f"await pay('a')\n{mistake}", order, world.pay)
    assert (end.outcome, world.done) == ("error", [])
    assert "main.py:2" in end.text


async def test_a_call_that_is_never_awaited_never_runs(run, world):
    await run("calls = [pay('a'), pay('b')]\nawait calls[1]", world.pay)
    assert world.done == ["b"]


async def test_a_variable_may_have_the_name_of_a_built_in(run):
    code = "[(await order(id))['id'] + max + input for id, max, input in [(1, 2, 3)]], min(4, 5)"
    assert (await run(code, order)).text == "[[6],4]"


class Login(BaseModel):
    password: SecretStr


@pytest.mark.parametrize(
    ("value", "seen"),
    [
        ("123", "'123'"),
        ('{"a": 1}', """'{"a": 1}'"""),
        ("", "''"),
        (None, "None"),
        (False, "False"),
        ([], "[]"),
        (1.5, "1.5"),
        (Login(password="hunter2"), "{'password': '**********'}"),
    ],
)
async def test_a_result_keeps_its_type_and_its_secrets(run, tmp_path, value, seen):
    assert (await run("repr(await get())", tool(lambda: value, name="get"))).text == seen
    assert not any(b"hunter2" in it.read_bytes() for it in tmp_path.glob("s.db*") if it.is_file())


async def test_a_script_gets_a_long_result_whole_and_without_redacted_fields(run):
    def rows():
        return [{"n": n, "pin": "x4711"} for n in range(9000)]

    def price() -> Decimal:
        return Decimal("1.10")

    code = "found = await rows()\n[len(found), 'x4711' in str(found), await price()]"
    end = await run(code, tool(rows, redact_result=["pin"]), price)
    assert end.text == '[9000,false,"1.10"]'


async def test_names_that_python_refuses_are_respelled(run):
    fields = {"properties": {"from": {"type": "string"}, "max-hits": {}}, "required": ["from"]}
    tools = [ProxyTool(name, "", fields, lambda given, name=name: [name, given]) for name in NAMES]
    code = "[await a_b('x'), await a_b_(from_='y', max_hits=2), await import_('z'), await x2fa('')]"
    assert json.loads((await run(code, *tools)).text) == [
        ["a_b", {"from": "x"}],
        ["a-b", {"from": "y", "max-hits": 2}],
        ["import", {"from": "z"}],
        ["2fa", {"from": ""}],
    ]


NAMES = ["a-b", "a_b", "import", "2fa"]


async def test_an_odd_schema_costs_only_its_own_types(run):
    odd = ProxyTool("odd", "", {}, lambda given: [1])
    odd.data_schema = {"properties": ["a"]}
    assert (await run("[await odd(), (await order(1))['id']]", odd, order)).text == "[[1],1]"


async def test_gather_runs_reads_side_by_side_and_effects_one_by_one_in_order(run):
    together, seen = asyncio.Barrier(5), []

    async def read(n: int) -> int:
        await together.wait()
        return n

    async def write(n: int) -> None:
        seen.append(n)
        await asyncio.sleep(0.002 * (5 - n))
        seen.append(n)

    code = """import asyncio
async def both(n: int):
    await write(await read(n))
    return n
await asyncio.gather(*[both(n) for n in range(5)])"""
    assert (await run(code, tool(read, read_only=True), write)).text == "[0,1,2,3,4]"
    assert seen == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


async def test_effects_behind_a_failure_in_gather_do_not_run(run, world):
    code = "import asyncio\nawait asyncio.gather(pay('a'), order(-1), pay('b'))"
    assert "No such order" in (await run(code, order, world.pay)).text
    assert world.done == ["a"]


async def test_a_script_waits_for_each_approval_with_the_same_clock_and_dice(coder, world):
    code = """import random, time
mark = f"{random.random()} {time.time()}"
await mail(mark)
for to in "ab":
    try:
        await pay(to)
    except ToolError as error:
        print(error)
mark"""
    tools = [world.mail, tool(world.pay, approval=True)]
    [first] = (await coder(tools, script(code)).run("Go.", session="a")).pending
    assert (first.tool, first.arguments["to"]) == ("pay", "a")
    [second] = (await coder(tools).session("a").reject(first.id, "Too much.")).pending
    result = await coder(tools).session("a").approve(second.id)
    refusal, mark = result.calls[-1].text.splitlines()
    assert "Too much." in refusal
    assert world.done == [f"mail {mark}", "b"]


async def test_a_script_that_takes_another_path_on_resuming_is_stopped(coder, world):
    code = "await mail(str(await a_b()))\nawait pay('a')"
    tools = [world.mail, tool(world.pay, approval=True), tool(lambda: 1, name="a.b")]
    [request] = (await coder(tools, script(code)).run("Go.", session="a")).pending
    result = await coder([*tools, tool(lambda: 2, name="a_b")]).session("a").approve(request.id)
    assert "another path" in result.calls[-1].text
    assert world.done == ["mail 1"]


@pytest.mark.parametrize("again", [script("await pay('a')"), ToolCall("", "pay", {"to": "a"})])
async def test_the_effects_of_a_failed_script_are_told_and_not_repeated_unasked(
    coder, world, again
):
    failing = script("print('half')\nawait pay('a')\nawait order(-1)")
    agent = coder([order, world.pay], failing, script("await pay('b')"), again)
    result = await agent.run("Go.", session="a")
    told = result.steps[0].calls[0].text
    assert all(it in told for it in ('- pay({"to":"a"}): receipt 1', "No such order", "half"))
    assert world.done == ["a", "b"]
    assert "already had its effect" in result.pending[0].reason
    await agent.session("a").approve(result.pending[0].id)
    assert world.done == ["a", "b", "a"]


async def test_a_script_that_is_sent_again_is_a_new_call(coder, world):
    await coder([world.pay], *[script("await pay('a')")] * 2).run("Go.")
    assert world.done == ["a", "a"]


async def test_a_script_cannot_catch_an_unknown_outcome(run, world):
    def wire() -> None:
        raise ConnectionResetError

    end = await run("try:\n  await wire()\nexcept Exception:\n  await pay('a')", wire, world.pay)
    assert (end.outcome, world.done) == ("error", [])
    assert "Outcome unknown" in end.text


async def test_a_withdrawn_script_tells_of_its_effects_and_guards_them(coder, world):
    tools, code = [world.mail, tool(world.pay, approval=True)], "await mail('x')\nawait pay('a')"
    await coder(tools, script(code)).run("Go.", session="a")
    agent = coder(tools, script(code))
    result = await agent.run("Do it all again.", session="a")
    assert '- mail({"to":"x"})' in coder.requests[0].messages[2].parts[0].content[0].text
    assert (result.pending[0].tool, world.done) == ("mail", ["mail x"])
    assert not await agent.unsettled()


async def test_a_cancel_stops_a_script_that_computes(coder, world):
    endless = script("await pay('a')\nwhile True: pass")
    session = coder([world.pay], endless, limits={"max_seconds": 3000}).session("a")
    running = asyncio.create_task(session.run("Go."))
    await until(lambda: world.done)
    await asyncio.sleep(0.05)
    await session.cancel()
    result = await running
    assert result.status == "cancelled" and "receipt 1" in result.calls[-1].text


async def test_a_sub_agent_in_a_script_can_wait_for_approval(coder, world):
    model = ScriptedModel(ToolCall("", "pay", {"to": "a"}), "Paid.")
    clerk = Agent(model, name="clerk", tools=[tool(world.pay, approval=True)])
    agent = coder([clerk.as_tool()], script("(await clerk('Pay a.')).upper()"))
    [request] = (await agent.run("Go.", session="a")).pending
    assert (await agent.session("a").approve(request.id)).calls[-1].text == "PAID."


async def test_a_script_can_ask_the_user_and_cannot_end_the_turn(coder, world):
    tools, code = [world.pay, tool(world.mail, ends_turn=True)], "await pay(await ask_user('Who?'))"
    agent = coder(tools, script(code), plugins=[AskUser()])
    assert (await agent.run("Go.", session="a")).status == "waiting"
    assert (await agent.run("[7]", session="a")).text == "Done."
    assert world.done == ["[7]"] and "mail" not in shown(coder.requests[0])


async def test_a_script_has_only_the_rights_of_its_run(coder, world):
    tries = ["await pay('a')", "await pay('a')  # type: ignore", "await order(2)"]
    policy = [lambda who, tool, given: given.get("id") != 2]
    agent = coder([order, world.pay], *map(script, tries), policies=policy)
    result = await agent.run("Go.", principal=Principal("eve", ["tools:read"]))
    assert [it.outcome for it in result.calls] == ["error", "error", "denied", "error"]
    assert "pay" not in shown(coder.requests[0]) and not world.done


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("open('FILE').read()", "PermissionError"),
        ("import os\nos.environ['SHOP_KEY']", "not supported"),
        ("import socket", "Cannot resolve"),
        ("import time\ntime.sleep(1)", "not supported"),
        ("while True: pass", "time limit"),
        ("len('x' * 10**9)", "MemoryError"),
        ("for n in range(9):\n  try: await order(n)\n  except Exception: pass", "at most 5 calls"),
        ("for _ in range(99): print('x' * 99)", "MemoryError"),
        ("await pay('x' * 2000)", "longer than 1000"),
        ("['x' * 100_000] * 100_000", "failed"),
        ("[[[0] * 2000] * 2000] * 2000", "failed"),
    ],
)
async def test_a_script_is_confined_and_limited(run, world, tmp_path, monkeypatch, code, told):
    monkeypatch.setenv("SHOP_KEY", "private")
    (file := tmp_path / "note").write_text("private")
    limits = {
        "max_seconds": 0.2 if "True: pass" in code else 30,
        "max_calls": 5,
        "max_output": 1000,
    }
    end = await run(code.replace("FILE", file.as_posix()), order, world.pay, limits=limits)
    assert end.outcome == "error" and told in end.text and "private" not in end.text


async def test_waiting_is_not_computing(run):
    async def slow() -> int:
        return await asyncio.sleep(1.2, 7)

    assert (await run("await slow()", slow, limits={"max_seconds": 1}, tool_timeout=9)).text == "7"


def test_a_bad_limit_is_named():
    with pytest.raises(ConfigError, match="max_calls"):
        CodeMode(max_calls=0)


async def test_compaction_keeps_a_line_for_an_effect_inside_a_script(coder, world):
    code = script("await pay('ann'[::-1] + 'x')\nNone")
    agent = coder([world.pay], code, *["Well. " * 300] * 5, plugins=[Compaction(summarise=False)])
    session = agent.session("a")
    for _ in range(5):
        await session.run("Go on.")
    await agent.services["compaction"].compact(session)
    await session.run("And now?")
    notes = coder.requests[-1].messages[0].text
    assert "nnax" in notes and "receipt 1" in notes


async def test_route_tools_give_their_json(coder):
    app = FastAPI()

    @app.get("/orders/{id}")
    @expose("orders.get")
    def get(id: int) -> Order:
        if id > 5:
            raise HTTPException(404)
        return Order(id, "open")

    @app.get("/name")
    @expose("shop.name")
    def name() -> str:
        return "42"

    code = """
try:
    await orders_get(6)
except ToolError as error:
    print(error)
[(await orders_get(id=2))["state"], await shop_name()]"""
    agent = coder(route_tools(app), script(code))
    result = await agent.run("Go.", principal=Principal("ann", ["tools:*"]))
    assert "404" in result.calls[-1].text and result.calls[-1].text.endswith('["open","42"]')


SERVER = """
from mcp.server import MCPServer
from pydantic import BaseModel
server = MCPServer("stock")
class Item(BaseModel):
    sku: str
@server.tool(name="list-items")
def items(count: int) -> list[Item]:
    "List the items in stock."
    return [Item(sku=f"s{n}") for n in range(count)]
@server.tool(structured_output=False)
def version():
    return "1.10"
server.run()
"""


async def test_the_tools_of_a_real_mcp_server_load_on_demand_and_give_their_data(coder):
    servers = {"stock": {"command": sys.executable, "args": ["-c", SERVER]}}
    code = """
found = [[it["sku"] for it in (await stock_list_items(n))["result"]] for n in range(3)]
[found, await stock_version()]"""
    search = ToolCall("", "search_mcp_tools", {"query": "items"})
    plugins = [MCP(servers, search_above=0)]
    agent = coder([], search, script(code), plugins=plugins, approver=lambda request: True)
    result = await agent.run("Go.")
    assert result.calls[-1].text == '[[[],["s0"],["s0","s1"]],"1.10"]'
    assert "stock_list_items" not in shown(coder.requests[0])
    assert "stock_list_items(count: int)" in shown(coder.requests[1])
    assert "sku: str" in shown(coder.requests[1])


def test_it_runs_under_run_sync(world):
    model = ScriptedModel(script("await pay('a') + str(await two())"), "Done.")
    agent = Agent(model, tools=[world.pay, tool(lambda: 2, name="two")], plugins=[CodeMode()])
    assert agent.run_sync("Go.").calls[-1].text == "receipt 12"


async def test_a_crash_at_any_append_repeats_nothing(world):
    code = """import asyncio
await asyncio.gather(order(1), order(2), mail("x"))
await pay("a")"""
    tools = [order, world.mail, tool(world.pay, approval=True)]
    await crash_test(
        lambda: Agent(tools=tools, plugins=[CodeMode()]),
        [script(code), "Done."],
        effects=lambda: list(world.done),
        reset=world.done.clear,
    )


async def test_a_saved_session_with_a_script_can_be_replayed(coder, world):
    agent = coder([order, tool(world.pay, approval=True)], script("await order(1)\nawait pay('a')"))
    [request] = (await agent.run("Go.", session="a")).pending
    await agent.session("a").approve(request.id)
    await replay(agent, agent.session("a"))
    assert world.done == ["a"]


PROGRAM = """
import asyncio, os, signal, sys
from treadle import Agent, ScriptedModel, ToolCall, tool
from treadle.plugins import CodeMode

def die_if(moment):
    if sys.argv[1] == moment:
        os.kill(os.getpid(), signal.SIGKILL)

def act(what: str) -> None:
    print(what, flush=True)

async def main():
    code = "await act('pack')\\nawait look()\\nawait pay('pay')\\nawait act('send')"
    reply = "Done." if sys.argv[1] == "never" else ToolCall("", "run_code", {"code": code})
    look = tool(lambda: die_if("running"), name="look", read_only=True)
    tools = [act, look, tool(act, name="pay", approval=True)]
    agent = Agent(ScriptedModel(reply), tools=tools, plugins=[CodeMode()], store="s.db")
    [request] = (await agent.run("Go.", session="a", id="1")).pending
    die_if("waiting")
    print((await agent.session("a").approve(request.id)).text)

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no SIGKILL.")
def test_a_script_outlasts_a_kill_as_it_runs_and_another_as_it_waits(tmp_path):
    lives = [
        subprocess.run([sys.executable, "-c", PROGRAM, moment], cwd=tmp_path, capture_output=True)
        for moment in ("running", "waiting", "never")
    ]
    heard = [(it.returncode, it.stdout.split()) for it in lives]
    assert heard == [(-9, [b"pack"]), (-9, []), (0, [b"pay", b"send", b"Done."])]
