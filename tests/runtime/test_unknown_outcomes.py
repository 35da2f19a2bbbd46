import pytest

from tests.support.server import Call
from treadle import NOT_DONE, ConfigError, OutcomeUnknown

REFUND = Call("refund", {"order": "1"})
SAME_IN_OTHER_WORDS = Call("refund", {"cents": "100", "order": "1"})


@pytest.fixture(autouse=True)
def slow_bank(bank):
    bank.open.clear()


async def test_a_call_that_timed_out_is_not_repeated_unasked(make_agent, server, bank):
    other = Call("refund", {"order": "2"})
    agent = make_agent(REFUND, other, SAME_IN_OTHER_WORDS, tools=[bank.refund(timeout=0.05)])
    result = await agent.run("Go", session="s")
    assert "unknown" in server.requests[1].last
    assert (result.status, bank.refunds) == ("waiting", ["1", "2"])
    assert "interrupted" in result.pending[0].reason
    bank.open.set()
    await agent.session("s").approve(result.pending[0].id)
    assert bank.keys[2] == bank.keys[0] != bank.keys[1]


async def test_a_twin_in_the_same_reply_is_held_back_even_if_approved(make_agent, bank):
    session = make_agent([REFUND] * 2, tools=[bank.refund(timeout=0.05, approval=True)]).session(
        "s"
    )
    for request in (await session.run("Go")).pending:
        await session.decide(request.id, True)
    assert ((await session.resume()).status, bank.refunds) == ("waiting", ["1"])


async def test_with_nobody_to_ask_the_repeat_is_refused(make_agent, bank):
    result = await make_agent(REFUND, REFUND, tools=[bank.refund()], tool_timeout=0.05).run("Go")
    assert ([call.outcome for call in result.calls], bank.refunds) == (["unknown", "denied"], ["1"])


async def test_resolve_tells_the_model_and_lifts_the_guard(make_agent, server, bank):
    agent = make_agent(REFUND, "Unsure.", REFUND, tools=[bank.refund(timeout=0.05)])
    [call] = (await agent.run("Go", session="s")).calls
    operator = make_agent().session("s")
    await operator.resolve(call.call_id, "The bank never got it.", by="ops")
    with pytest.raises(ConfigError):
        await operator.resolve(call.call_id, "Twice.")
    bank.open.set()
    assert (await agent.run("Try again", session="s")).status == "completed"
    assert sum("never got it" in text for text in server.requests[-1].user_texts) == 1
    assert len(set(bank.keys)) == 2


async def test_an_idempotent_call_is_repeated_with_its_key_until_it_finishes(make_agent, bank):
    def open_and_repeat(seen):
        bank.open.set()
        return REFUND

    tools = [bank.refund(timeout=0.05, idempotent=True)]
    result = await make_agent(REFUND, open_and_repeat, REFUND, tools=tools).run("Go")
    assert [call.outcome for call in result.calls] == ["interrupted", "ok", "ok"]
    assert bank.keys[0] == bank.keys[1] != bank.keys[2]


@pytest.mark.parametrize(
    ("reconcile", "outcome"),
    [
        (lambda order: f"{order} went through", "ok"),
        (lambda: None, "unknown"),
        (lambda: 1 / 0, "unknown"),
        (lambda: NOT_DONE, "unknown"),  # After a time-out, the request may yet arrive.
    ],
)
async def test_reconcile_is_asked_after_a_time_out(make_agent, bank, reconcile, outcome):
    agent = make_agent(REFUND, tools=[bank.refund(timeout=0.05, reconcile=reconcile)])
    assert [call.outcome for call in (await agent.run("Go")).calls] == [outcome]
    assert bank.refunds == ["1"]


async def test_a_tool_can_say_that_it_does_not_know(make_agent):
    def refund(order: str) -> None:
        raise OutcomeUnknown("The bank hung up.")

    result = await make_agent(REFUND, REFUND, tools=[refund]).run("Go")
    assert [call.outcome for call in result.calls] == ["unknown", "denied"]
    assert "The bank hung up" in result.calls[0].text


async def test_undoing_the_turn_does_not_lift_the_guard(make_agent, bank):
    session = make_agent(REFUND, "Unsure.", REFUND, tools=[bank.refund(timeout=0.05)]).session("s")
    await session.run("Go")
    assert ((await (await session.fork(-1)).run("Go")).status, bank.refunds) == ("waiting", ["1"])
