from datetime import timedelta

import pytest

from treadle import Agent, Principal, ScriptedModel
from treadle.plugins import FollowUps
from treadle.testing import tool_call

AT_ONCE = {"min_minutes": 0}


def later(minutes=0, note="Check the parcel."):
    return tool_call("schedule_follow_up", note=note, minutes=minutes)


def agent_of(*script, **limits):
    return Agent(ScriptedModel(*script), store="memory", plugins=[FollowUps(**limits)])


async def test_a_follow_up_runs_with_the_rights_and_limits_of_its_turn():
    agent, ann = (
        agent_of(later(), "Will do.", "It has come.", **AT_ONCE),
        Principal("ann", ["tools:*"]),
    )
    await agent.run("Watch my parcel.", session="s", principal=ann, max_steps=4)
    assert (await agent.wake()).carried_on == ["s"]
    state = await agent.session("s").state()
    own = state.turns[1].input
    assert (own.scheduled, own.principal, own.options.limits.max_steps) == (True, ann, 4)
    assert "Check the parcel." in state.history[-2].text and state.turns[1].text == "It has come."


async def test_the_model_cancels_its_own_and_no_other():
    agent = agent_of(later(60), "Will do.")
    session = agent.session("s")
    programs = await session.send("Invoice.", at=timedelta(days=1))
    await session.run("Remind me.")
    _, own = (await session.state()).scheduled
    ends = [(await session.call("cancel_follow_up", {"id": it})).calls[0] for it in (programs, own)]
    assert [end.outcome for end in ends] == ["error", "ok"] and own in ends[0].text
    assert list((await session.state()).scheduled) == [programs]


async def test_follow_ups_cannot_go_on_for_ever_unasked():
    agent = agent_of(*[later(), "Later."] * 4, max_in_a_row=2, **AT_ONCE)
    await agent.run("Watch.", session="s")
    await agent.wake()
    turns = (await agent.session("s").state()).turns
    assert [turn.results[0].outcome for turn in turns] == ["ok", "ok", "error"]
    assert (await agent.run("Go on.", session="s")).calls[0].outcome == "ok"


async def test_delays_notes_and_their_number_are_limited():
    session = agent_of(max_waiting=1).session("s")
    tries = [(0.5, "a"), (1e9, "a"), (5, " "), (5, "a" * 2001), (5, "a"), (6, "b")]
    results = [
        await session.call("schedule_follow_up", {"minutes": m, "note": n}) for m, n in tries
    ]
    assert [it.calls[0].outcome for it in results] == [*["error"] * 4, "ok", "error"]


@pytest.mark.parametrize("how", [{}, {"session": "s", "deps": "a connection"}])
async def test_what_could_never_be_woken_is_not_promised(how):
    result = await agent_of(later(5), "I cannot.").run("Remind me.", **how)
    assert "cannot be taken up later" in result.calls[0].text
