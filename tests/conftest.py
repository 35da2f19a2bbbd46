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
        if own or name.upper().endswith(("_API_KEY", "_PROXY")):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "data"))
