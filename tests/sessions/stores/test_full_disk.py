"""A store on a small file system of its own, which is really full."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, contextlib, os, sys
from treadle import Agent, ScriptedModel, StoreError, export_session

folder, where, ending = sys.argv[1:]

async def write():
    agent = Agent(ScriptedModel("Kept."), store=where)
    await agent.run("Hello", session="s")
    if ending == "closed":
        await agent.aclose()

async def read():
    async with Agent(ScriptedModel("Again."), store=where) as agent:
        session = agent.session("s")
        for _ in range(2):
            assert [info.title for info in await agent.sessions()] == ["Hello"]
            assert (await session.state()).history[-1].text == "Kept."
            assert b"Kept." in await export_session(session.store, "s")
            assert await agent.pending() == await agent.unsettled() == []
            try:
                await session.run("More " * 20_000)
            except StoreError as error:
                print("room" in str(error))
        os.unlink(f"{folder}/filler")
        print((await session.run("More")).text)

if not os.fork():
    loop = asyncio.new_event_loop()
    loop.run_until_complete(write())
    os._exit(0)
os.wait()
if ending == "lost its index":
    os.unlink(f"{where}-shm")
with contextlib.suppress(OSError), open(f"{folder}/filler", "wb", buffering=0) as filler:
    while True:
        filler.write(bytes(4096))
asyncio.run(read())
"""


@pytest.mark.needs("bwrap")
@pytest.mark.parametrize(
    ("name", "ending"),
    [("a.db", "closed"), ("a.db", "crashed"), ("a.db", "lost its index"), ("logs/", "closed")],
)
def test_it_is_read_while_the_disk_is_full_and_written_once_there_is_room(tmp_path, name, ending):
    small = ["bwrap", "--dev-bind", "/", "/", "--size", "2000000", "--tmpfs", tmp_path]
    command = [*small, sys.executable, "-c", PROGRAM, tmp_path, f"{tmp_path}/{name}", ending]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["True", "True", "Again."], done.stderr
