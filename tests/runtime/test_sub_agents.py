import asyncio

import pytest

from tests.support.server import Call, Fail
from treadle import (
    Agent,
    ApprovalClosed,
    ChildEvent,
    ConfigError,
    Forbidden,
    LimitReached,
    Principal,
    RateLimit,
    TextDelta,
    delete_session,
    export_session,
    import_session,
)

DELEGATE = Call("clerk", {"task": "Refund it"})
REFUND = Call("refund", {"order": "1"})


@pytest.fixture
def office(make_agent, bank):
    def make(*script, facts=None, **options):
        clerk = make_agent(name="clerk", tools=[bank.refund(**facts or {})], store=None)
        return make_agent(*script, tools=[clerk], **options)

    return make


async def test_a_sub_agent_has_its_own_history_in_a_linked_session(office, server):
    agent = office(DELEGATE, REFUND, "Refunded.")
    async with agent.stream("Secret", session="s") as run:
        inner = [event async for event in run if isinstance(event, ChildEvent)]
    assert "".join(it.event.text for it in inner if isinstance(it.event, TextDelta)) == "Refunded."
    assert (server.requests[1].user_texts, server.requests[3].results) == (
        ["Refund it"],
        ["Refunded."],
    )
    assert (len(run.result.steps), run.result.usage.output_tokens) == (2, 40)
    store = agent.session("s").store
    assert [info.id for info in await store.sessions(parent="s")] == [inner[0].session]
    await delete_session(store, "s")
    assert await store.read(inner[0].session) == []


async def test_approvals_pass_up_and_decisions_enter_through_the_root(office, bank):
    both = [REFUND, Call("refund", {"order": "2"})]
    gated = {"approval": True}
    first, second = (await office(DELEGATE, both, facts=gated).run("Go", session="s")).pending
    assert (first.session, first.agent, first.tool) == ("s", "clerk", "refund")
    agent = office(facts=gated)
    [child] = await agent.session("s").store.sessions(parent="s")
    with pytest.raises(Forbidden):
        await agent.session(child.id).approve(first.id)
    assert await agent.pending() == [first, second]
    assert (await agent.session("s").approve(first.id)).pending == (second,)
    assert (await office(facts=gated).session("s").reject(second.id)).status == "completed"
    assert bank.refunds == ["1"]


async def test_the_roots_approver_answers_for_a_sub_agent(office, bank):
    with pytest.raises(ConfigError, match="refund"):
        await office(facts={"approval": True}).run("Go")
    agent = office(DELEGATE, REFUND, facts={"approval": True}, approver=lambda request: True)
    assert ((await agent.run("Go")).status, bank.refunds) == ("completed", ["1"])


async def test_withdrawal_cascades(office, server, bank):
    agent = office(DELEGATE, REFUND, facts={"approval": True})
    [request] = (await agent.run("Go", session="s")).pending
    await agent.run("Never mind", session="s")
    with pytest.raises(ApprovalClosed):
        await agent.session("s").approve(request.id)
    [child] = await agent.session("s").store.sessions(parent="s")
    assert (await agent.session(child.id).wait()).status == "cancelled"
    assert bank.refunds == []
    assert "no effect" in server.requests[-1].results[0]


async def test_a_cancel_passes_down_and_no_new_sub_agent_repeats_the_call(office, server, bank):
    bank.open.clear()
    agent = office(DELEGATE, REFUND, Call("clerk", {"task": "In other words"}), REFUND)
    task = asyncio.create_task(agent.run("Go", session="s"))
    await bank.entered.wait()
    await agent.session("s").cancel()
    assert [call.outcome for call in (await task).calls] == ["unknown"]
    assert ((await agent.run("Again", session="s")).status, bank.refunds) == ("waiting", ["1"])


async def test_a_sub_agent_that_fails_says_what_it_had_done(office):
    result = await office(DELEGATE, REFUND, Fail(400)).run("Go")
    assert result.text == "Done."
    assert "refunded 1" in result.calls[0].text


@pytest.mark.parametrize(
    ("options", "principal"),
    [
        ({}, Principal("ann", ["tool:clerk"])),
        ({"scopes": ["tool:clerk"]}, None),
        ({"allowed_targets": ["tool"]}, None),
        ({"policies": [lambda principal, tool, arguments: tool.name == "clerk"]}, None),
    ],
)
async def test_a_sub_agent_has_no_more_rights_than_its_parent(
    office, server, bank, options, principal
):
    await office(DELEGATE, REFUND, facts={"target": "bash"}, **options).run(
        "Go", principal=principal
    )
    assert (bank.refunds, len(server.requests)) == ([], 4)


@pytest.mark.parametrize("limit", [{"max_steps": 3}, {"max_total_tokens": 300}])
async def test_a_sub_agent_has_no_more_budget_than_its_parent(office, server, limit):
    server.default = lambda seen: Call("refund", {"order": str(len(server.requests))})
    with pytest.raises(LimitReached):
        await office(DELEGATE, **limit).run("Go")
    assert len(server.requests) <= 3


async def test_depth_is_bounded(make_agent, server):
    server.default = lambda seen: seen.results[0] if seen.results else DELEGATE
    agent = make_agent(name="clerk")
    agent.load(lambda host: host.tool(agent.as_tool(max_depth=2)))
    assert "nest only 2 deep" in (await agent.run("Go")).text
    assert len(server.requests) == 6


async def test_an_export_holds_the_sub_agents_so_none_starts_over(office, bank):
    both = [REFUND, Call("refund", {"order": "2"})]
    gated = {"approval": lambda order: order == "2"}
    session = office(DELEGATE, both, facts=gated).session("s")
    [request] = (await session.run("Go")).pending
    moved = office(facts=gated, store="memory").session("s")
    await import_session(moved.store, await export_session(session.store, "s"))
    assert ((await moved.approve(request.id)).status, bank.refunds) == ("completed", ["1", "2"])


async def test_a_retry_by_another_sub_agent_has_the_same_key(office, bank):
    bank.open.clear()
    facts = {"idempotent": True, "timeout": 0.05}
    await office(DELEGATE, REFUND, "Timed out.", DELEGATE, REFUND, facts=facts).run("Go")
    assert bank.keys == [bank.keys[0]] * 2


async def test_a_withdrawn_sub_agent_says_what_it_had_done(office, server):
    both = [REFUND, Call("refund", {"order": "2"})]
    session = office(DELEGATE, both, facts={"approval": lambda order: order == "2"}).session("s")
    await session.run("Go")
    await session.run("Not the second")
    assert "refunded 1" in server.requests[-1].results[0]


async def test_a_sub_agent_has_its_parents_model_and_counters(make_agent, bank):
    for name in "ab":
        clerk = Agent(name="clerk", tools=[bank.refund()], rate_limits=[RateLimit(1, 3600)])
        await make_agent(DELEGATE, REFUND, "Tried.", "Done.", tools=[clerk]).run("Go", session=name)
    assert bank.refunds == ["1"]
