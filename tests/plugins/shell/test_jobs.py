import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import Call, Server
from tests.support.waiting import until
from tests.support.workbench import Sleepers, Workbench
from treadle import Agent, Principal
from treadle.plugins import Completion, Files, Shell, Todos


def start(name, command, **more):
    return Call("background_bash", {"action": "start", "name": name, "command": command, **more})


async def test_a_job_is_started_watched_and_stopped(bench):
    sleepers, job = Sleepers(), bench.background_bash
    command = f"{sleepers.script} seq 5; echo ready; wait"
    assert "Running" in (await job(action="start", name="a", command=command, until="ready")).text
    await sleepers.started()
    assert (await job(action="logs", name="a", lines=2)).text.endswith("left out.]\n5\nready")
    assert (await job(action="status")).text.startswith("a: Running")
    assert "still running" in (await job(action="start", name="a", command="true")).text
    assert (await job(action="stop", name="a")).text.startswith("a: Stopped")
    assert not sleepers.processes()
    again = await job(action="start", name="a", command="exit 4", wait=30)
    assert again.text.startswith("a: Exit code 4")


async def test_a_stopped_job_may_tidy_up(bench, tmp_path):
    command = "trap 'echo >tidy; exit' TERM; sleep 60 & echo ready; wait"
    await bench.background_bash(action="start", name="a", command=command, until="ready")
    await bench.background_bash(action="stop", name="a")
    assert (tmp_path / "tidy").exists()


async def test_a_session_cannot_see_or_stop_anothers_jobs(shell):
    ann, bob = (Principal(name, scopes=["tools:*"]) for name in ("ann", "bob"))
    async with Workbench(shell, principal=ann) as bench:
        await bench.background_bash(action="start", name="a", command="sleep 60", wait=0)
        for session, principal in [("two", ann), ("three", bob)]:
            other = Workbench(agent=bench.agent, session=session, principal=principal)
            assert (await other.background_bash(action="status")).text == "There are no jobs."
            for action in ("logs", "stop"):
                assert "Known: none" in (await other.background_bash(action=action, name="a")).text
        assert "Running" in (await bench.background_bash(action="status", name="a")).text


class Pretend:
    sandboxed = True

    async def run(self, command, write):
        await asyncio.sleep(float(command.text))
        return 0


async def test_finished_jobs_do_not_pile_up_and_running_ones_are_limited():
    async with Workbench(Shell(".", executor=Pretend())) as bench:
        job = bench.background_bash
        for number in range(20):
            await job(action="start", name=f"done{number}", command="0")
        listed = (await job(action="status")).text
        assert "done19" in listed and listed.count("\n") < 10
        for number in range(9):
            last = await job(action="start", name=f"on{number}", command="60", wait=0)
        assert last.is_error and "Stop one of: on0" in last.text
        for number in range(140):
            other = Workbench(agent=bench.agent, session=f"s{number}")
            await other.background_bash(action="start", name="a", command="0")
        listed = (await job(action="status")).text
        assert "done" not in listed and listed.count("Running") == 8


async def test_a_forgotten_job_ends_by_itself():
    async with Workbench(Shell(".", executor=Pretend(), job_timeout=0.05)) as bench:
        call = await bench.background_bash(action="start", name="a", command="60", wait=30)
    assert "Timed out" in call.text


@pytest.mark.parametrize("kind", ["no session", "sub-agent"])
async def test_jobs_that_nobody_could_reach_again_end_with_their_run(shell, kind):
    sleepers = Sleepers()

    async def once_started(_):
        await sleepers.started()
        return "Done."

    async with Server(start("a", f"{sleepers.script} wait"), once_started, "Done.") as server:
        agent = Agent(server.model(), name="worker", plugins=[shell])
        if kind == "no session":
            await agent.run("Go")
        else:
            boss = Agent(server.model(), tools=[agent], store="memory")
            await boss.call("worker", {"task": "Go"}, session="a")
    assert len(server.requests) == 2 and not sleepers.processes()


async def test_closing_the_agent_ends_jobs_that_run_on_another_loop(shell):
    sleepers = Sleepers()
    with Server(start("a", f"{sleepers.script} wait", wait=0), "Done.") as server:
        agent = Agent(server.model(), plugins=[shell], store="memory")
        agent.run_sync("Go", session="a")
    await sleepers.started()
    await agent.aclose()
    assert not sleepers.processes()


HOST = """
import asyncio, os, sys
from tests.support.workbench import Workbench
from treadle.plugins import Shell

async def main(workspace, sandbox):
    bench = Workbench(Shell(workspace, sandbox=sandbox == "True", allow=["*"]))
    await bench.background_bash(action="start", name="a", command=input())
    if not os.fork():  # As multiprocessing does. It holds all that the host had open.
        os.read(0, 1)
        os._exit(0)
    await bench.bash(command=input())

asyncio.run(main(*sys.argv[1:]))
"""


async def test_no_process_outlives_a_killed_host(tmp_path, sandbox):
    job, command = Sleepers(), Sleepers()
    program = [sys.executable, "-c", HOST, tmp_path, str(sandbox)]
    with subprocess.Popen(program, stdin=subprocess.PIPE, cwd=Path(__file__).parents[3]) as host:
        try:
            host.stdin.write(f"{job.script} wait\n{command.script} wait\n".encode())
            host.stdin.flush()
            await job.started()
            await command.started()
        finally:
            host.kill()
        await until(lambda: not job.processes() and not command.processes())


@pytest.mark.needs("bwrap", "nsenter")
async def test_an_agent_mends_a_failing_test_and_runs_a_server(tmp_path):
    (tmp_path / "prices.py").write_text("def total(prices):\n    return sum(prices[1:])\n")
    (tmp_path / "test_prices.py").write_text(
        "import unittest, prices\n"
        "class Total(unittest.TestCase):\n"
        "    def test_all_count(self):\n"
        "        self.assertEqual(prices.total([1, 2]), 3)\n"
    )
    test = Call("bash", {"command": "python -B -m unittest"})
    fetch = "from urllib.request import *; print(urlopen('http://127.0.0.1:8123/prices.py').read())"

    def plan(status):
        return Call("write_todos", {"todos": [{"text": "Mend it", "status": status}]})

    def passes():
        command = [sys.executable, "-B", "-m", "unittest"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0

    script = [
        plan("in_progress"),
        test,
        Call("search_files", {"pattern": "def total"}),
        Call("read_file", {"path": "prices.py"}),
        Call("edit_file", {"path": "prices.py", "old_text": "[1:]", "new_text": ""}),
        test,
        start("web", "python -m http.server 8123 --bind 127.0.0.1", until="Serving"),
        Call("bash", {"command": f'python -c "{fetch}"'}),
        Call("background_bash", {"action": "logs", "name": "web", "until": "GET"}),
        Call("background_bash", {"action": "stop", "name": "web"}),
        plan("completed"),
        "Mended.",
    ]
    assert not passes()
    plugins = [Shell(tmp_path, sandbox=True), Files(tmp_path), Todos(), Completion(passes)]
    async with Server(*script) as server, Agent(server.model(), plugins=plugins) as agent:
        result = await agent.run("Mend the test, and try the server.")
    _, failed, found, read, _, passed, _, fetched, log, stopped, _ = server.requests[-1].results
    assert "Exit code 1" in failed and "2 != 3" in failed
    assert found == "prices.py:1:def total(prices):" and "2\t    return" in read
    assert "Exit code 0" in passed and "sum(prices)" in fetched
    assert '"GET /prices.py HTTP/1.1" 200' in log and stopped.startswith("web: Stopped")
    assert result.text == "Mended."
