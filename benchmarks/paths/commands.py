"""Each command, from the start of its process to its end. A server is stopped once it is up."""

import asyncio
import json
import os
import sys
from asyncio.subprocess import PIPE, STDOUT
from contextlib import asynccontextmanager
from itertools import count

from benchmarks.paths.workload import FOUND, Plan

PLAN = Plan(steps=1, answer=20)
DESK = """
from treadle import Agent, Model

def find_0(query: str, limit: int = 10) -> str:
    "Search the orders."
    return {found!r}

agent = Agent(Model("gpt-4.1", base_url={url!r}, api_key="none"), tools=[find_0], store="desk.db")
"""
SHOP = """
from fastapi import FastAPI
from treadle.routes import expose

app = FastAPI()

@app.get("/orders")
@expose()
def find(query: str) -> list[str]: ...
"""
CLIENT = {"name": "bench", "version": "1"}
HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": CLIENT}
INITIALIZE = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO})

# The arguments, the input, and what the output must hold.
COMMANDS = {
    "help": (["--help"], "", "sessions"),
    "models": (["models"], "", "anthropic"),
    "completion": (["completion", "bash"], "", "complete"),
    "create": (["create", "desk{number}"], "", "Made"),
    "call": (["call", "desk.py", "find_0", "kettle"], "", FOUND),
    "run": (["run", "desk.py"], PLAN.prompt, PLAN.text),
    "chat": (["chat", "desk.py"], PLAN.prompt, PLAN.text),
    "sessions": (["sessions", "list", "--store", "desk.db"], "", ""),
    "approvals": (["approvals", "list", "--store", "desk.db"], "", ""),
    "codegen": (["codegen", "shop:app", "-o", "tools{number}.py"], "", "tools"),
    "mcp": (["mcp", "desk.py"], INITIALIZE + "\n", "serverInfo"),
    "serve": (["serve", "desk.py", "--port", "0"], "", "http://"),
    "worker": (["worker", "desk.py", "--temporal", "{temporal}"], "", "Working for"),
}
SERVERS = ("mcp", "serve", "worker")


async def launch(folder, name, **values):
    arguments, typed, expected = COMMANDS[name]
    command = [sys.executable, "-m", "treadle", *(word.format(**values) for word in arguments)]
    process = await asyncio.create_subprocess_exec(
        *command,
        cwd=folder,
        env=os.environ | {"HOME": str(folder)},
        stdin=PIPE,
        stdout=PIPE,
        stderr=STDOUT,
    )
    try:
        process.stdin.write(typed.encode())
        if name in SERVERS:
            await process.stdout.readuntil(expected.encode())
        else:
            output, _ = await process.communicate(b"")
            assert process.returncode == 0 and expected in output.decode(), output.decode()
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


@asynccontextmanager
async def command(place, size, name):
    (place.folder / "desk.py").write_text(DESK.format(found=FOUND, url=place.url))
    (place.folder / "shop.py").write_text(SHOP)
    if name in ("sessions", "approvals"):
        await launch(place.folder, "run")
    numbers = count()
    yield lambda: launch(place.folder, name, number=next(numbers), temporal=place.service)
