import asyncio
import math
import uuid
from dataclasses import dataclass

import pytest

from tests.support.server import Call
from tests.support.waiting import until
from treadle import ApprovalClosed, ConfigError, Principal, ProxyTool, RateLimit, TurnPaused, tool

ANN = Principal("ann", ["tools:*"])


def refunds(orders):
    return [Call("refund", {"order": order}) for order in orders]


@pytest.fixture
def desk(make_agent, bank):
    def make(*script, **options):
        return make_agent(*script, **{"tools": [bank.refund(approval=True)], **options})

    return make


async def test_an_approval_parks_the_turn_and_another_process_carries_it_on(desk, bank):
    heard = []
    waiting = await desk(refunds("1"), on_approval=heard.append).run(
        "Go", session="s", principal=ANN
    )
    [request] = waiting.pending
    assert (waiting.status, waiting.output, bank.refunds) == ("waiting", None, [])
    assert (request.principal, request.arguments) == ("ann", {"order": "1", "cents": 100})
    later = desk()
    assert heard == await later.pending() == [request]
    assert (await later.session("s").resume()).status == "waiting"
    result = await later.session(request.session).approve(request.id)
    assert (result.status, len(result.steps), bank.refunds) == ("completed", 2, ["1"])
    assert await later.pending() == []
    with pytest.raises(ApprovalClosed):
        await later.session("s").approve(request.id)


async def test_approving_many_times_at_once_runs_the_tool_once(desk, bank):
    [request] = (await desk(refunds("1")).run("Go", session="s")).pending
    shared = desk()
    agents = [desk(), desk(), shared, shared]
    attempts = [agent.session("s").approve(request.id) for agent in agents]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    assert sum(isinstance(outcome, ApprovalClosed) for outcome in outcomes) == 3
    assert bank.refunds == ["1"]


async def test_gated_calls_are_asked_together_and_run_in_order(desk, server, bank):
    agent = desk(refunds("1234"), tools=[bank.refund(approval=lambda order: order != "3")])
    session = agent.session("s")
    one, two, four = (await session.run("Go")).pending
    assert (await session.approve(four.id)).pending == (one, two)
    assert bank.refunds == []
    assert (await session.approve(one.id)).pending == (two,)
    assert (await session.reject(two.id, "Too late.")).status == "completed"
    assert bank.refunds == ["1", "3", "4"]
    assert "Too late." in server.requests[-1].results[1]


async def test_two_people_deciding_two_requests_at_once_both_get_a_result(desk, bank):
    pending = (await desk(refunds("12")).run("Go", session="s")).pending
    results = await asyncio.gather(*(desk().session("s").approve(it.id) for it in pending))
    assert "completed" in [result.status for result in results]
    assert bank.refunds == ["1", "2"]


@pytest.mark.parametrize("how", ["run", "send", "steer"])
async def test_a_new_message_withdraws_the_request(desk, server, bank, how):
    session = desk(refunds("1")).session("s")
    [request] = (await session.run("Go")).pending
    await getattr(session, how)("Never mind")
    with pytest.raises(ApprovalClosed):
        await desk().session("s").approve(request.id)
    assert (await session.wait()).text == "Done."
    assert (bank.refunds, server.requests[-1].last) == ([], "Never mind")
    assert "not run" in server.requests[-1].results[0]


async def test_a_message_sent_before_the_request_waits_behind_it(desk, server, bank):
    async def send_and_call(seen):
        await session.send("Next")
        return refunds("1")

    session = desk(send_and_call).session("s")
    [request] = (await session.run("Go")).pending
    await session.approve(request.id)
    await session.wait()
    assert (bank.refunds, server.requests[-1].last) == (["1"], "Next")


async def test_decide_only_records_and_the_decision_outlasts_a_later_message(desk, server, bank):
    session = desk(refunds("1")).session("s")
    [request] = (await session.run("Go")).pending
    await session.decide(request.id, True)
    await asyncio.sleep(0.2)
    assert bank.refunds == await session.pending() == []
    await session.run("Thanks")
    assert (bank.refunds, server.requests[-1].last) == (["1"], "Thanks")


async def test_cancel_withdraws_a_request(desk, bank):
    session = desk(refunds("1")).session("s")
    [request] = (await session.run("Go")).pending
    await session.cancel()
    with pytest.raises(ApprovalClosed):
        await session.approve(request.id)
    assert ((await session.wait()).status, bank.refunds) == ("cancelled", [])


async def test_a_request_expires(desk, bank):
    session = desk(refunds("1"), approval_ttl=1).session("s")
    [request] = (await session.run("Go")).pending
    await asyncio.sleep(1)
    with pytest.raises(ApprovalClosed, match="expired"):
        await session.approve(request.id)
    assert [call.outcome for call in (await session.resume()).calls] == ["expired"]
    assert bank.refunds == []


@pytest.mark.parametrize(
    "since",
    [
        {"refresh_principal": lambda principal: Principal(principal.id, ["tools:read"])},
        {"refresh_principal": lambda principal: None},
        {"policies": [lambda principal, tool, arguments: "Frozen."]},
    ],
)
async def test_rights_are_checked_again_on_resume(desk, bank, since):
    [request] = (await desk(refunds("1")).run("Go", session="s", principal=ANN)).pending
    result = await desk(**since).session("s").approve(request.id)
    assert ([call.outcome for call in result.calls], bank.refunds) == (["denied"], [])


async def test_an_approval_does_not_cover_other_arguments(desk, make_agent):
    @tool(approval=True)
    def refund(order: str, cents: int = 99_999) -> None:
        raise AssertionError

    [request] = (await desk(refunds("1")).run("Go", session="s")).pending
    result = await make_agent(tools=[refund]).session("s").approve(request.id)
    assert [again.arguments["cents"] for again in result.pending] == [99_999]


async def test_an_approved_call_counts_once_against_the_rate_limit(desk, bank):
    session = desk(refunds("12"), rate_limits=[RateLimit(2)]).session("s")
    for request in (await session.run("Go")).pending:
        await session.approve(request.id)
    assert bank.refunds == ["1", "2"]


async def test_a_predicate_that_raises_asks(desk, bank):
    agent = desk(refunds("1"), tools=[bank.refund(approval=lambda cents: 1 / 0)])
    assert (await agent.run("Go", session="s")).status == "waiting"


async def test_an_approver_decides_in_place(desk, server, bank):
    def approver(request):
        return request.arguments["order"] == "2" or "Not that one."

    result = await desk(refunds("12"), approver=approver, store=None).run("Go")
    assert (result.status, bank.refunds) == ("completed", ["2"])
    assert "Not that one." in server.requests[-1].results[0]


async def test_an_approval_that_nobody_could_give_is_a_config_error(desk, server):
    with pytest.raises(ConfigError, match="refund"):
        await desk().run("Go")
    assert server.requests == []


async def test_a_tool_that_the_client_runs_parks_until_it_answers(make_agent, server):
    locate = ProxyTool("locate", "Where the user is.", {"type": "object"}, timeout=0.01)
    [request] = (await make_agent(Call("locate"), tools=[locate]).run("Go", session="s")).pending
    await asyncio.sleep(0.05)
    session = make_agent(tools=[locate]).session("s")
    with pytest.raises(ApprovalClosed, match="answer"):
        await session.approve(request.id)
    assert (await session.answer(request.id, {"city": "Oslo"})).status == "completed"
    assert server.requests[-1].results == ['{"city":"Oslo"}']


async def test_run_answers_its_own_message_and_withdraws_what_is_asked_ahead(desk, server, bank):
    session = desk(refunds("1"), refunds("2")).session("s")
    await session.send("Refund 1")
    await session.send("Refund 2")
    assert (await session.run("No, stop!")).text == "Done."
    assert (bank.refunds, await session.pending()) == ([], [])
    assert server.requests[-1].user_texts == ["Refund 1", "Refund 2", "No, stop!"]


async def test_a_message_gets_past_an_approver_who_has_not_answered(desk, bank):
    session = desk(refunds("1"), approver=lambda request: asyncio.sleep(60)).session("s")
    await session.send("Go")
    await until(session.pending)
    await desk().session("s").send("Never mind")
    assert ((await session.wait()).text, bank.refunds) == ("Done.", [])


async def test_a_cancel_after_a_withdrawal_stops_the_tool_and_spares_the_message(desk, bank):
    bank.open.clear()
    session = desk(refunds("12")).session("s")
    first, _ = (await session.run("Go")).pending
    task = asyncio.create_task(session.approve(first.id))
    await bank.entered.wait()
    await session.send("What is taking so long?")
    await session.cancel()
    assert ((await task).status, (await session.wait()).status) == ("cancelled", "completed")


async def test_leaving_the_stream_at_the_pause_keeps_the_request(desk):
    session = desk(refunds("1"), approval_ttl=math.inf).session("s")
    async with session.stream("Go") as run:
        await anext(event async for event in run if isinstance(event, TurnPaused))
    assert run.result.status == "waiting"
    assert await session.pending()


async def test_a_refresh_that_raises_fails_the_turn_and_not_the_session(desk, bank):
    agent = desk(refunds("1"), refresh_principal=lambda principal: {}[principal.id])
    [request] = (await agent.run("Go", session="s", principal=ANN)).pending
    with pytest.raises(KeyError):
        await agent.session("s").approve(request.id)
    assert ((await agent.run("Staff here", session="s")).text, bank.refunds) == ("Done.", [])


async def test_another_agent_cannot_spend_an_approval_but_may_take_the_next_turn(desk):
    [request] = (await desk(refunds("1"), name="desk").run("Go", session="s")).pending
    sales = desk(name="sales", tools=[]).session("s")
    with pytest.raises(ConfigError, match="'desk'"):
        await sales.approve(request.id)
    assert await sales.pending() == [request]
    assert (await sales.run("Something else")).text == "Done."


async def test_arguments_that_fill_in_a_fresh_id_are_still_the_same_call(make_agent):
    @dataclass
    class Payment:
        cents: int
        reference: str = ""

        def __post_init__(self):
            self.reference = uuid.uuid4().hex

    @tool(approval=True)
    def pay(payment: Payment) -> str:
        return "Paid."

    session = make_agent(Call("pay", {"payment": {"cents": 1}}), tools=[pay]).session("s")
    [request] = (await session.run("Go")).pending
    assert (await session.approve(request.id)).calls[0].text == "Paid."
