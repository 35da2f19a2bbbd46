import gc
import logging
import sys
from collections import namedtuple
from textwrap import dedent

import pytest

from tests.support.server import Server
from treadle.cli import main

Ran = namedtuple("Ran", "code out err")

DESK = '''
    import os
    from pathlib import Path

    from treadle import tool


    def _effect(line):
        with open("effects.txt", "a") as file:
            file.write(line + "\\n")


    def add(a: int, b: int = 1) -> int:
        """Add two numbers."""
        return a + b


    @tool(approval=True)
    def pay(to: str, cents: int) -> str:
        """Send money."""
        _effect(f"{to} {cents}")
        return f"paid {to}"


    def ship(parcel: str) -> str:
        _effect(parcel)
        os._exit(9)


    async def wait_for(name: str) -> str:
        import asyncio

        while not Path(name).exists():
            await asyncio.sleep(0.01)
        return f"{name} is there"


    def noisy() -> str:
        print("printed")
        os.system("echo spawned")
        return "quiet"


    def divide(by: int) -> float:
        return 1 / by
'''


@pytest.fixture
def treadle(monkeypatch, capfd, tmp_path):
    """Runs a command line in this process, with its streams on files as a pipe's would be."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "lastResort", logging.lastResort)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*words, stdin=b""):
        (path := tmp_path / "stdin").write_bytes(stdin)
        with path.open() as file, monkeypatch.context() as patch:
            patch.setattr(logging.root, "handlers", [])
            patch.setattr(sys, "stdin", file)
            patch.setattr(sys, "argv", ["treadle", *map(str, words)])
            with pytest.raises(SystemExit) as ended:
                main()
        gc.unfreeze()
        return Ran(ended.value.code, *capfd.readouterr())

    return run


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def desk(tmp_path, monkeypatch, server):
    """A folder agent named `desk`, whose model is `server`."""
    monkeypatch.setenv("TOOLS_ROOT", str(tmp_path / "agents"))
    (folder := tmp_path / "agents/desk").mkdir(parents=True)
    (folder / "system.md").write_text("You run the desk.")
    (folder / "tools.py").write_text(dedent(DESK))
    (folder / "treadle.yml").write_text(
        f"model: {{name: small, base_url: '{server.url}', pricing: {{input: 100, output: 100}}}}"
    )
    return folder


@pytest.fixture
def effects(tmp_path):
    path = tmp_path / "effects.txt"
    return lambda: path.read_text().splitlines() if path.exists() else []
