"""Deleting by age takes nothing that is new."""

from datetime import timedelta

import pytest

from tests.support.stores import kinds, notes
from treadle import Agent, ConfigError, ScriptedModel, delete_idle_sessions, fork_session, tool
from treadle.testing import tool_call
from treadle.types.events import CancelAsked, SessionStarted

pytestmark = kinds("memory", "jsonl", "sqlite", "postgres")


@pytest.fixture(autouse=True)
async def old(store):
    await store.append("old", [SessionStarted("desk", at=1), CancelAsked(at=2)], after=0)


async def test_a_new_fork_of_an_old_session_is_kept(store):
    fork = await fork_session(store, "old")
    assert await delete_idle_sessions(store, 3600) == ["old"]
    assert await store.read(fork)


@pytest.mark.parametrize("moment", ["claim", "delete"])
async def test_what_is_sent_at_the_last_moment_saves_its_session(store, monkeypatch, moment):
    real = getattr(store, moment)

    async def overtaken(*arguments):
        await store.append("old", notes("sent"), after=2)
        return await real(*arguments)

    monkeypatch.setattr(store, moment, overtaken)
    assert await delete_idle_sessions(store, 3600) == []
    assert len(await store.read("old")) == 3


async def test_a_negative_age_is_refused(store):
    with pytest.raises(ConfigError, match="zero or more"):
        await delete_idle_sessions(store, -3600)


async def test_what_waits_or_is_unsettled_is_spared_and_the_rest_goes(store):
    def wire() -> str:
        raise TimeoutError

    @tool(approval=True, on_message="keep")
    def refund() -> str:
        return "Refunded."

    model = ScriptedModel("Hello.", tool_call(refund), "Not yet.", "Hello.")
    agent = Agent(model, tools=[wire, refund], store=store)
    await agent.run("Hi", session="done")
    await agent.session("unknown").call("wire")
    await agent.session("asks").call("refund")
    for message in ("Refund me", "Well?"):
        await agent.run(message, session="kept")
    await agent.session("scheduled").send("Later", at=timedelta(days=1))
    await agent.run("Hi", session="scheduled")
    assert sorted(await delete_idle_sessions(store, 0)) == ["done", "old"]
