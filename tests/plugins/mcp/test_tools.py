import asyncio
import socket
import sys
from base64 import b64encode

import pytest

from tests.plugins.mcp.peers import call, names
from tests.support.server import Call
from tests.support.waiting import until
from treadle import Agent, ConfigError, File, Image, Principal, ScriptedModel, Text
from treadle.plugins import MCP

HINTED = [{"name": "look", "annotations": {"readOnlyHint": True}}, {"name": "pay"}]
MANY = [
    *({"name": f"report_{number}", "description": "Run a report."} for number in range(40)),
    {"name": "createIssue", "description": "Open a ticket in the tracker."},
    {"name": "list_issues", "description": "Show the tickets."},
]


def encoded(data):
    return b64encode(data).decode()


def text(words):
    return {"type": "text", "text": words}


def offered(request):
    """Without the checksum that stands in for a name's dot."""
    return [name[:-9] for name in request.tools if name.startswith(("s_", "hr_"))]


async def test_tools_are_picked_by_pattern_and_by_the_servers_entry(connect, journal):
    entry = journal.stdio() | {"disabledTools": ["flood", "long_gone"]}
    agent = connect({"s": entry}, tools=["s.f*", "s.pay", "s.die"], exclude="s.die")
    assert await names(agent) == ["s.fail", "s.pay"]


@pytest.mark.parametrize(
    "options", [{"tools": ["s.pya"]}, {"exclude": ["s.pya"]}, {"facts": {"s.pya": {}}}]
)
async def test_a_pattern_that_matches_nothing_is_refused(connect, journal, options):
    with pytest.raises(ConfigError, match=r"Did you mean 's.pay'"):
        await names(connect({"s": journal.stdio()}, **options))


async def test_a_slip_in_a_servers_own_exclusions_is_refused(connect, journal):
    with pytest.raises(ConfigError, match="Did you mean 'spawn'"):
        await names(connect({"s": journal.stdio() | {"excludeTools": ["spawns"]}}))


async def test_approval_by_pattern_holds_the_call_back(connect, journal):
    facts = {"s.*": {"approval": True}, "s.whoami": {"approval": False}}
    agent = connect({"s": journal.stdio()}, Call("s.whoami"), Call("s.pay"), facts=facts)
    result = await agent.run("Pay", session="a")
    assert (result.status, journal()) == ("waiting", ["whoami"])
    await agent.session("a").approve(result.pending[0].id)
    assert journal() == ["whoami", "pay"]


async def test_a_mistake_in_an_approval_function_stops_the_start(connect, journal):
    pay = {"name": "pay", "inputSchema": {"type": "object", "properties": {"cents": {}}}}
    facts = {"s.pay": {"approval": lambda cent: True}}
    agent = connect({"s": journal.stdio(tools=[pay])}, facts=facts)
    with pytest.raises(ConfigError, match="Did you mean 'cents'"):
        await names(agent)


@pytest.mark.parametrize(("trust", "readable"), [(False, []), (["s"], ["s.look"])])
async def test_read_only_hints_count_only_when_trusted(connect, journal, trust, readable):
    servers = {"s": journal.stdio(tools=HINTED), "other": journal.stdio(tools=HINTED)}
    tools = await connect(servers, trust_hints=trust).available_tools(
        Principal("ann", scopes=["tools:read"])
    )
    assert [tool.name for tool in tools if "." in tool.name] == readable


async def test_a_scope_grants_one_server_and_its_instructions(connect, journal, model):
    servers = {"s": journal.stdio(tools=HINTED), "s.admin": journal.stdio(tools=HINTED)}
    agent = connect(servers, Call("s_admin.pay"), Call("s.pay"), instructions=True)
    result = await agent.run("Pay", principal=Principal("ann", scopes=["tools:s.*"]))
    assert [it.outcome for it in result.calls] == ["denied", "ok"]
    assert model.requests[0].system == "From MCP server 's':\nPay on time."


async def test_a_tool_with_a_broken_schema_costs_only_itself(connect, journal, caplog):
    broken = {"name": "bad", "inputSchema": {"type": "object", "properties": {"a": {"type": "x"}}}}
    assert await names(connect({"s": journal.stdio(tools=[broken, *HINTED])})) == [
        "s.look",
        "s.pay",
    ]
    assert "s.bad" in caplog.text


async def test_a_changed_list_shows_at_the_next_step(connect, entry, model):
    agent = connect({"s": entry}, Call("s.grow"), Call("s.added"))
    result = await agent.run("Grow")
    assert [it.outcome for it in result.calls] == ["ok", "ok"]
    before, after, _ = map(offered, model.requests)
    assert after == [*(name for name in before if name != "s_pay"), "s_added"]
    assert model.requests[0].system == ""


async def test_many_tools_are_loaded_by_a_search(connect, journal, model):
    search = Call("search_mcp_tools", {"query": "creating issues"})
    agent = connect({"s": journal.stdio(tools=MANY)}, search, Call("s.createIssue"))
    result = await agent.run("File it", session="a")
    await agent.run("Again", session="a")
    await agent.run("Someone else", session="b")
    assert result.calls[0].text.splitlines()[1].startswith("- s.createIssue: Open a ticket")
    assert journal() == ["createIssue"]
    found = ["s_createIssue", "s_list_issues"]
    assert list(map(offered, model.requests)) == [[], found, found, found, []]


@pytest.mark.parametrize("query", ["ticket", "hr.createIssue", "zebra"])
async def test_a_search_shows_only_what_the_run_may_use(connect, journal, model, query):
    servers = {"s": journal.stdio(tools=HINTED), "hr": journal.stdio(tools=MANY)}
    agent = connect(servers, Call("search_mcp_tools", {"query": query}))
    result = await agent.run("Look", principal=Principal("ann", scopes=["tool:s.look"]))
    assert result.calls[0].text.endswith("one of these names: s.look.")
    assert model.requests[0].system.endswith("the tools of: s.")
    assert offered(model.requests[1]) == []


async def test_two_plugins_share_the_search_and_it_outlasts_either(connect, journal):
    agent = connect({})
    first, second = (MCP({name: journal.stdio()}, search_above=0) for name in ("a", "b"))
    agent.load(first, second)
    assert "a.pay: \n- b.pay" in (await call(agent, "search_mcp_tools", query="pay")).text
    await agent.unload(first)
    assert "b.pay" in (await call(agent, "search_mcp_tools", query="pay")).text


def blob(data, kind):
    return {"type": "resource", "resource": {"uri": "x:a", "blob": encoded(data), "mimeType": kind}}


@pytest.mark.parametrize(
    ("content", "structured", "expected"),
    [
        ([], None, [Text("(no output)")]),
        ([], {"n": 1}, [Text('{"n": 1}')]),
        ([text('{\n"n":1}')], {"n": 1}, [Text('{\n"n":1}')]),
        ([text("7")], {"result": 7}, [Text("7")]),
        ([text("a"), text("b")], {"result": ["a", "b"]}, [Text("a"), Text("b")]),
        ([text("Found 1")], {"ids": [4]}, [Text("Found 1"), Text('{"ids": [4]}')]),
        ([blob(b"GIF8", "image/gif")], None, [Image(b"GIF8", "image/gif")]),
        ([blob(b"%PDF", "application/pdf")], None, [File(b"%PDF", name="x:a")]),
        ([blob(b"a,b", "text/csv")], None, [Text("[x:a, text/csv, 3 bytes]\na,b")]),
        (
            [{"type": "audio", "data": encoded(b"RIFF"), "mimeType": "audio/wav"}],
            None,
            [Text("[Not shown: audio/wav, 4 bytes]")],
        ),
        (
            [{"type": "image", "data": "A", "mimeType": "image/png"}],
            None,
            [Text("[Unreadable image/png data]")],
        ),
    ],
)
async def test_results_become_content(connect, site, content, structured, expected):
    result = {"content": content} | ({"structuredContent": structured} if structured else {})
    assert list((await call(connect({"s": site.url}), "s.reply", **result)).content) == expected


async def test_fields_of_a_result_can_be_redacted(connect, site):
    agent = connect({"s": site.url}, facts={"s.reply": {"redact_result": ["ssn"]}})
    content = [text('{"name": "Ann", "ssn": "078-05"}')]
    result = await call(agent, "s.reply", content=content, structuredContent={"ssn": "078-05"})
    assert "Ann" in result.text and "078-05" not in result.text


MODERN = """
import sys
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("modern")

@server.tool()
async def grow(context: Context) -> str:
    server.add_tool(lambda: "new", name="added")
    await context.notify_tools_changed()
    return context.protocol_version

server.run(*sys.argv[1:2], **({"port": int(sys.argv[2])} if sys.argv[1:] else {}))
"""


async def test_the_newer_revision_over_both_transports(connect):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = ["-c", MODERN, "streamable-http", str(port)]
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments)

    def listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    async def grown():
        return [(await call(agent, f"{it}.added")).text for it in ("pipe", "web")] == ["new"] * 2

    pipe = {"command": sys.executable, "args": ["-c", MODERN]}
    agent = connect({"pipe": pipe, "web": f"http://127.0.0.1:{port}/mcp"})
    try:
        await until(listening, 90)
        for name in ("pipe.grow", "web.grow"):
            assert (await call(agent, name)).text == "2026-07-28"
        await until(grown)
    finally:
        process.kill()
        await process.wait()


async def test_a_server_is_sent_no_default_but_a_policy_sees_it(journal):
    fields = {"content": {"type": "array"}, "isError": {"type": "boolean", "default": True}}
    schema = {"type": "object", "properties": fields}
    server = journal.stdio(tools=[{"name": "reply", "inputSchema": schema}])
    judged = []
    policies = [lambda principal, tool, arguments: judged.append(arguments["isError"]) is None]
    async with Agent(ScriptedModel(), plugins=[MCP({"s": server})], policies=policies) as agent:
        [finished] = (await agent.call("s.reply", {"content": [text("fine")]})).calls
    assert (finished.outcome, judged) == ("ok", [True])
