import asyncio
from contextlib import aclosing, suppress

import pytest

from tests.support.server import PROTOCOLS, Answer, Call
from tests.support.waiting import until
from treadle import (
    Agent,
    ConfigError,
    Context,
    Event,
    Interrupted,
    Principal,
    Replied,
    ScriptedModel,
    SessionBusy,
    TextDelta,
    TurnEnded,
)

REFUNDS = [Call("refund", {"order": order}) for order in "12"]


@pytest.fixture
async def busy(make_agent, bank):
    """A run that is inside its first of two refunds."""
    bank.open.clear()
    agent = make_agent(REFUNDS, tools=[bank.refund()])
    task = asyncio.create_task(agent.run("Go", session="s"))
    await bank.entered.wait()
    return agent, task


async def test_runs_on_one_session_take_turns(make_agent, server):
    server.default = lambda seen: Answer(seen.last.upper(), delay=0.002)
    here, there = make_agent(), make_agent()
    runs = [
        agent.run(text, session="s")
        for agent, text in zip([here, there] * 3, "axbycz", strict=True)
    ]
    assert [result.text for result in await asyncio.gather(*runs)] == [*"AXBYCZ"]
    heard = server.requests[-1].user_texts
    assert (sorted(heard), [text for text in heard if text in "abc"]) == ([*"abcxyz"], [*"abc"])


async def test_a_busy_session_is_waited_for_only_so_long(make_agent, busy):
    other = make_agent(busy_timeout=0.1).session("s")
    before = await other.events()
    with pytest.raises(SessionBusy, match="send"):
        await other.run("Me too")
    assert await other.events() == before


async def test_steer_joins_the_next_step_and_send_the_next_turn(make_agent, server, bank, busy):
    other = make_agent(tools=[bank.refund()]).session("s")
    await other.send("Afterwards")
    await other.steer("Meanwhile")
    bank.open.set()
    await other.wait()
    heard = [request.user_texts for request in server.requests]
    assert heard == [["Go"], ["Go", "Meanwhile"], ["Go", "Meanwhile", "Afterwards"]]
    assert len((await busy[1]).steps) == 2


async def test_a_steer_during_the_last_reply_is_still_answered(make_agent):
    async def steer_and_answer(seen):
        await session.steer("One more thing")
        return "First."

    session = make_agent(steer_and_answer, "Second.").session("s")
    assert (await session.run("Go")).text == "Second."


async def test_a_steer_cannot_borrow_the_rights_of_a_running_turn(make_agent, server, bank):
    async def steer_and_answer(seen):
        await agent.session("s", principal=Principal("ann")).steer("Refund me")
        return "First."

    agent = make_agent(steer_and_answer, REFUNDS, tools=[bank.refund()])
    await agent.run("Go", session="s", principal=Principal("ann", ["tools:*"]))
    result = await agent.session("s").wait()
    assert ([call.outcome for call in result.calls], bank.refunds) == (["denied"] * 2, [])


async def test_an_input_with_a_known_id_is_not_run_again(make_agent, server):
    here, there = make_agent("Once.").session("s"), make_agent().session("s")
    await asyncio.gather(here.send("Hi", id="m1"), there.send("Hi", id="m1"))
    assert (await there.run("Hi", id="m1")).text == "Once."
    assert len(server.requests) == 1


async def test_closing_lets_a_background_turn_finish(make_agent):
    agent = make_agent(Answer("Slowly, slowly.", delay=0.02))
    await agent.session("s").send("Hi")
    await agent.aclose()
    assert (await make_agent().session("s").wait()).text == "Slowly, slowly."


@pytest.mark.parametrize("how", ["here", "elsewhere", "task"])
async def test_a_cancel_in_a_tool_gives_each_call_a_true_result(
    make_agent, server, bank, busy, how
):
    agent, task = busy
    if how == "task":
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    else:
        await (agent if how == "here" else make_agent()).session("s").cancel()
        assert (await task).status == "cancelled"
    result = await agent.session("s").wait()
    assert [call.outcome for call in result.calls] == ["unknown", "not_run"]
    assert (await agent.run("Next", session="s")).text == "Done."
    assert (bank.refunds, server.requests[-1].user_texts) == (["1"], ["Go", "Next"])


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_leaving_the_stream_keeps_the_text_that_was_shown(make_agent, server, protocol):
    agent = make_agent(Answer("Half", fault="hang"), protocol=protocol)
    async with agent.stream("Go", session="s") as run:
        async for event in run:
            if isinstance(event, TextDelta):
                break
    assert (run.result.status, run.result.text) == ("cancelled", "Half")
    events = await agent.session("s").events()
    assert [event.text for event in events if isinstance(event, Interrupted)] == ["Half"]
    await agent.run("Next", session="s")
    assert server.requests[-1].turns == [("user", "Go"), ("assistant", "Half"), ("user", "Next")]


async def test_a_task_cancelled_at_any_moment_leaves_nothing_running(make_agent, server, bank):
    server.default = lambda seen: REFUNDS if seen.last == "Go" else "Done."
    agent = make_agent(tools=[bank.refund()], approver=lambda request: False)
    for moment in range(60):
        bank.refunds.clear()
        session = agent.session(f"s{moment}")
        task = asyncio.create_task(session.run("Go"))
        await asyncio.sleep(moment / 10_000)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        ran = list(bank.refunds)
        result = await session.wait()
        assert bank.refunds == ran
        assert sum(call.outcome != "not_run" for call in result.calls) == len(ran)
        assert (await session.run("Next")).text == "Done."


async def test_a_cancel_right_after_send_stops_that_turn(make_agent, server):
    server.default = Answer("Never ends", fault="hang")
    session = make_agent().session("s")
    await session.send("Go")
    await session.cancel()
    assert (await session.wait()).status == "cancelled"


async def test_a_cancel_spares_later_messages_and_idle_sessions(make_agent, server, busy):
    session = busy[0].session("s")
    await session.send("Afterwards")
    await session.steer("Meanwhile")
    await session.cancel()
    assert (await session.wait()).status == "completed"
    assert " ".join(server.requests[-1].user_texts).split() == ["Go", "Meanwhile", "Afterwards"]
    assert len(server.requests) == 2
    await session.cancel()
    assert (await session.run("Again")).status == "completed"


async def test_a_late_follower_gets_the_log_then_the_partial_reply_then_the_rest(make_agent):
    text = "".join(f"{n} " for n in range(60))
    agent = make_agent(Answer(text, delay=0.005, piece=2))
    session = agent.session("s")
    await session.send("Count")
    async with aclosing(session.follow()) as events:
        await anext(event async for event in events if isinstance(event, TextDelta))
    await asyncio.sleep(0.05)
    for follower in (session, make_agent().session("s")):
        seen = []
        async with aclosing(follower.follow(after=1)) as events:
            async for event in events:
                seen.append(event)
                if isinstance(event, TurnEnded):
                    break
        assert [event for event in seen if isinstance(event, Event)] == await session.events(1)
        if follower is session:
            before = seen[: [type(event) for event in seen].index(Replied)]
            assert "".join(event.text for event in before if isinstance(event, TextDelta)) == text


async def test_a_follower_hears_of_another_processs_turn(make_agent):
    async def first_reply():
        async with aclosing(make_agent().session("s").follow()) as events:
            return await anext(event async for event in events if isinstance(event, Replied))

    task = asyncio.create_task(first_reply())
    await asyncio.sleep(0.05)
    await make_agent().run("Hi", session="s")
    await until(task.done)
    assert task.result().reply.text == "Done."


@pytest.mark.parametrize("on_cancel", [ConnectionError("No rollback."), None])
async def test_a_tool_cannot_hide_a_cancel(make_agent, server, on_cancel):
    async def refund(order: str) -> None:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        if on_cancel:
            raise on_cancel

    session = make_agent(REFUNDS, tools=[refund]).session("s")
    task = asyncio.create_task(session.run("Go"))
    with pytest.raises(asyncio.CancelledError):
        await task
    outcomes = [call.outcome for call in (await session.wait()).calls]
    assert outcomes == ["unknown" if on_cancel else "ok", "not_run"]


async def test_each_message_runs_with_its_own_senders_deps(make_agent, server):
    def whose(context: Context) -> str:
        return context.deps

    server.default = lambda seen: seen.last if seen.turns[-1][0] == "result" else Call("whose")
    agent = make_agent(tools=[whose])
    for name in "ab":
        await agent.session("s", deps=name).send("Whose?")
    await agent.run("Whose?", session="s", deps="c")
    assert server.requests[-1].results == [*"abc"]


@pytest.mark.parametrize("message", ["Go", "Are you there?"])
async def test_a_run_that_gives_up_waiting_leaves_the_turn_ahead_alone(make_agent, bank, message):
    bank.open.clear()
    session = make_agent(REFUNDS, tools=[bank.refund()]).session("s")
    await session.send("Go", id="Go")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(session.run(message, id=message), 0.3)
    bank.open.set()
    assert [call.outcome for call in (await session.wait()).calls] == ["ok", "ok"]


async def test_other_text_under_a_known_id_is_refused(make_agent):
    session = make_agent().session("s")
    await session.run("One", id="m")
    with pytest.raises(ConfigError, match="another input"):
        await session.run("Two", id="m")


async def test_a_turn_that_closing_cuts_short_can_be_resumed(make_agent, server):
    agent = make_agent(Answer("Half", fault="hang"))
    await agent.session("s").send("Go")
    await until(lambda: server.requests)
    await agent.aclose(grace=0)
    assert (await make_agent().session("s").resume()).text.endswith("Done.")


async def test_waiting_for_ones_own_turn_is_refused_at_once(make_agent, caplog):
    async def again() -> None:
        await agent.run("Again", session="s")

    agent = make_agent(Call("again"), tools=[again])
    assert (await agent.run("Go", session="s")).calls[0].is_error
    assert "inside a turn" in caplog.text


@pytest.mark.parametrize("ticks", range(30))
def test_a_loop_that_ends_at_any_moment_leaves_the_session_free(ticks):
    agent = Agent(ScriptedModel("One.", "Two."), store="memory", busy_timeout=1)

    async def leave_early():
        running = asyncio.create_task(agent.run("Go", session="s"))
        for _ in range(ticks):
            await asyncio.sleep(0)
        return running

    asyncio.run(leave_early())
    assert asyncio.run(agent.run("Again", session="s")).status == "completed"
