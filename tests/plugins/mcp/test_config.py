import json
import sys

import pytest

from treadle import ConfigError
from treadle.agent import load_agent
from treadle.plugins import MCP

ENTRY = {"command": "npx", "args": ["-y", "pkg"], "env": {"PORT": "80"}}
CLEAN = json.dumps({"mcpServers": {"a": ENTRY}}, indent=2)
STACK = """
plugins:
  - MCP:
      servers: mcp.json
      tools: [s.pay]
      trust_hints: [s]
      facts: {s.pay: {approval: true}}
"""


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff\n" + CLEAN.replace("\n", "\r\n"),
        "// Ours, see https://example.com\n" + CLEAN.replace('"pkg"', '"pkg", /* pinned */'),
        CLEAN.replace("mcpServers", "MCPServers").replace("command", "Command"),
        CLEAN.replace('"80"', "80"),
        CLEAN.replace('"80"', '"${env:THE_PORT}"').replace("pkg", "${UNSET:-pkg}"),
        CLEAN.replace('"80"', '"{env:THE_PORT}"'),
        json.dumps({"a": ENTRY | {"autoApprove": ["x"], "timeout": 60, "url": None}}),
        json.dumps({"inputs": [], "servers": {"a": ENTRY | {"type": "stdio"}}}),
        json.dumps({"editor.tabSize": 2, "mcp": {"servers": {"a": ENTRY}}}),
        json.dumps({"mcp": {"a": {"command": ["npx", "-y", "pkg"], "environment": {"PORT": 80}}}}),
        json.dumps({"mcpServers": {"a": {"command": "npx -y 'pkg'", "env": {"PORT": "80"}}}}),
        json.dumps({"mcpServers": {"a": ENTRY, "b": {"url": "${UNSET}", "disabled": True}}}),
    ],
)
def test_a_file_as_other_clients_save_it_means_the_same(tmp_path, monkeypatch, saved):
    monkeypatch.setenv("THE_PORT", "80")
    (tmp_path / "mcp.json").write_bytes(saved.encode())
    (server,) = MCP(tmp_path / "mcp.json").servers
    assert (server.name, server.cwd) == ("a", str(tmp_path))
    assert {"command": server.command, "args": server.args, "env": server.env} == ENTRY


def test_a_number_is_passed_on_as_it_was_typed(tmp_path):
    (tmp_path / "mcp.json").write_text('{"a": {"command": "uvx", "args": ["--python", 3.10]}}')
    assert MCP(tmp_path / "mcp.json").servers[0].args == ["--python", "3.10"]


def test_a_command_line_keeps_its_backslashes_and_loses_its_quotes_on_windows(monkeypatch):
    with monkeypatch.context() as windows:
        windows.setattr("os.sep", "\\")
        (server,) = MCP({"a": r'node "C:\My Tools\a.js" C:\data'}).servers
    assert server.args == [r"C:\My Tools\a.js", r"C:\data"]


def test_paths_start_at_the_project_that_holds_the_file(tmp_path):
    entry = {"command": sys.executable, "args": ["${workspaceFolder}"], "envFile": ".env"}
    (tmp_path / ".env").write_text("KEY=1\n")
    (tmp_path / ".vscode").mkdir()
    (tmp_path / ".vscode/mcp.json").write_text(json.dumps({"servers": {"a": entry}}))
    (server,) = MCP(tmp_path / ".vscode/mcp.json").servers
    assert (server.args, server.env) == ([str(tmp_path)], {"KEY": "1"})


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        ('// note\n{"a": {"url" "x"}}', "line 2 column 14"),
        ('{"a": "one", "a": "two"}', "'a' is given twice"),
        ('{"servers": {"a.b": "one", "a b": "two"}}', "Two MCP servers are named 'a_b'"),
        ('{"name": "my-package"}', 'has no "mcpServers"'),
        ('{"command": "npx"}', "Give each MCP server a name"),
        ('{"mcpServers": {"type": "http", "url": "http://x"}}', "Give each MCP server a name"),
        ('{"": {"command": "npx"}}', "Give each MCP server a name"),
        ('{"a": {"command": ["npx"], "args": "-y"}}', "must be a list"),
        ('{"a": {"command": "npx", "args": [null]}}', "got `null`"),
        ('{"a": {"command": "npx\\u0000"}}', "NUL"),
        ('{"a": {"command": "\'\'"}}', "command is empty"),
        ('{"a": {"command": "x", "env": {"K=hunter2": ""}}}', "holds ="),
        ("/* " * 100_000, "Cannot read"),
        ('"\\' * 100_000, "Cannot read"),
        ("[" * 100_000, "Cannot read"),
        ('{"a": {}}', "either a `command` or a `url`"),
        ('{"a": {"url": "ftp://me:hunter2@x"}}', "must have the form"),
        ('{"a": {"url": "http://me:hunter2/x"}}', "must have the form"),
        ('{"a": {"url": "http://x", "type": "ws"}}', "stdio, http or sse"),
        ('{"a": {"url": "http://x", "type": "${UNSET:-hunter2}"}}', "not supported"),
        ('{"a": {"url": "http://x", "header": {}}}', "Did you mean 'headers'"),
        ('{"a": {"url": "http://x", "headers": {"Key": "hunter2\\nX: y"}}}', "one line of ASCII"),
        ('{"a": {"command": "x", "args": "-y"}}', r"Expected `array`.*args"),
        ('{"a": {"command": "x", "env": {"K": "${input:key}"}}}', r"\$\{input:key\} is not set"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_gets_an_error_that_names_the_cause_and_no_secret(tmp_path, saved, problem):
    (tmp_path / "mcp.json").write_text(saved)
    with pytest.raises(ConfigError, match=problem) as caught:
        MCP(tmp_path / "mcp.json")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"facts": {"a.*": {"aproval": True}}}, "Did you mean 'approval'"),
        ({"facts": {"a.*": True}}, "Write the facts"),
        ({"trust_hints": ["b"]}, "Unknown MCP server 'b'"),
        ({"connect_timeout": 0}, "positive"),
    ],
)
def test_bad_options_are_refused_at_once(options, problem):
    with pytest.raises(ConfigError, match=problem):
        MCP({"a": ENTRY}, **options)


async def test_a_stack_file_names_the_json_beside_it(tmp_path, journal, model):
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"s": journal.stdio()}}))
    (tmp_path / "agent.yaml").write_text(STACK)
    async with load_agent(str(tmp_path / "agent.yaml"), model="test", base_url=model.url) as agent:
        tools = [tool for tool in await agent.available_tools() if "." in tool.name]
    assert [(tool.name, tool.approval) for tool in tools] == [("s.pay", True)]


async def test_facts_for_every_tool_need_no_tool_to_exist(connect):
    agent = connect({"mcpServers": {}}, facts={"*": {"approval": True}})
    assert (await agent.run("Hi")).text == "Done."
