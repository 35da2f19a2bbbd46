from dataclasses import dataclass

import pytest

from tests.support.server import Call
from treadle import ConfigError, LimitReached, Principal, ScriptedModel, ToolCall, ToolError
from treadle.plugins import Audit
from treadle.testing import Case, Suite, replay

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


async def test_a_member_sees_what_it_chooses_of_the_time_before_it(team, server, bank):
    def last_words(messages):
        return [it for it in messages if it.role == "user"][-1:]

    billing = {"handoff_filter": last_words, "tools": [bank.refund()]}
    await team(billing=billing).run("Hello", session="s")
    await team(TRANSFER, REFUND, billing=billing).run("Refund me", session="s")
    await team(billing=billing).run("Thanks", session="s")
    seen = server.requests[-1]
    assert (seen.user_texts, seen.results) == (["Refund me", "Thanks"], ["refunded 1"])
    assert server.requests[1].user_texts == ["Hello", "Refund me"]
    with pytest.raises(ConfigError, match="list of Messages"):
        await team(billing={"handoff_filter": lambda _: None}).run("More", session="s")


async def test_on_handoff_runs_first_and_may_refuse(team):
    heard, turns = [], []

    def greet(context):
        heard.append(context.deps)
        if len(heard) == 1:
            raise ToolError("Billing is closed.")

    def watch(host):
        host.around_turn(lambda turn, run: turns.append(turn.agent) or run())

    agent = team(TRANSFER, TRANSFER, billing={"on_handoff": greet}, deps="db", plugins=[watch])
    result = await agent.run("Go", session="s")
    assert ([it.outcome for it in result.calls], heard) == (["error", "ok"], ["db", "db"])
    assert turns == ["triage", "billing"]


async def test_an_on_handoff_that_breaks_off_is_not_repeated_unasked(team):
    tickets = []

    def open_ticket(context):
        tickets.append(1)
        raise ConnectionError

    result = await team(TRANSFER, TRANSFER, billing={"on_handoff": open_ticket}).run(
        "Go", session="s"
    )
    assert (result.status, result.agent, tickets) == ("waiting", "triage", [1])


async def test_a_replay_hands_off_with_no_effect_or_model(team, server):
    tickets = []
    agent = team(TRANSFER, REFUND, billing={"on_handoff": tickets.append})
    [request] = (await agent.run("Go", session="s", model=server.model())).pending
    await agent.session("s").approve(request.id)
    await replay(agent, agent.session("s"))
    server.script.append(TRANSFER)
    case = Case(
        "again", checks=[lambda run: run.result.agent == "billing"], saved=agent.session("s")
    )
    assert (await Suite(agent, [case]).run()).outcomes[0].problems == []
    assert len(tickets) == 1


async def test_a_fork_does_not_repeat_an_on_handoff_unasked(team):
    tickets = []
    agent = team(TRANSFER, "Here.", TRANSFER, billing={"on_handoff": tickets.append})
    await agent.run("Go", session="s")
    fork = await agent.session("s").fork(0)
    assert ((await fork.run("Go")).status, len(tickets)) == ("waiting", 1)
