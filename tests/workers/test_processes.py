"""`treadle worker`, `serve` and `run` as processes, on the real PostgreSQL and Temporal."""

import asyncio
import json
import signal
import sys

import aiohttp
import pytest

from benchmarks.cluster.processes import Command
from tests.support.postgres import PASSWORD, postgres, postgres_url  # noqa: F401
from tests.support.server import Answer, Call
from tests.support.temporal import temporal  # noqa: F401
from tests.support.waiting import until
from treadle import CallFinished, TurnEnded
from treadle.workers import Temporal

pytestmark = pytest.mark.needs("temporal", "initdb")

AGENT = """
import asyncio, os, pathlib
from treadle import Agent, Model, tool

async def act(order: str) -> str:
    with open("ledger", "a") as ledger:
        print(order, os.getpid(), file=ledger)
    while pathlib.Path("closed").exists():
        await asyncio.sleep(0.01)
    return f"did {order}"

tools = [tool(act, name="ship"), tool(act, name="refund", approval=True)]
agent = Agent(Model("m", base_url=%r), name=%r, tools=tools)
"""


class Site:
    """An agent whose code says nothing of PostgreSQL or Temporal."""

    def __init__(self, folder, store, address):
        self.folder, self.store, self.address = folder, store, address
        self.closed = folder / "closed"
        self.commands = []

    async def start(self, command, *options):
        arguments = [command, "desk:agent", "--store", self.store, *options]
        environment = {"TREADLE_TEMPORAL": self.address, "TREADLE_TOKEN": "token"}
        self.commands.append(Command(arguments, self.folder, environment, cwd=self.folder))
        return await self.commands[-1].ready()

    async def treadle(self, *arguments):
        pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "treadle", *arguments],
            cwd=self.folder,
            stderr=asyncio.subprocess.STDOUT,
            **pipes,
        )
        output, _ = await process.communicate()
        return process.returncode, output.decode()

    def effects(self):
        lines = (self.folder / "ledger").read_text().splitlines()
        return [(order, int(pid)) for order, pid in map(str.split, lines)]


@pytest.fixture
def site(server, name, temporal, postgres_url, tmp_path):  # noqa: F811
    (tmp_path / "desk.py").write_text(AGENT % (server.url, name))
    (tmp_path / "ledger").touch()
    site = Site(tmp_path, postgres_url, temporal.address)
    yield site
    for command in site.commands:
        command.kill()
        assert PASSWORD not in command.log.read_text()


@pytest.fixture
def session(site, make_agent):
    return make_agent(Temporal(site.address, patience=60), store=site.store).session("s")


async def exit_code(command):
    return await asyncio.to_thread(command.process.wait, 60)


async def test_one_user_streams_steers_and_approves_through_three_replicas(server, site):
    worker, *replicas = await asyncio.gather(*map(site.start, ["worker", *["serve"] * 3]))
    streams, steers, approves = (f"{replica.url}/api" for replica in replicas)
    words = "I am sending the money back now. " * 10
    refund = Answer([words, Call("refund", {"order": "2"})], delay=0.03)
    server.script += [Call("ship", {"order": "1"}), refund, "All done."]
    site.closed.touch()
    async with aiohttp.ClientSession(headers={"authorization": "Bearer token"}) as client:

        async def post(url, **body):
            async with client.post(url, json=body, raise_for_status=True) as response:
                return await response.json(content_type=None)

        path = f"/sessions/{(await post(f'{streams}/sessions', text='Ship 1.'))['session']}"
        async with client.get(f"{streams}{path}/events") as stream:

            async def patches_until(found):
                patches = []
                while not (patches and found(patches[-1])):
                    if (line := await stream.content.readline()).startswith(b"data:"):
                        patches.append(json.loads(line[5:]))
                    assert line
                return patches

            await until(site.effects)
            await post(f"{steers}{path}/messages", text="And refund 2.", steer=True)
            site.closed.unlink()
            patches = await patches_until(lambda patch: patch.get("pending"))
            drafts = ["".join(patch["text"].values()) for patch in patches if "text" in patch]
            assert any(draft and draft in words and draft != words for draft in drafts)
            await post(
                f"{approves}{path}/approvals/{patches[-1]['pending'][0]['id']}", approved=True
            )
            await patches_until(lambda patch: "All done." in str(patch.get("messages")))
    assert server.requests[1].user_texts == ["Ship 1.", "And refund 2."]
    assert site.effects() == [("1", worker.pid), ("2", worker.pid)]


async def test_the_command_line_hands_its_turns_over(server, site, session):
    worker = await site.start("worker")
    server.script += [Call("refund", {"order": "1"}), "Refunded."]
    where = ["--store", site.store, "--temporal", site.address]
    _, output = await site.treadle("run", "desk:agent", "Refund 1.", "--session", "s", *where)
    (request,) = await session.pending()
    assert request.id in output
    code, output = await site.treadle("approvals", "approve", request.id, *where)
    assert (code, "Refunded." in output, site.effects()) == (0, True, [("1", worker.pid)])
    code, output = await site.treadle("run", "desk:agent", "Hi.", "--model", "echo", *where)
    assert (code, "treadle worker" in output) == (1, True)


async def test_sigterm_lets_the_step_end_and_hands_the_turn_on(server, site, session):
    first = await site.start("worker")
    server.script += [Call("ship", {"order": "1"}), Call("ship", {"order": "2"})]
    site.closed.touch()
    await session.send("Ship both.")
    await until(site.effects)
    first.process.terminate()
    await until(lambda: "Stopping" in first.log.read_text())
    assert await first.probe("/readyz") == (503, {"error": "The worker is shutting down."})
    assert await first.probe("/healthz") == (200, {"status": "ok"})
    site.closed.unlink()
    assert await exit_code(first) == 0
    second = await site.start("worker")
    assert [call.text for call in (await session.wait()).calls] == ["did 1", "did 2"]
    assert site.effects() == [("1", first.pid), ("2", second.pid)]


@pytest.mark.parametrize(("grace", "signals"), [("0.2", 1), ("600", 2)])
async def test_a_step_that_outlasts_the_grace_is_left_to_be_resumed(
    server, site, session, grace, signals
):
    worker = await site.start("worker", "--grace", grace)
    server.script += [Call("ship", {"order": "1"})]
    site.closed.touch()
    await session.send("Ship it.")
    await until(site.effects)
    for _ in range(signals):
        worker.process.send_signal(signal.SIGINT)
        await until(lambda: "Stopp" in worker.log.read_text())
    assert await exit_code(worker) == 1
    assert not any(isinstance(it, CallFinished | TurnEnded) for it in await session.events())


async def test_no_call_starts_while_the_database_is_down(server, site, session, postgres):  # noqa: F811
    worker, answer = await site.start("worker"), asyncio.Event()

    async def call(seen):
        await answer.wait()
        return Call("ship", {"order": "1"})

    server.script += [call]
    await session.send("Ship it.")
    await until(lambda: server.requests)
    postgres.stop(crash=True)
    answer.set()
    assert await worker.probe("/readyz") == (503, {"error": "The session store is not available."})
    assert await worker.probe("/healthz") == (200, {"status": "ok"})
    assert site.effects() == []
    await asyncio.to_thread(postgres.start)
    assert (await session.wait()).status == "completed"
    assert site.effects() == [("1", worker.pid)]


async def test_a_worker_that_cannot_work_says_why(site, postgres):  # noqa: F811
    postgres.stop()
    for options, remedy in [
        (["--store", site.store], "Check that it runs"),
        (["--temporal", site.address, "--store", "memory"], "PostgreSQL"),
        (["--temporal", site.address, "--store", site.store], "Check that it runs"),
    ]:
        code, output = await site.treadle("worker", "desk:agent", *options)
        assert (code, remedy in output, "Traceback" in output) == (1, True, False), output
        assert PASSWORD not in output
