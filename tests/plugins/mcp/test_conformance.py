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


@pytest.mark.needs("npm")
@pytest.mark.parametrize(("scenario", "revision"), SCENARIOS)
def test_the_official_client_scenarios(scenario, revision, tmp_path):
    command = [node_modules() / ".bin/conformance", "client", "--scenario", scenario]
    command += ["--command", shlex.join([sys.executable, conformance_client.__file__])]
    command += ["--timeout", "120000", *(["--spec-version", revision] if revision else [])]
    done = subprocess.run(command, cwd=tmp_path, env=node_env(), capture_output=True, text=True)
    report = done.stdout + done.stderr
    assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", report), report
    assert done.returncode == 0, report
