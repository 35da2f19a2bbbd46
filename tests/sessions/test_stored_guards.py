"""Unknown calls and open approvals of format 1, which logged each `SecretStr` as asterisks."""

import shutil
from pathlib import Path

import pytest
from pydantic import SecretStr

from treadle import Agent, ScriptedModel, ToolCall, tool

STORED = Path(__file__).with_name("format_1") / "secrets"


@pytest.fixture
def keys():
    return []


@pytest.fixture
async def desk(keys, tmp_path):
    def set_key(key: SecretStr) -> None:
        keys.append(key.get_secret_value())

    def script(request):
        said = request.messages[-1].text
        return ToolCall("", "set_key", {"key": said}) if said.startswith("hunter") else "Done."

    tools = [set_key, tool(set_key, name="rotate_key", approval=True)]
    store = shutil.copytree(STORED, tmp_path / "sessions")
    async with Agent(ScriptedModel(script, script), name="desk", tools=tools, store=store) as agent:
        yield agent


@pytest.mark.parametrize("id", ["unknown", "delegated"])
@pytest.mark.parametrize("forked", [False, True])
async def test_an_unknown_call_is_still_guarded(desk, keys, id, forked):
    session = await desk.session(id).fork(0) if forked else desk.session(id)
    assert ((await session.run("hunter2")).status, keys) == ("waiting", [])


async def test_another_secret_is_a_new_call_where_the_log_has_what_was_sent(desk, keys):
    await desk.run("hunter3", session="unknown")
    assert keys == ["hunter3"]


async def test_unknown_calls_are_listed_and_can_be_resolved(desk):
    calls = await desk.unsettled()
    assert [call.session for call in calls] == ["unknown", "delegated"]
    for call in calls:
        await desk.session(call.session).resolve(call.call_id, "It was set.")
    assert await desk.unsettled() == []


async def test_an_open_approval_is_asked_again_and_its_call_runs_once(desk, keys):
    session = desk.session("waiting")
    [old] = await session.pending()
    [new] = (await session.approve(old.id)).pending
    assert ("hunter2" in repr(new), keys) == (False, [])
    assert ((await session.approve(new.id)).status, keys) == ("completed", ["hunter2"])


async def test_a_fork_that_format_1_made_guards_its_original(keys, tmp_path):
    def set_key(key: SecretStr) -> None:
        keys.append(key)

    shutil.copytree(STORED.with_name("forked"), tmp_path / "sessions")
    async with Agent(name="desk", tools=[set_key], store=tmp_path / "sessions") as agent:
        result = await agent.call("set_key", {"key": "hunter2"}, session="original")
    assert (result.status, keys) == ("waiting", [])
