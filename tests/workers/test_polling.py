"""Workers that find their work in the store, with no Temporal."""

import asyncio
import subprocess
import sys
from datetime import timedelta

import pytest

from benchmarks.cluster.processes import Command
from tests.support.postgres import postgres, postgres_url  # noqa: F401
from tests.support.server import Call
from tests.support.stores import kinds
from tests.support.waiting import until
from treadle import Workflow
from treadle.workers import Worker

NOW = timedelta(0)


async def endings(session):
    return [turn.ended and turn.ended.status for turn in (await session.state()).turns]


async def test_a_worker_keeps_to_its_concurrency_and_drains_between_steps(
    server, make_agent, warehouse
):
    server.default = lambda seen: (
        "Done." if seen.results else Call("ship", {"order": seen.last[-1]})
    )
    sessions = [make_agent(None).session(id) for id in "abc"]
    for session in sessions:
        await session.send(session.id, at=NOW)
    warehouse.open.clear()
    worker = Worker(make_agent(None), concurrency=2)
    assert await worker.problem() == "The worker is starting."
    running = asyncio.create_task(worker.run())
    await until(lambda: len(warehouse.shipped) == 2)
    assert await worker.problem() is None
    worker.drain()
    assert not (await asyncio.wait([running], timeout=0.5))[0]
    warehouse.open.set()
    await running
    assert (len(server.requests), len(warehouse.shipped)) == (2, 2)
    assert sorted([await endings(it) for it in sessions], key=len) == [[], [None], [None]]
    await make_agent(None).wake()
    assert [await endings(it) for it in sessions] == [["completed"]] * 3
    assert sorted(warehouse.shipped) == ["a", "b", "c"]


async def test_a_turn_that_yields_is_not_closed_for_the_message_behind_it(
    server, make_agent, warehouse
):
    server.script += [Call("ship", {"order": "1"})]
    session, agent = make_agent(None).session("s"), make_agent(None)
    await session.send("Ship it.", at=NOW)
    warehouse.open.clear()
    worker = Worker(agent)
    running = asyncio.create_task(worker.run())
    await warehouse.entered.wait()

    class Absent:
        async def dispatch(self, agent, session):
            pass

    await make_agent(Absent()).session("s").send("And then?")
    worker.drain()
    warehouse.open.set()
    await running
    await agent.aclose()
    assert await endings(session) == [None]


NAP = """
from treadle import Workflow

async def nap(flow) -> str:
    await flow.sleep(0.2)
    return "rested"

agent = Workflow(nap)
"""


@kinds("sqlite", "postgres")
@pytest.mark.parametrize("command", ["worker", "serve"])
async def test_a_command_wakes_a_run_with_only_a_store(command, kind, request, tmp_path):
    store = request.getfixturevalue("postgres_url") if kind == "postgres" else f"{tmp_path}/a.db"
    (tmp_path / "nap.py").write_text(NAP)
    exec(NAP, module := {})
    async with Workflow(module["nap"], store=store) as nap:
        assert (await nap.run(session="s")).status == "waiting"
        process = Command([command, "nap.py", "--store", store], tmp_path, {}, cwd=tmp_path)
        try:
            await until(lambda: _has_ended(nap.session("s")), 90)  # With no request to it.
            await process.ready()
            process.process.terminate()
            code = await asyncio.to_thread(process.process.wait, 60)
        finally:
            process.kill()
        assert (await nap.session("s").result()).output == "rested"
        assert code == 0 or command == "serve"


async def _has_ended(session):
    return await endings(session) == ["completed"]


def test_a_worker_needs_no_temporal_package(tmp_path):
    program = (
        "import sys; sys.modules['temporalio'] = None\n"
        "from treadle import Agent; from treadle.workers import Worker, serve_probes\n"
        "Worker(Agent('claude-sonnet-5-6', store='a.db'))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
