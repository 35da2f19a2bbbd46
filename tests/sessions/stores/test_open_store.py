import subprocess
import sys
from pathlib import Path

import pytest

from treadle.errors import ConfigError
from treadle.sessions.stores import open_store


@pytest.mark.parametrize(
    ("setting", "kind"),
    [
        ("memory", "MemoryStore"),
        ("logs/", "JsonlStore"),
        ("memory/", "JsonlStore"),
        (Path("."), "JsonlStore"),
        ("desk.db", "SqliteStore"),
        (Path("Desk.SQLite3"), "SqliteStore"),
        ("postgres://ann@127.0.0.1/desk", "PostgresStore"),
        ("PostgreSQL://127.0.0.1/desk?user=ann@example.com", "PostgresStore"),
    ],
)
def test_a_setting_chooses_its_store(setting, kind):
    store = open_store(setting)
    assert type(store).__name__ == kind
    assert open_store(store) is store


def test_agents_that_name_one_server_share_its_connections():
    store = open_store("postgresql://127.0.0.1/desk")
    assert open_store("postgresql://127.0.0.1/desk") is store
    assert open_store("postgresql://127.0.0.1/shop") is not store


def test_a_tilde_is_the_home_folder():
    assert open_store("~/desk.db").path == str(Path.home() / "desk.db")


@pytest.mark.parametrize(
    "setting",
    [
        "",
        "desk",
        "desk.jsonl",
        3,
        "sqlite:///a.db",
        "mysql://a:secret@h/",
        "host=h password=secret",
    ],
)
def test_anything_else_is_refused_with_the_forms_and_no_password(setting):
    with pytest.raises(ConfigError, match=r"memory.*\.db.*folder.*postgresql://") as caught:
        open_store(setting)
    assert "secret" not in str(caught.value)


def test_a_store_imports_only_what_it_needs_and_a_missing_extra_is_named():
    program = """
import sys
from treadle.sessions.stores import open_store
open_store("memory")
assert not {"sqlite3", "filelock", "psycopg"} & sys.modules.keys()
sys.modules["psycopg"] = None
open_store("postgresql://127.0.0.1/desk")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "treadle[postgres]" in result.stderr.splitlines()[-1]
