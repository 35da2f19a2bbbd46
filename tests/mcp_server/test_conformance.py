"""The official suite's scenarios for tools and for HTTP, on the fixture tools that they ask for."""

import asyncio
import json
import re
from fnmatch import fnmatch

import pytest

from tests.support.mcp_serving import served
from tests.support.node import node_env, node_modules
from treadle import Agent, Context, File, Image, Principal, ProxyTool, Text, ToolError, tool
from treadle.mcp_server import mcp_app

BOTH = [
    "tools-list",
    "tools-call-simple-text",
    "tools-call-image",
    "tools-call-audio",
    "tools-call-embedded-resource",
    "tools-call-mixed-content",
    "tools-call-error",
    "tools-call-with-progress",
    "json-schema-2020-12",
    "dns-rebinding-protection",
]
PASSES = {
    "2025-11-25": [*BOTH, "server-initialize", "ping"],
    "2026-07-28": [*BOTH, "http-header-validation", "http-custom-header-server-validation"],
}
LEFT_OUT = ["tools-call-with-logging", "tools-call-sampling", "tools-call-elicitation"]

CONTACT = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
    "properties": {"address": {"$ref": "#/$defs/address"}, "phone": {"type": "string"}},
    "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["address"]}]}],
    "if": {"required": ["address"]},
    "then": {"minProperties": 1},
    "else": {"required": ["phone"]},
    "additionalProperties": False,
}
REGIONAL = {
    "type": "object",
    "properties": {"region": {"type": "string", "x-mcp-header": "Region"}},
}


def fixture_server():
    def fail():
        raise ToolError("It went wrong.")

    async def progress(context: Context):
        for step in ("one", "two", "three"):
            context.output(step)
            await asyncio.sleep(0.05)
        return "Done."

    image, note = Image(b"\x89PNG\r\n\x1a\n"), File(b"A note.", "text/plain")
    bodies = {
        "test_simple_text": lambda: "Some text.",
        "test_image_content": lambda: image,
        "test_audio_content": lambda: File(b"RIFF", "audio/wav"),
        "test_embedded_resource": lambda: note,
        "test_multiple_content_types": lambda: [Text("Both:"), image, note],
        "test_error_handling": fail,
        "test_tool_with_progress": progress,
    }
    tools = [
        *(tool(body, name=name, description="A fixture.") for name, body in bodies.items()),
        ProxyTool("json_schema_2020_12_tool", "A fixture.", CONTACT, str),
        ProxyTool("test_custom_header", "A fixture.", REGIONAL, lambda arguments: arguments),
    ]
    app = mcp_app(Agent(tools=tools, store="memory"), {"t": Principal("suite", ["tools:*"])}.get)

    async def with_token(scope, receive, send):  # The suite has no way to send one.
        headers = [*scope.get("headers", ()), (b"authorization", b"Bearer t")]
        await app(scope | {"headers": headers}, receive, send)

    return with_token


@pytest.mark.needs("npm")
@pytest.mark.parametrize("revision", PASSES)
async def test_the_server_passes_the_scenarios_for_tools(revision, tmp_path):
    suite = node_modules() / ".bin/conformance"
    async with served(fixture_server()) as url:
        options = ["--url", url, "--suite", "all", "--spec-version", revision, "-o", tmp_path]
        process = await asyncio.create_subprocess_exec(
            suite, "server", *options, env=node_env(), cwd=tmp_path
        )
        await process.wait()
    reports = {
        re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", path.parent.name)[1]: json.loads(
            path.read_text()
        )
        for path in tmp_path.glob("*/checks.json")
    }
    for scenario in PASSES[revision]:
        statuses = {check["status"] for check in reports[scenario]}
        assert "SUCCESS" in statuses and "FAILURE" not in statuses, (scenario, reports[scenario])
    assert {name for name in reports if fnmatch(name, "tools-*")} <= {*BOTH, *LEFT_OUT}
