"""Calls that code makes from inside a turn."""

import pytest

from tests.support.server import Call
from treadle import Context, Principal, Turn, tool
from treadle.plugins.kit import Parked


async def refund_all(orders: list[str], context: Context) -> list[str]:
    turn = Turn.of(context)
    ends = [await turn.call("refund", {"order": it}, key=it, within=context) for it in orders]
    return [end.outcome for end in ends]


BOTH = Call("refund_all", {"orders": ["1", "2"]})


async def test_a_tool_waits_for_its_own_call_and_repeats_none_that_finished(
    make_agent, server, bank
):
    tools = [refund_all, bank.refund(approval=lambda order: order == "2")]
    [request] = (await make_agent(BOTH, tools=tools).run("Go", session="s")).pending
    assert (request.tool, request.arguments["order"], bank.refunds) == ("refund", "2", ["1"])
    result = await make_agent(tools=tools).session("s").approve(request.id)
    assert (result.text, bank.refunds) == ("Done.", ["1", "2"])
    assert server.requests[-1].results == ['["ok","ok"]']


async def test_an_inner_call_has_only_the_rights_of_its_run(make_agent, bank):
    agent = make_agent(BOTH, tools=[refund_all, bank.refund()])
    result = await agent.run("Go", principal=Principal("ann", ["tool:refund_all"]))
    assert (result.calls[-1].text, bank.refunds) == ('["denied","denied"]', [])


@pytest.mark.parametrize("way", ["cancel", "give up"])
async def test_an_inner_request_is_withdrawn_with_the_call_that_made_it(make_agent, bank, way):
    @tool(name="refund_all", idempotent=True)
    async def impatient(orders: list[str], context: Context) -> None:
        try:
            await refund_all(orders, context)
        except Parked:
            if way == "cancel":
                raise

    session = make_agent(BOTH, tools=[impatient, bank.refund(approval=True)]).session("s")
    await session.run("Go")
    await session.cancel()
    await session.wait()
    inner, _ = (await session.state()).turns[0].results
    assert (inner.outcome, await session.pending(), bank.refunds) == ("not_run", [], [])
