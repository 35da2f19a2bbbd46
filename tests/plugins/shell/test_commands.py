import asyncio
import os
import re
import tracemalloc

import pytest

from tests.support.server import Call, Server
from tests.support.workbench import Sleepers, Workbench
from treadle import Agent, ConfigError, OutputDelta, Principal
from treadle.plugins import Shell


async def test_a_result_has_the_exit_code_the_duration_and_both_streams(bench, tmp_path):
    call = await bench.bash(command="pwd; echo é >/dev/stderr; exit 3")
    assert call.outcome == "ok"
    assert re.fullmatch(rf"Exit code 3 after \d+\.\d s\.\n{tmp_path}\né", call.text)


async def test_signals_work_as_in_a_terminal(bench):
    call = await bench.bash(command="yes | head -1; kill -9 0")
    assert call.outcome == "unknown" and re.search(r"Exit code 137 .* s\.\ny(?!\n)", call.text)


async def test_a_command_that_reads_its_input_returns(bench):
    assert (await bench.bash(command="cat; read x; echo done")).text.endswith("\ndone")


async def test_children_that_hold_the_pipe_end_when_the_shell_exits(bench, tmp_path):
    sleepers = Sleepers()
    script = f"{sleepers.script} until [ -e go ]; do sleep 0.02; done; echo done"
    call = asyncio.create_task(bench.bash(command=script))
    await sleepers.started()
    (tmp_path / "go").touch()
    assert (await call).text.endswith("\ndone")
    assert not sleepers.processes()


async def test_a_time_out_ends_the_tree_and_comes_before_the_agents(shell):
    sleepers = Sleepers()
    async with Workbench(shell, tool_timeout=0.01) as bench:
        call = await bench.bash(command=f"{sleepers.script} echo so far; wait", timeout=2)
    assert call.outcome == "unknown"
    assert "Timed out" in call.text and "\nso far" in call.text
    assert not sleepers.processes()


async def test_the_model_cannot_ask_for_more_than_max_timeout(tmp_path):
    shell = Shell(tmp_path, sandbox=False, allow=["*"], timeout=0.1, max_timeout=0.2)
    call = await Workbench(shell).bash(command="sleep 60", timeout=1000)
    assert "Timed out" in call.text


@pytest.mark.parametrize("by", ["task", "session"])
async def test_a_cancel_ends_the_tree(bench, by):
    sleepers = Sleepers()
    task = asyncio.create_task(bench.bash(command=f"{sleepers.script} wait"))
    await sleepers.started()
    if by == "task":
        task.cancel()
    else:
        await bench.agent.session("one").cancel()
    await asyncio.wait([task])
    assert not sleepers.processes()
    assert (await bench.bash(command="echo next")).text.endswith("next")


async def test_endless_output_is_stopped_in_bounded_memory_and_bounded_events(shell):
    async with Server(Call("bash", {"command": "echo first; yes"}), "Oops.") as server:
        agent = Agent(server.model(), plugins=[shell])
        tracemalloc.start()
        try:
            async with agent.stream("Go") as run:
                live = "".join([e.text async for e in run if isinstance(e, OutputDelta)])
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert re.search(r"Printed more than 256 MB.*\nfirst\ny\n", server.requests[1].results[0])
    assert len(live) < 300_000 and live.endswith("[Live output ends here.]\n")
    assert peak < 50_000_000


async def test_output_is_live_and_a_split_character_stays_whole(shell, tmp_path):
    script = r"printf 'a\303'; until [ -e go ]; do sleep 0.02; done; printf '\251'"
    async with Server(Call("bash", {"command": script}), "Done.") as server:
        live = ""
        async with Agent(server.model(), plugins=[shell]).stream("Go") as run:
            async for event in run:
                if isinstance(event, OutputDelta):
                    live += event.text
                    (tmp_path / "go").touch()
    assert live == "aé"


async def test_long_output_keeps_its_end(bench):
    text = (await bench.bash(command="seq 300000")).text
    assert "\n1\n2\n" in text and text.endswith("\n299999\n300000")


async def test_binary_output_is_described(bench):
    assert "5,000 bytes of binary" in (await bench.bash(command="head -c5000 /dev/zero")).text
    assert "alpha" in (await bench.bash(command=r"printf 'alpha\0beta\0'")).text


async def test_the_hosts_secrets_are_not_in_the_environment(tmp_path, sandbox, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "hunter2")
    shell = Shell(tmp_path, sandbox=sandbox, allow=["*"], env={"GIVEN": "freely"})
    text = (await Workbench(shell).bash(command=r"env; tr '\0' ' ' </proc/$PPID/environ")).text
    assert "GIVEN=freely" in text and "hunter2" not in text


async def test_commands_leave_no_open_file_behind(bench):
    async def work():
        await bench.background_bash(action="start", name="a", command="sleep 60", wait=0.05)
        await bench.bash(command="true")
        await bench.background_bash(action="stop", name="a")
        return set(os.listdir("/proc/self/fd"))

    before = await work()
    await work()
    assert len(await work()) <= len(before)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"command": " \n"}, "empty"),
        ({"command": "echo \0"}, "NUL"),
        ({"command": "#" * 200_000}, "Write it to a file"),
        ({"command": "true", "timeout": -1}, "positive"),
    ],
)
async def test_a_bad_command_is_explained(bench, arguments, said):
    call = await bench.bash(**arguments)
    assert call.is_error and said in call.text


async def test_a_workspace_that_has_gone_is_reported(bench, tmp_path):
    tmp_path.rmdir()
    assert "could not be started" in (await bench.bash(command="true")).text


@pytest.mark.parametrize(
    "options",
    [
        {"workspace": "no-such-folder"},
        {"allow": "ls"},
        {"timeout": 0},
        {"memory": "2G"},
        {"network": "no"},
        {"readable": ["no-such-file"]},
        {"executor": object(), "network": True},
    ],
)
def test_bad_settings_are_refused(tmp_path, options):
    with pytest.raises(ConfigError, match="Shell"):
        Shell(**{"workspace": tmp_path, **options})


async def test_each_run_target_is_enforced(shell, tmp_path):
    async with Workbench(shell, allowed_targets=["bash"]) as bench:
        assert (await bench.bash(command="true")).outcome == "ok"
        call = await bench.background_bash(action="start", name="a", command="touch ran")
        assert call.outcome == "denied"
    async with Workbench(shell, allowed_targets=["tool", "background_bash"]) as bench:
        assert (await bench.bash(command="touch ran")).outcome == "denied"
    assert not (tmp_path / "ran").exists()


async def test_an_app_can_route_commands_to_its_own_executor(caplog):
    class Remote:
        sandboxed = True

        async def run(self, command, write):
            if command.text == "break":
                raise ConnectionError("password")
            write(f"{command.context.principal.id} ran {command.text}".encode())
            return 7

    ann = Principal("ann", scopes=["tool:bash"])
    bench = Workbench(Shell("/not/here", executor=Remote()), principal=ann)
    assert re.fullmatch("Exit code 7 .*\nann ran ls", (await bench.bash(command="ls")).text)
    broken = await bench.bash(command="break")
    assert broken.outcome == "unknown" and "ConnectionError" in broken.text
    assert "password" not in broken.text and "password" in caplog.text
