import asyncio
import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.plugins.mcp import conformance_client
from tests.support.node import node_env, node_modules

SCENARIOS = [
    ("initialize", "2025-11-25"),
    ("tools_call", "2025-11-25"),
    ("sse-retry", "2025-11-25"),
    ("tools_call", "2026-07-28"),
    ("request-metadata", "2026-07-28"),
    ("http-standard-headers", "2026-07-28"),
    ("http-custom-headers", "2026-07-28"),
    ("http-invalid-tool-headers", "2026-07-28"),
    ("json-schema-ref-no-deref", "2026-07-28"),
    ("json-schema-2020-12-preservation", "2026-07-28"),
    ("auth/client-credentials-basic", None),
]

# The suite runs a command. This one hands its work to the test, which has done its imports.
RELAY = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as test:
    context = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
    test.sendall(json.dumps([sys.argv[2], context]).encode() + b"\\n")
    sys.exit(test.recv(2) != b"ok")
"""


async def act_as_client(reader, writer):
    try:
        await conformance_client.main(*json.loads(await reader.readline()))
        writer.write(b"ok")
    finally:
        writer.close()


@pytest.mark.needs("npm")
@pytest.mark.parametrize(("scenario", "revision"), SCENARIOS)
async def test_the_official_client_scenarios(scenario, revision, tmp_path):
    (tmp_path / "relay.py").write_text(RELAY)
    async with await asyncio.start_server(act_as_client, "127.0.0.1") as client:
        relay = [sys.executable, "-S", "relay.py", str(client.sockets[0].getsockname()[1])]
        command = [node_modules() / ".bin/conformance", "client", "--scenario", scenario]
        command += ["--command", shlex.join(relay), "--timeout", "120000"]
        command += ["--spec-version", revision] if revision else []
        options = {"cwd": tmp_path, "env": node_env(), "capture_output": True, "text": True}
        done = await asyncio.to_thread(subprocess.run, command, **options)
    report = done.stdout + done.stderr
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", report), report
    assert done.returncode == 0, report
