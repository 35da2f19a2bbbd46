import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")

# Where .ci/run puts the programs that Debian lacks, and where Debian hides PostgreSQL's.
_FOLDERS = [Path(__file__).parents[1] / ".programs/bin", *Path("/usr/lib/postgresql").glob("*/bin")]
os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], *map(str, _FOLDERS)])
os.environ["NO_GCE_CHECK"] = "true"  # google-auth reads it at import, and asks no metadata server.


def pytest_collection_modifyitems(items):
    for item in items:
        for marker in item.iter_markers("needs"):
            if missing := [program for program in marker.args if not shutil.which(program)]:
                reason = f"{item.name} needs {', '.join(missing)} on PATH"
                if os.environ.get("TREADLE_NO_SKIPS"):
                    raise pytest.UsageError(reason)
                item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(autouse=True)
def no_outside_settings(monkeypatch, tmp_path_factory):
    """No test sees the developer's keys, proxies, presets or saved sessions."""
    for name in list(os.environ):
        own = name.startswith(("TREADLE_MODEL", "TREADLE_TEMPORAL", "TEMPORAL_", "TOOLS_ROOT"))
        own = own or name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCLOUD_"))
        if own or name.upper().endswith(("_API_KEY", "_PROXY")):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "data"))
    # Nor can a cloud's library find the developer's credentials, or ask a metadata server.
    for name in (
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "BOTO_CONFIG",
        "CLOUDSDK_CONFIG",
    ):
        monkeypatch.setenv(name, str(home / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
