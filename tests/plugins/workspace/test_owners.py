import asyncio
from pathlib import Path

import pytest

from tests.support.workbench import Workbench, as_user
from treadle import Agent, ConfigError, Principal, ScriptedModel, ToolCall, delete_session, erase
from treadle.plugins import Files, Shell, Workspace
from treadle.plugins.workspace.workspace import _users
from treadle.web.server import _HOLDER

pytestmark = pytest.mark.needs("bwrap", "git")
ANN, BOB = (Principal(name, scopes=["tools:*"]) for name in ("ann", "bob"))


def agent_on(workspace, *replies, store="memory", **options):
    plugins = [Shell(workspace), Files(workspace)]
    return Agent(ScriptedModel(*replies), plugins=plugins, store=store, **options)


@pytest.mark.parametrize("per", ["session", "principal"])
async def test_two_users_at_once_never_see_each_others_files(root, tmp_path, per):
    as_user(root, "echo seed >a; echo hunter2 >.env")
    workspace = Workspace(root, per=per, home=root / "homes")

    async def work(agent, user):
        bench = Workbench(agent=agent, session=user.id, principal=user)
        await bench.write_file(path=f"{root}/b", content=f"{user.id}\n")
        await bench.bash(command=f"echo {user.id} >>a")
        seen = await bench.bash(command=f"grep -rh . {tmp_path} | sort")
        return seen.text.split("\n")[1:], (await bench.search_files(pattern=".")).text

    async with agent_on(workspace) as agent:
        ann, bob = await asyncio.gather(work(agent, ANN), work(agent, BOB))
        later = await Workbench(agent=agent, session="later", principal=ANN).read_file(path="b")
    assert ann == (["ann", "ann", "seed"], "a:1:seed\na:2:ann\nb:1:ann")
    assert bob == (["bob", "bob", "seed"], "a:1:seed\na:2:bob\nb:1:bob")
    assert later.is_error == (per == "session")
    assert (root / "a").read_text() == "seed\n" and not (root / "b").exists()


async def test_a_workspace_outlasts_a_restart_and_goes_with_its_session(root, tmp_path):
    def restarted():
        return agent_on(Workspace(root, per="session"), store=tmp_path / "a.db")

    async with restarted() as agent:
        for session in ("one", "two"):
            await Workbench(agent=agent, session=session).bash(command=f"echo {session} >a")
        logged = (await agent.session("one").state()).plugin_data["workspace"]
    async with agent_on(Workspace(root, per="session"), store=tmp_path / "other.db") as agent:
        assert (await Workbench(agent=agent).read_file(path="a")).is_error
    async with restarted() as agent:
        assert (await Workbench(agent=agent).read_file(path="a")).text == "1\tone"
        await delete_session(agent.session("one").store, "one")
        assert (await Workbench(agent=agent).read_file(path="a")).is_error
    assert not Path(logged["path"]).exists()
    async with restarted() as agent:
        assert (await Workbench(agent=agent, session="two").read_file(path="a")).text == "1\ttwo"


async def test_changes_come_as_files_and_as_a_diff_that_git_applies(root):
    as_user(root, "git init -q; echo a >a; echo b >b; echo c >c; git add .; git commit -qm a")
    workspace = Workspace(root, per="principal")
    async with agent_on(workspace) as agent:
        script = r"""printf 'x\r\ny' >>a; rm b; touch c empty; echo n >'é "d"'; ln -s /etc/hosts l
            echo >sitecustomize.py; git -c user.name=a -c user.email=a commit -qam b"""
        call = await Workbench(agent=agent, principal=ANN).bash(command=script)
    assert call.text.startswith("Exit code 0")
    own = await workspace.of(ANN)
    assert await own.changes() == {"a": b"a\nx\r\ny", "b": None, "empty": b"", 'é "d"': b"n\n"}
    (root.parent / "patch").write_bytes((await own.diff()).encode())
    as_user(root, f"git apply ../patch; diff -r -x .git -x l -x 'site*' . {own.path}")
    await own.remove()
    assert not own.home.exists() and await own.changes() == {}


async def test_a_sub_agent_shares_it_and_a_run_with_no_session_leaves_none(root, tmp_path):
    workspace = Workspace(root, per="session", home=tmp_path / "homes")
    helper = agent_on(
        workspace, ToolCall("a", "bash", {"command": "echo hi >a"}), "Done.", name="h"
    )
    calls = ToolCall("b", "h", {"task": "Go"}), ToolCall("c", "read_file", {"path": "a"})
    async with agent_on(workspace, *calls, "Done.", tools=[helper]) as agent:
        assert (await agent.run("Go")).calls[-1].text == "1\thi"
        assert not list((tmp_path / "homes").iterdir())


class Elsewhere:
    """Runs commands in a folder for each workspace, which the plugins are not told of."""

    sandboxed = True

    def __init__(self, folder):
        self.folder = folder

    async def run(self, command, write):
        (folder := self.folder / command.workspace).mkdir(exist_ok=True)
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            "bash", "-c", command.text, cwd=folder, stdout=pipe, stderr=asyncio.subprocess.STDOUT
        )
        write((await process.communicate())[0])
        return process.returncode


async def test_with_an_executor_the_file_tools_act_where_the_commands_do(root):
    async with agent_on(Workspace("/not/here", per="session", executor=Elsewhere(root))) as agent:
        bench, name = Workbench(agent=agent), "d/it's $(x) \u00e9"
        script = "echo hunter2 >.env; ln -s .env e; ln -s .. up; echo 'echo 1' >s; chmod +x s"
        await bench.bash(command=script)
        await bench.write_file(path=name, content="one\n" * 40_000 + "two")
        await bench.edit_file(path=name.replace("\u00e9", "e\u0301"), old_text="two", new_text="2")
        await bench.edit_file(path="s", old_text="1", new_text="3")
        assert (await bench.bash(command="./s; tail -n1 d/*")).text.endswith("\n3\n2")
        found = (await bench.search_files(pattern="^2|hunter")).text
        assert found == f"{name}:40001:2\n[Not searched, being private: .env]"
        assert (await bench.list_files(path="d")).text == f"{name} (160,001 bytes)"
        for path, said in {"e": "private", "up/x": "outside", "no/x": "No such"}.items():
            assert said in (await bench.read_file(path=path)).text
        assert (await Workbench(agent=agent, session="two").list_files()).text == "No files."


def test_settings_that_would_be_ignored_are_refused(root):
    for make in (
        lambda: Workspace(root, per="user"),
        lambda: Workspace(root, home="homes"),
        lambda: Workspace(root, per="session", shared=True),
        lambda: Files(Workspace(root), shared=True),
        lambda: Files(Workspace(root), private=[]),
        lambda: Shell(Workspace(root), executor=Elsewhere(root)),
    ):
        with pytest.raises(ConfigError, match="Workspace"):
            make()


async def test_a_sessions_folder_goes_with_it_on_any_store_and_not_with_its_fork(root, tmp_path):
    workspace = Workspace(root, per="session", home=tmp_path / "homes")
    async with agent_on(workspace) as agent:
        await Workbench(agent=agent, session="s").write_file(path="a", content="a")
        own = await workspace.of(session := agent.session("s"))
        await delete_session(session.store, (await session.fork()).id)
        assert own.home.exists()
        await delete_session(session.store, "s")
        assert not own.home.exists()


@pytest.mark.parametrize("store", [None, "a.db"])
async def test_a_plain_folder_is_the_first_principals_also_after_a_restart(root, tmp_path, store):
    def started(folder=root, **options):
        plugins = [Shell(folder, **options), Files(folder, **options)]
        return Agent(ScriptedModel(), plugins=plugins, store=store and tmp_path / store)

    async def reads(agent, user):
        bench = Workbench(agent=agent, session=None, principal=user)
        calls = await bench.read_file(path="a"), await bench.bash(command="cat a")
        assert all("Ann's" in it.text or "shared=True" in it.text for it in calls)
        return [it.outcome for it in calls]

    async with started() as agent:
        await agent.call("write_file", {"path": "a", "content": "Ann's"}, principal=ANN)
        assert await reads(agent, BOB) == ["error"] * 2
        if store:
            await erase(agent.open_store, "ann")
            _users.clear()  # As in a new process.
    async with started() as agent:
        assert await reads(agent, BOB) == ["error"] * 2
        assert await reads(agent, ANN) == await reads(agent, None) == ["ok"] * 2
        assert await reads(agent, _HOLDER) == ["ok"] * 2
    async with started(shared=True) as agent:
        assert await reads(agent, BOB) == ["ok"] * 2
    for folder in (Workspace(root, owner="bob"), root):
        async with started(folder) as agent:
            assert await reads(agent, ANN) == ["error"] * 2
            assert await reads(agent, BOB) == ["ok"] * 2
        if store:
            _users.clear()
