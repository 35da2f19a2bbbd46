"""Servers as they are found: each odd entry, tool or block costs only itself."""

import json
import sys

import pytest
from aiohttp import web
from mcp.server.mcpserver import MCPServer

from tests.plugins.mcp.peers import call, names, serving
from treadle.plugins import MCP


def library():
    server = MCPServer("library")
    server.add_tool(lambda title: f"Lent {title}", name="lend")

    @server.resource("shelf://rules")
    def rules() -> str:
        return "No food."

    @server.resource("shelf://books/{id}")
    def book(id: str) -> str:
        return f"Book {id}"

    @server.prompt()
    def review(title: str) -> str:
        return f"Review {title}."

    return server


async def test_a_bad_entry_costs_only_itself(connect, journal, caplog):
    servers = {"a": {"url": ""}, "b": {"command": "${UNSET}"}, "s": journal.stdio()}
    assert "s.pay" in await names(connect(servers, facts={"b.*": {"approval": True}}))
    assert "'a': give it either" in caplog.text and "'b': ${UNSET} is not set" in caplog.text


def test_a_tilde_is_the_home_folder_where_a_shell_would_say_so(monkeypatch):
    monkeypatch.setenv("HOME", "/home/kim")
    (server,) = MCP({"a": {"command": "~/run ~ ~/db ~1.2 a~/b", "env": {"D": "~/d"}}}).servers
    assert [server.command, *server.args] == [
        "/home/kim/run",
        "/home/kim",
        "/home/kim/db",
        "~1.2",
        "a~/b",
    ]
    assert server.env == {"D": "/home/kim/d"}


async def test_an_odd_tool_is_mended_or_named(connect, journal, caplog):
    tools = [
        {"name": "bare", "inputSchema": None},
        {"name": "hinted", "annotations": {"readOnlyHint": []}, "outputSchema": {"type": "array"}},
        {"name": "listed", "inputSchema": {"type": "array"}},
        {"name": 7},
        {"name": "lost", "inputSchema": {"properties": {"a": {"$ref": "#/$defs/absent"}}}},
        {"name": "batch", "execution": {"taskSupport": "required"}},
        {"name": "untyped", "inputSchema": {"properties": {"a": {"type": "string"}}}},
    ]
    assert await names(connect({"s": journal.stdio(tools=tools)})) == [
        "s.bare",
        "s.hinted",
        "s.untyped",
    ]
    assert all(f"tool {name!r} of" in caplog.text for name in ("listed", 7, "batch"))
    assert "s.lost" in caplog.text


async def test_an_odd_result_keeps_what_can_be_read(connect, journal):
    agent = connect({"s": journal.stdio()})
    assert (await call(agent, "s.reply", structuredContent={"n": 4})).text == '{"n": 4}'
    mixed = await call(
        agent, "s.reply", content=[{"type": "video"}, {"type": "text", "text": "Paid."}]
    )
    assert (mixed.outcome, mixed.content[1].text) == ("ok", "Paid.")
    assert "unreadable" in mixed.content[0].text


async def test_null_reaches_a_nullable_field(connect, journal):
    field = {"type": "string", "enum": ["red"], "nullable": True}
    schema = {"properties": {"structuredContent": {"properties": {"colour": field}}}}
    agent = connect({"s": journal.stdio(tools=[{"name": "reply", "inputSchema": schema}])})
    assert (
        await call(agent, "s.reply", structuredContent={"colour": None})
    ).text == '{"colour": null}'


async def test_text_in_front_of_an_answer_is_skipped(connect, journal):
    entry = journal.stdio()
    noisy = "import builtins as b, runpy, sys; p = print\n"
    noisy += "b.print = lambda *a, **k: p('50% {done}', *a, **k)\n"
    noisy += "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    agent = connect({"s": {"command": sys.executable, "args": ["-c", noisy, *entry["args"][1:]]}})
    assert (await call(agent, "s.pay")).text == "pay"


@pytest.mark.parametrize("kind", ["sse", "http", ""])
async def test_the_older_sse_transport_works_whatever_the_file_calls_it(connect, kind):
    async with serving(library().sse_app()) as base:
        agent = connect({"s": {"url": f"{base}/sse", "type": kind}})
        assert (await call(agent, "s.lend", title="Emma")).text == "Lent Emma"
        await agent.aclose()


async def test_an_sse_server_that_restarts_is_connected_to_again(connect):
    async with serving(library().sse_app()) as base:
        agent = connect({"s": {"url": f"{base}/sse", "type": "sse"}})
        await names(agent)
    async with serving(library().sse_app(), int(base.rpartition(":")[2])):
        assert (await call(agent, "s.lend", title="Kim")).text == "Lent Kim"
        await agent.aclose()


@pytest.mark.parametrize(("pattern", "comes"), [("s.pay", True), ("s.pya", False)])
async def test_an_absent_server_joins_later_unless_its_facts_have_a_slip(
    connect, site, monkeypatch, caplog, pattern, comes
):
    monkeypatch.setattr("treadle.plugins.mcp.remote._RETRY_SECONDS", 0)
    site.gate = lambda _: web.Response(status=503)
    agent = connect({"s": site.url}, optional=True, facts={pattern: {"approval": True}})
    assert ((await agent.run("Hi")).text, await names(agent)) == ("Done.", [])
    assert "HTTP 503" in caplog.text
    site.gate = None
    while not (await names(agent) or "Unknown MCP tool 's.pya'" in caplog.text):
        await agent.run("Hi")
    assert [it.name for it in await agent.available_tools() if it.approval] == ["s.pay"] * comes


async def test_resources_and_prompts(connect):
    async with serving(library().streamable_http_app()) as base:
        plain = connect({"s": f"{base}/mcp"})
        assert await names(plain) == ["s.lend"]
        agent = connect({"s": f"{base}/mcp"}, resources=True, prompts=True)
        fixed, templates = (await call(agent, "s.list_resources")).content
        assert json.loads(fixed.text)["resources"][0]["uri"] == "shelf://rules"
        assert "shelf://books/{id}" in templates.text
        assert (await call(agent, "s.read_resource", uri="shelf://books/4")).text.endswith("Book 4")
        assert (await call(agent, "s.read_resource", uri="shelf://none")).outcome == "error"
        assert '"review"' in (await call(agent, "s.list_prompts")).text
        asked = {"name": "review", "arguments": {"title": "Jane Eyre"}}
        assert (await agent.call("s.get_prompt", asked)).calls[0].text == "Review Jane Eyre."
        await plain.aclose()
        await agent.aclose()
