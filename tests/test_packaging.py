"""What a release holds, and what an install with no extras can do."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXTRAS = "fastapi gguf huggingface_hub mcp mcp_types numpy opentelemetry psycopg pydantic"
EXTRAS += " azure botocore google.auth pydantic_monty starlette temporalio uvicorn xllamacpp"
BARE = f"import sys; sys.modules.update(dict.fromkeys({EXTRAS.split()}))\n"


def python(*words, cwd):
    return subprocess.run([sys.executable, *words], cwd=cwd, capture_output=True, text=True)


def build(kind, source, into):
    done = python("-m", "hatchling", "build", "-t", kind, "-d", into, cwd=source)
    assert done.returncode == 0, done.stderr
    (built,) = into.iterdir()
    return built


def test_a_wheel_built_from_the_sdist_has_every_file_of_the_package(tmp_path):
    with tarfile.open(build("sdist", ROOT, tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    (source,) = (tmp_path / "source").iterdir()
    with zipfile.ZipFile(build("wheel", source, tmp_path / "wheel")) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("treadle/")}
    files = (it for it in (ROOT / "src/treadle").rglob("*") if it.is_file() and it.suffix != ".pyc")
    assert packed == {it.relative_to(ROOT / "src").as_posix() for it in files}


def test_the_core_runs_with_no_extras(tmp_path):
    code = """
from treadle import *
from treadle.plugins import *
from treadle.testing import *
from treadle.web import ChatController
print(Agent(ScriptedModel("Hello!"), store="a.db").run_sync("Hi", session="a").text)
"""
    done = python("-c", BARE + code, cwd=tmp_path)
    assert done.stdout == "Hello!\n", done.stderr


def test_an_agent_can_be_built_where_there_is_no_event_loop(tmp_path):
    """That is so in a new thread and, from Python 3.14, in the main one."""
    code = """
import asyncio
asyncio.set_event_loop(None)
from treadle import *
print(Agent(ScriptedModel("Hello!"), store="a.db").run_sync("Hi", session="a").text)
"""
    done = python("-c", code, cwd=tmp_path)
    assert done.stdout == "Hello!\n", done.stderr


@pytest.mark.parametrize(
    ("extra", "code"),
    [
        ("code", "from treadle.plugins import CodeMode; CodeMode()"),
        ("fastapi", "import treadle.routes"),
        ("mcp", "import treadle.mcp_server"),
        ("otel", "from treadle.plugins import Tracing; Tracing()"),
        ("postgres", "from treadle.sessions.stores.postgres import PostgresStore"),
        ("temporal", "from treadle.workers import Temporal"),
        ("web", "from treadle.web import create_app"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, extra, code):
    assert f"treadle[{extra}]" in python("-c", BARE + code, cwd=tmp_path).stderr.splitlines()[-1]
