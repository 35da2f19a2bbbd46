"""Requests and calls share one timer, and each still ends on time."""

import asyncio

import pytest

from treadle import Agent, ScriptedModel, tool


def napping(name, timeout):
    async def nap(seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "rested"

    return tool(nap, name=name, read_only=True, timeout=timeout)


@pytest.fixture
async def agent():
    tools = [napping("short", 0.02), napping("longer", 0.2), napping("patient", 600)]
    async with Agent(ScriptedModel(), tools=tools) as agent:
        yield agent


async def outcome(agent, name, seconds):
    return (await agent.call(name, {"seconds": seconds})).calls[0].outcome


async def test_a_short_time_out_is_kept_after_a_long_one_was_set(agent):
    assert await outcome(agent, "patient", 0) == "ok"
    async with asyncio.timeout(30):
        assert await outcome(agent, "short", 600) == "interrupted"


async def test_one_time_out_neither_ends_nor_spares_the_others(agent):
    naps = [("short", 600), ("longer", 600), ("patient", 0.4)]
    async with asyncio.timeout(30):
        outcomes = await asyncio.gather(*(outcome(agent, *nap) for nap in naps))
    assert outcomes == ["interrupted", "interrupted", "ok"]


async def test_a_call_that_ended_in_time_cancels_nothing_later(agent):
    assert await outcome(agent, "longer", 0) == "ok"
    await asyncio.sleep(0.3)
    assert asyncio.current_task().cancelling() == 0


def test_time_outs_hold_on_one_loop_after_another():
    agent = Agent(ScriptedModel(), tools=[napping("short", 0.02)])
    asyncio.run(outcome(agent, "short", 0))
    assert asyncio.run(asyncio.wait_for(outcome(agent, "short", 600), 30)) == "interrupted"
