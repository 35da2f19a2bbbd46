"""What a large folder adds to a sandboxed command: python benchmarks/workspace.py [FILES]."""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from treadle import Agent, ScriptedModel
from treadle.plugins import Files, Shell, Workspace

ROUNDS = 15
CALLS = {
    "changes nothing": ("bash", {"command": "true"}),
    "writes a file": ("bash", {"command": "date +%N >0/0/0.py"}),
    "follows an edit": ("bash", {"command": "true"}),
    "read_file": ("read_file", {"path": "0/0/1.py"}),
}


def fill(folder, count):
    """Ten files of 1 KB in each folder."""
    for number in range(count):
        path = folder / f"{number // 1000}/{number // 10 % 100}/{number % 10}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"pass\n" * 200)
    subprocess.run(["git", "init", "-q", folder], check=True)


async def timed(agent, tool, arguments):
    """Milliseconds of the clock, and of this process's CPU."""
    wall, cpu = time.perf_counter(), time.process_time()
    call = (await agent.call(tool, arguments, session="a")).calls[0]
    assert call.outcome == "ok", call.text
    return (time.perf_counter() - wall) * 1000, (time.process_time() - cpu) * 1000


async def main(top, count):
    sides = []
    for size in (10, count):
        fill(folder := top / str(size), size)
        workspace = Workspace(folder)
        plugins = [Shell(workspace, sandbox=True), Files(workspace)]
        agent = Agent(ScriptedModel(), plugins=plugins, store="memory")
        wall, cpu = await timed(agent, *CALLS["changes nothing"])
        print(f"first command, {size:,} files: {wall:,.0f} ms ({cpu:,.0f} of CPU)")
        sides.append((folder, agent))
    for name, call in CALLS.items():
        added = []
        for number in range(ROUNDS):
            times = []
            for folder, agent in sides:
                if name == "follows an edit":
                    (folder / "0/0/2.py").write_text(str(number))
                times.append(await timed(agent, *call))
            added.append([large - small for small, large in zip(*times, strict=True)])
        wall, cpu = (statistics.median(it) for it in zip(*added, strict=True))
        most = max(cpu for _, cpu in added)
        print(f"{name}: adds {wall:.1f} ms ({cpu:.1f} of CPU, at most {most:.1f})")
    for _, agent in sides:
        await agent.aclose()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        asyncio.run(main(Path(top), int(sys.argv[1]) if sys.argv[1:] else 50_000))
