import re
import socket
import subprocess
import sys

import pytest

from tests.support.workbench import Workbench, as_user
from treadle import Agent, ConfigError, Principal, ScriptedModel
from treadle.plugins import Shell, Workspace

pytestmark = pytest.mark.needs("bwrap", "nsenter")


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


async def run(workspace, command, **options):
    return (await Workbench(Shell(workspace, **options)).bash(command=command)).text


async def test_only_the_workspace_can_be_changed(workspace, tmp_path):
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "a").write_text("kept")
    script = f"echo >in; echo >../out; echo lost >{tools}/a; cat {tools}/a"
    text = await run(workspace, script, readable=[tools])
    assert "Read-only file system" in text and text.endswith("kept")
    assert (workspace / "in").exists() and not (tmp_path / "out").exists()


async def test_the_home_folder_cannot_be_read_even_through_a_link(workspace, tmp_path, monkeypatch):
    (tmp_path / "key").write_text("hunter2")
    monkeypatch.setenv("HOME", str(tmp_path))
    (workspace / "link").symlink_to(tmp_path / "key")
    text = await run(workspace, f"cat ~/key {tmp_path}/key link")
    assert text.count("No such file") == 3


async def test_a_command_has_no_privileges(workspace):
    assert "CapEff:\t0000000000000000" in await run(workspace, "cat /proc/self/status")


@pytest.mark.parametrize("network", [False, True])
async def test_the_hosts_network_is_reached_only_if_allowed(workspace, network):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        probe = f"echo >/dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        async with Workbench(Shell(workspace, network=network)) as bench:
            alone = await bench.bash(command=probe)
            job = await bench.background_bash(action="start", name="a", command=probe, wait=30)
    assert ("Exit code 0" in alone.text, "Exit code 0" in job.text) == (network, network)


async def test_a_session_reaches_its_own_server_and_no_other_does(workspace):
    async with Workbench(Shell(workspace)) as bench:
        serve = "python -m http.server 8123 --bind 127.0.0.1"
        await bench.background_bash(action="start", name="web", command=serve, until="Serving")
        probe = "echo >/dev/tcp/127.0.0.1/8123"
        assert "Exit code 0" in (await bench.bash(command=probe)).text
        other = Workbench(agent=bench.agent, session="two")
        await other.background_bash(action="start", name="idle", command="sleep 60")
        assert "refused" in (await other.bash(command=probe)).text


@pytest.mark.needs("git")
async def test_no_git_hook_can_be_planted(workspace):
    subprocess.run(["git", "init", "-q", workspace], check=True)
    text = await run(workspace, "echo >.git/hooks/pre-commit; mv .git old; git status")
    assert "No commits yet" in text
    assert not (workspace / ".git/hooks/pre-commit").exists() and not (workspace / "old").exists()


async def test_the_agents_own_python_cannot_be_changed(workspace, monkeypatch):
    (workspace / "envs/a/lib").mkdir(parents=True)
    monkeypatch.setattr(sys, "prefix", str(workspace / "envs/a"))
    await run(workspace, "touch envs/a/lib/x.pth; mv envs/a envs/b; mv envs old; touch ran")
    assert (workspace / "ran").exists() and not list((workspace / "envs/a/lib").iterdir())


async def test_a_link_planted_as_git_shows_nothing_to_a_later_command(workspace, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private/key").write_text("hunter2")
    await run(workspace, f"ln -s {tmp_path}/private .git")
    assert "No such file" in await run(workspace, "cat .git/key")


async def test_without_a_working_sandbox_commands_need_approval(workspace, tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setattr("os.defpath", str(tmp_path))
    agent = Workbench(Shell(workspace)).agent
    assert (await agent.call("bash", {"command": "touch ran"}, session="a")).status == "waiting"
    assert not (workspace / "ran").exists()
    with pytest.raises(ConfigError, match="no namespaces"):
        Shell(workspace, sandbox=True)


@pytest.mark.parametrize("store", ["data/desk.db", "data/sessions/"])
async def test_a_store_in_the_workspace_can_be_neither_read_nor_lost(tmp_path, store):
    options = {"plugins": [Shell(tmp_path, sandbox=True)], "store": f"{tmp_path}/{store}"}
    async with Agent(ScriptedModel("Noted."), **options) as agent:
        await agent.run("My PIN is hunter2.", session="ann")
        bench = Workbench(agent=agent)
        for command in ("grep -rao 'hunter.' .", "mv data moved", "grep -rao 'hunter.' ."):
            assert "hunter2" not in (await bench.bash(command=command)).text
        await bench.bash(command="rm -rf ./*; mkdir data; echo kept > data/new")
    assert (tmp_path / "data/new").read_text() == "kept\n"
    async with Agent(ScriptedModel(), **options) as agent:
        assert (await agent.session("ann").state()).history[0].text == "My PIN is hunter2."


def plant(workspace, *names):
    for name in names:
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text("hunter2")


async def test_the_users_secrets_can_be_neither_read_nor_lost(workspace):
    plant(workspace, ".env", "apps/web/.env.local", ".aws/credentials", "data/a.key")
    agent = Agent(ScriptedModel(), plugins=[Shell(workspace)], store=f"{workspace}/data/desk.db")
    async with Workbench(agent=agent) as bench:
        for command in ("cat .env; grep -r hunter .", "mv .env a; ln .env b; rm -rf .env; cat a b"):
            text = (await bench.bash(command=command)).text
            assert "hunter2" not in text and "bwrap" not in text
        await bench.bash(command="echo mine > apps/.env")
        assert (await bench.bash(command="cat apps/.env")).text.endswith("mine")
    assert (workspace / ".env").read_text() == "hunter2"
    assert "hunter2" in await run(workspace, "cat .env", private=[])


async def test_commands_need_approval_where_the_host_imports(workspace, monkeypatch, caplog):
    monkeypatch.setattr(sys, "prefix", str(workspace / ".venv"))
    monkeypatch.syspath_prepend(workspace / ".venv/lib")
    assert "Exit code 0" in await run(workspace, "true")
    monkeypatch.syspath_prepend(workspace)
    agent = Workbench(Shell(workspace)).agent
    assert (await agent.call("bash", {"command": "touch a.py"}, session="a")).status == "waiting"
    assert "sys.path" in caplog.text


async def test_own_files_are_covered_in_a_readable_folder(workspace, tmp_path):
    shell = Shell(workspace, readable=[tmp_path])
    async with Agent(ScriptedModel("Noted."), plugins=[shell], store=f"{tmp_path}/logs/") as agent:
        await agent.run("My PIN is hunter2.", session="ann")
        (tmp_path / "open").write_text("hunter3")
        text = (await Workbench(agent=agent).bash(command="grep -rhao 'hunter[0-9]' ..")).text
    assert "hunter3" in text and "hunter2" not in text


async def test_one_process_cannot_pass_the_limit_on_memory(workspace):
    text = await run(workspace, "python -c 'bytearray(300_000_000)'", memory=100_000_000)
    assert "MemoryError" in text


@pytest.mark.parametrize(
    ("command", "limit", "said"),
    [
        ("for i in {1..40}; do sleep 60 & done; wait", {"processes": 20}, "processes|fork"),
        (
            """for i in 1 2 3; do python -c 'import time; a = b"x" * 45**4 * 10; time.sleep(60)' &
            done; wait""",
            {"memory": 100_000_000},
            "bytes of memory",
        ),
        ("head -c 60M /dev/zero >/tmp/a", {"memory": 50_000_000}, "No space left"),
    ],
)
async def test_a_command_is_held_to_its_limits_as_a_whole(workspace, command, limit, said):
    assert re.search(said, await run(workspace, command, **limit))


@pytest.mark.parametrize("per", [None, "session"])
async def test_a_full_workspace_stops_a_command_and_can_be_emptied(workspace, per):
    async with Workbench(Shell(Workspace(workspace, per=per, disk=1_000_000))) as bench:
        fill = "for i in {1..30}; do head -c 900k /dev/zero >$i.bin; done; sleep 60"
        call = await bench.bash(command=fill)
        assert call.outcome == "unknown" and "past 1,000,000 bytes" in call.text
        await bench.bash(command="rm -f *.bin")
        assert (await bench.bash(command="echo a >a; ls")).text.endswith("s.\na")
    assert not list(workspace.glob("*.bin"))


async def test_a_folder_too_large_to_copy_is_refused(workspace):
    (workspace / "data").write_bytes(bytes(2000))
    assert "Workspace(disk=" in await run(Workspace(workspace, disk=1000), "true")


async def test_a_writable_folder_has_the_workspaces_rules(workspace, tmp_path):
    (out := tmp_path / "out").mkdir()
    as_user(out, "git init -q; echo KEY=hunter2 >.env; echo old >report.txt")
    shell = Shell(workspace, writable=[out])
    async with Agent(ScriptedModel(), plugins=[shell], store=out / "log.db") as agent:
        bench = Workbench(agent=agent)
        done = await bench.bash(command=f"echo >here; cd {out}; ls -A; echo new >>report.txt")
        assert (done.outcome, done.text.split()[-2:]) == ("ok", [".git", "report.txt"])
        assert ".env" not in done.text and (workspace / "here").exists()
        assert (out / "report.txt").read_text() == "old\nnew\n"
        done = await bench.bash(command=f"cd {out}; echo >.git/hooks/x; echo >sitecustomize.py")
        assert (done.outcome, f"{out}/sitecustomize.py: " in done.text) == ("unknown", True)
        assert not ((out / ".git/hooks/x").exists() or (out / "sitecustomize.py").exists())


async def test_a_writable_folder_is_one_principals_and_stands_apart(workspace, tmp_path):
    for name in ("out", "other"):
        (tmp_path / name).mkdir()
    for id, folder, outcome in [("ann", workspace, "ok"), ("bo", tmp_path / "other", "error")]:
        shell = Shell(folder, writable=[tmp_path / "out"])
        async with Workbench(shell, principal=Principal(id, ["tools:*"])) as bench:
            assert (await bench.bash(command="true")).outcome == outcome
    for first, further in [(workspace, ""), (Workspace(workspace, per="session"), "out")]:
        with pytest.raises(ConfigError, match="writable"):
            Shell(first, writable=[tmp_path / further])
