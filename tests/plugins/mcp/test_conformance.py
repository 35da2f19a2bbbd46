import asyncio
import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.plugins.mcp import conformance_client
from tests.support.node import node_env, node_modules

# Beside those of auth. Each runs in the suite's own choice of revision.
SCENARIOS = [
    "initialize",
    "tools_call",
    "sse-retry",
    "request-metadata",
    "http-standard-headers",
    "http-custom-headers",
    "http-invalid-tool-headers",
    "json-schema-ref-no-deref",
    "json-schema-2020-12-preservation",
    "elicitation-sep1034-client-defaults",
    "sep-2322-client-request-state",
]
# These need what the SDK does not do. docs/mcp-client.md says why.
UNMET = ["auth/dpop", "auth/dpop-nonce"]

# The suite runs a command. This one hands its work to the test, which has done its imports.
RELAY = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as test:
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
    test.sendall(json.dumps([scenario, sys.argv[2], context]).encode() + b"\\n")
    sys.exit(test.recv(2) != b"ok")
"""


async def act_as_client(reader, writer):
    try:
        await conformance_client.main(*json.loads(await reader.readline()))
        writer.write(b"ok")
    finally:
        writer.close()


async def run_suite(folder, *options):
    (folder / "relay.py").write_text(RELAY)
    async with await asyncio.start_server(act_as_client, "127.0.0.1") as client:
        relay = [sys.executable, "-S", "relay.py", str(client.sockets[0].getsockname()[1])]
        command = [node_modules() / ".bin/conformance", "client", *options]
        command += ["--command", shlex.join(relay), "--timeout", "120000"]
        options = {"cwd": folder, "env": node_env(), "capture_output": True, "text": True}
        done = await asyncio.to_thread(subprocess.run, command, **options)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.needs("npm")
@pytest.mark.parametrize("scenario", ["tools_call", "json-schema-2020-12-preservation"])
async def test_the_scenarios_of_both_revisions_in_the_newer(scenario, tmp_path):
    code, report = await run_suite(tmp_path, "--scenario", scenario, "--spec-version", "2026-07-28")
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", report), report
    assert code == 0, report


@pytest.mark.needs("npm")
async def test_the_official_client_scenarios(tmp_path):
    _, report = await run_suite(tmp_path, "--suite", "all")
    rows = re.findall(r"^. (\S+): (\d+) passed, (\d+) failed", report, re.M)
    met = {name for name, passed, failed in rows if int(passed) and not int(failed)}
    wanted = {name for name, *_ in rows if name.startswith("auth/")} | set(SCENARIOS)
    assert len(rows) > 40 and sorted(wanted - met) == UNMET, report
