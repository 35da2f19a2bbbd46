"""Scheduled messages, and turns that go on by themselves."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.support.server import Call
from tests.support.waiting import until
from treadle import Agent, Context, LimitReached, Principal, ScriptedModel, StoreError, tool

REFUND = Call("refund", {"order": "1"})
SOON, LATER = timedelta(seconds=0.1), timedelta(days=1)


async def test_a_scheduled_message_runs_once_when_due_as_the_programs(make_agent, server):
    session = make_agent().session("s")
    await session.send("Follow up", at=SOON, id="m")
    await session.send("Follow up", at=SOON, id="m")
    await session.send("Much later", at=datetime.now(UTC) + LATER)
    await session.cancel(await session.send("Never mind", at=SOON))
    await asyncio.sleep(0.1)
    woken = await asyncio.gather(*(make_agent().wake() for _ in range(4)))
    assert [id for it in woken for id in it.carried_on] == ["s"]
    [request] = server.requests
    assert ("scheduled" in request.last, request.last.endswith("Follow up")) == (True, True)
    assert [info.due > datetime.now(UTC).timestamp() for info in await make_agent().sessions()] == [
        True
    ]


async def test_a_scheduled_message_withdraws_no_approval(make_agent, server, bank):
    agent = make_agent(REFUND, tools=[bank.refund(approval=True)])
    [request] = (await agent.run("Go", session="s")).pending
    await agent.session("s").send("Follow up", at=timedelta(0))
    assert ((await agent.wake()).carried_on, await agent.pending()) == ([], [request])
    await agent.session("s").approve(request.id)
    await agent.wake()
    assert (bank.refunds, server.requests[-1].last.endswith("Follow up")) == (["1"], True)


async def test_an_approval_that_expires_wakes_its_turn(make_agent, server, bank):
    agent = make_agent(REFUND, tools=[bank.refund(approval=True)], approval_ttl=0.2)
    await agent.run("Go", session="s")
    agent.keep_waking()
    await until(lambda: len(server.requests) == 2)
    assert ("expired" in server.requests[1].last, bank.refunds) == (True, [])


async def crashed(agent, session="s", **options):
    """Leave a turn open, as a kill would."""

    def die(turn):
        raise StoreError("The process is gone.")

    def plugin(host):
        host.before_step(die)

    agent.load(plugin)
    with pytest.raises(StoreError):
        await agent.run("Go", session=session, **options)
    await agent.unload(plugin)


async def test_wake_takes_only_the_turns_that_it_can_run_as_they_were(make_agent, server):
    agent = make_agent()
    await crashed(agent, "plain")
    await crashed(agent, "deps", deps=1, principal=Principal("ann"))
    await crashed(agent, "model", model=server.model())
    await crashed(make_agent(name="other"), "other")
    woken = await make_agent().wake()
    assert (woken.carried_on, sorted(woken.left)) == (["plain"], ["deps", "model", "other"])

    @tool(granted=True)
    def whose(context: Context) -> str:
        return context.deps

    supplied = make_agent(Call("whose"), tools=[whose], deps_for=lambda who: f"{who.id}'s")
    assert (await supplied.wake()).carried_on == ["deps"]
    assert server.requests[-1].last == "ann's"


async def test_a_turn_that_keeps_crashing_at_one_step_is_stopped(make_agent):
    tries = []

    def die(turn):
        tries.append(1)
        raise StoreError("The process is gone.")

    await crashed(make_agent())
    agent = make_agent(plugins=[lambda host: host.before_step(die)])
    for _ in range(8):
        await agent.wake()
    with pytest.raises(LimitReached, match="same step"):
        await agent.session("s").wait()
    assert len(tries) == 5


async def test_a_turn_that_a_shutdown_cuts_short_is_woken_by_the_next_process(make_agent, bank):
    bank.open.clear()
    old = make_agent(REFUND, tools=[bank.refund()])
    await old.session("s").send("Go")
    await bank.entered.wait()
    await old.aclose(grace=0)
    new = make_agent(tools=[bank.refund()])
    assert (await new.wake()).carried_on == ["s"]
    assert ((await new.session("s").result()).text, bank.refunds) == ("Done.", ["1"])


async def test_waking_makes_no_idle_session_look_newer(make_agent):
    agent = make_agent()
    await agent.run("Hi", session="s")
    await agent.session("s").fork(id="copy")
    before = [(info.id, info.updated_at) for info in await agent.sessions()]
    assert (await agent.wake()).carried_on == []
    assert [(info.id, info.updated_at) for info in await agent.sessions()] == before
    assert await agent.open_store.due(1e18) == []


@pytest.mark.parametrize("events", [3, 1000])
async def test_a_store_of_format_1_learns_which_sessions_are_due(tmp_path, events):
    with closing(sqlite3.connect(tmp_path / "old.db")) as database:
        stored = Path(__file__).parents[1] / "sessions/format_1/sqlite.sql"
        database.executescript(stored.read_text(encoding="utf-8"))
        ends = "SELECT max(seq) FROM treadle_events WHERE event LIKE '%TurnEnded%'"
        last = min(events, *database.execute(ends).fetchone())
        database.execute("DELETE FROM treadle_events WHERE seq > ?", [last])
        database.execute("UPDATE treadle_sessions SET seq = ?", [last])
        database.commit()
    async with Agent(ScriptedModel(), store=tmp_path / "old.db") as agent:
        assert len(await agent.open_store.due(0)) == (events == 3)
