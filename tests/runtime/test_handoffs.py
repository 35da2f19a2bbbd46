from dataclasses import dataclass

import pytest

from tests.support.server import Call
from treadle import LimitReached, Principal, ScriptedModel, ToolCall
from treadle.plugins import Audit

TRANSFER, REFUND = Call("transfer_to_billing"), Call("refund", {"order": "1"})


@pytest.fixture
def team(make_agent, bank):
    def make(*script, billing=None, **options):
        own = {"tools": [bank.refund(approval=True)], "instructions": "Bill."} | (billing or {})
        member = make_agent(name="billing", protocol="anthropic", **own)
        return make_agent(
            *script, name="triage", instructions="Sort.", handoffs=[member], **options
        )

    return make


async def test_a_handoff_lasts_through_restarts_and_later_messages(team, server, bank):
    records, heard = [], []
    options = {"plugins": [Audit(records.append)], "on_approval": heard.append}
    waiting = await team(TRANSFER, REFUND, **options).run("Refund me", session="s")
    assert (waiting.agent, heard[0].agent) == ("billing", "billing")
    await team(**options).session("s").approve(waiting.pending[0].id)
    later = await team().run("Thanks", session="s")
    assert (later.agent, bank.refunds, records[-1].agent) == ("billing", ["1"], "billing")
    assert [it.system for it in server.requests] == ["Sort."] + ["Bill."] * 3
    assert server.requests[-1].user_texts == ["Refund me", "Thanks"]


async def test_the_other_calls_of_the_reply_are_still_the_first_agents(team):
    def note() -> str:
        return "Noted."

    result = await team([TRANSFER, Call("note"), TRANSFER], tools=[note]).run("Go", session="s")
    assert ([it.outcome for it in result.calls], result.agent) == (["ok", "ok", "error"], "billing")


@pytest.mark.parametrize(
    ("options", "scopes"),
    [
        ({}, []),
        ({"policies": [lambda who, tool, _: tool.name != "refund"]}, ["tools:*"]),
        ({"scopes": ["tools:read"]}, ["tools:*"]),
    ],
)
async def test_a_handoff_gains_no_right(team, bank, options, scopes):
    agent = team(TRANSFER, REFUND, billing={"tools": [bank.refund()]}, **options)
    result = await agent.run("Go", principal=Principal("ann", scopes))
    assert ([it.outcome for it in result.calls], bank.refunds) == (["ok", "denied"], [])


async def test_the_turns_limits_carry_over(team, bank):
    with pytest.raises(LimitReached, match="2 steps"):
        await team(TRANSFER, REFUND, billing={"tools": [bank.refund()]}, max_steps=2).run("Go")


async def test_an_endless_back_and_forth_is_stopped(make_agent):
    def passing(to):
        return ScriptedModel(*[ToolCall("c", f"transfer_to_{to}", {})] * 9)

    one = make_agent(model=passing("two"), name="one", handoffs=lambda: [two])
    two = make_agent(model=passing("one"), name="two", handoffs=[one])
    with pytest.raises(LimitReached, match="handed off 11 times"):
        await one.run("Go")


async def test_the_output_has_the_type_of_the_agent_that_ends_the_turn(team):
    @dataclass
    class Invoice:
        cents: int

    result = await team(TRANSFER, '{"cents": 5}', billing={"output": Invoice}).run(
        "Go", session="s"
    )
    assert result.output == Invoice(5)


async def test_a_conversation_comes_back_if_its_agent_has_been_removed(team, make_agent, server):
    await team(TRANSFER).run("Go", session="s")
    result = await make_agent(name="triage", instructions="Sort.").run("Hello?", session="s")
    assert (result.text, server.requests[-1].system) == ("Done.", "Sort.")
