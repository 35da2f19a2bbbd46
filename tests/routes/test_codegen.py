import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from tests.support.node import node_env, node_modules
from treadle.cli.codegen import codegen as command

APP = """
from enum import Enum
from typing import Annotated, Literal
from fastapi import FastAPI, Query
from pydantic import BaseModel, create_model
from treadle.routes import expose

app = FastAPI()

class State(str, Enum):
    open = "open"
    odd = 'say "hi"\\n'

class Ticket(BaseModel):
    id: int
    state: State
    children: list["Ticket"] = []
    counts: dict[str, int] = {}

Other = create_model("Ticket", number=(str, ...))

class Refund(BaseModel):
    cents: int
    ticket: Other | None = None
    kind: Literal["card", "credit"] = "card"

@app.get("/tickets/{id}")
@expose("tickets.show")
def show(id: int, start: Annotated[int, Query(alias="from")] = 0) -> Ticket:
    return Ticket(id=id, state=State.open)

@app.get("/tickets")
@expose("tickets.list")
def listing() -> list[Ticket]:
    return []

@app.post("/refunds")
@expose("refunds.create")
def refund(refund: Refund): ...
"""

RIGHT = """
import asyncio
from typing import assert_type
from fastapi import FastAPI
from treadle import Agent, Principal
from app_tools import ToolName, call, grant

async def main(app: FastAPI) -> None:
    exact = grant.tool("tickets.show").tool("tickets.list")
    agent = Agent(tools=exact.tools(app, "tickets.show", "tickets.list"), scopes=exact.scopes)
    wide = grant.prefix("refunds").read_only()
    wide.tools(app, "refunds.create", "tickets.list")
    ticket = await call(agent, "tickets.show", {"id": 7, "from": 1}, principal=Principal("a", ["tools:*"]))
    print(assert_type(ticket["id"], int), exact.scopes, wide.scopes)
"""  # noqa: E501

WRONG = """
async def mistakes(app: FastAPI, agent: Agent) -> None:
    name: ToolName = "tickets.shwo"  # wrong
    grant.tool("tickets.shwo")  # wrong
    grant.prefix("ticket")  # wrong
    grant.tools(app, "tickets.show")  # wrong
    grant.tool("tickets.show").tools(app, "tickets.shwo")  # wrong
    exact = grant.tool("tickets.show").tool("tickets.list")
    exact.tools(app, "tickets.show", "refunds.create")  # wrong
    grant.prefix("tickets").tools(app, "refunds.create")  # wrong
    grant.read_only().tools(app, "refunds.create")  # wrong
    await call(agent, "refunds.create", {"cents": 1, "ticket": {"number": "a"}})
    await call(agent, "refunds.create", {"cents": 1, "kind": "cash"})  # wrong
    (await call(agent, "tickets.list", {}))[0]["children"][0]["missing"]  # wrong
"""


def python(folder, *words):
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)


def codegen(folder, *words):
    return python(
        folder, "-c", "from treadle.cli import main; main()", "codegen", "shop:app", *words
    )


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "shop.py").write_text(APP)
    (folder / "use.py").write_text(RIGHT + WRONG)
    done = codegen(folder)
    assert done.returncode == 0, done.stderr
    return folder


def marked_lines():
    lines = enumerate((RIGHT + WRONG).splitlines(), 1)
    return {("use.py", number) for number, line in lines if line.endswith("# wrong")}


def test_mypy_flags_exactly_the_mistakes(project):
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={os.devnull}"]
    report = python(project, "-m", "mypy", *options, "use.py", "app_tools.py").stdout
    found = {(name, int(line)) for name, line in re.findall(r"(\S+):(\d+): error", report)}
    assert found == marked_lines(), report


@pytest.mark.needs("npm")
def test_pyright_flags_exactly_the_mistakes(project):
    config = {"extraPaths": [str(Path(treadle.__file__).parents[1])]}
    (project / "pyrightconfig.json").write_text(json.dumps(config))
    command = [node_modules() / ".bin/pyright", "--outputjson", "--pythonpath", sys.executable]
    done = subprocess.run(
        [*command, "use.py", "app_tools.py"], cwd=project, env=node_env(), capture_output=True
    )
    errors = [
        it for it in json.loads(done.stdout)["generalDiagnostics"] if it["severity"] == "error"
    ]
    found = {(Path(it["file"]).name, it["range"]["start"]["line"] + 1) for it in errors}
    assert found == marked_lines(), errors


def test_the_module_runs(project):
    done = python(project, "-c", "import asyncio, shop, use; asyncio.run(use.main(shop.app))")
    assert done.stdout.strip() == (
        "7 ('tool:tickets.show', 'tool:tickets.list') ('tools:refunds.*', 'tools:read')"
    ), done.stderr


def test_check_fails_only_when_the_file_is_stale(project, tmp_path):
    text = (project / "app_tools.py").read_text()
    (tmp_path / "app_tools.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "shop.py").write_text(APP)
    assert codegen(tmp_path, "--check").returncode == 0
    (tmp_path / "shop.py").write_text(APP.replace("cents: int", "cents: float"))
    done = codegen(tmp_path, "--check")
    assert (done.returncode, "stale" in done.stderr) == (1, True)


def test_a_file_that_someone_wrote_is_not_overwritten(tmp_path):
    (mine := tmp_path / "mine.py").write_text(APP)
    with pytest.raises(treadle.ConfigError, match="Choose another --output"):
        command("examples.support_desk.api:create_api", output=mine)
    assert mine.read_text() == APP
