"""An input that comes again under its id, and a turn that is taken up by another handle."""

import asyncio

import pytest

from tests.support.server import Call
from treadle import ConfigError, Context, InputQueued, Message, ModelError, SessionStarted, tool

REFUND = Call("refund", {"order": "1"})


def failing(times):
    """A plugin that fails the step after a call, so many times."""

    def setup(host):
        @host.before_step
        def fail(turn):
            if turn.progress.results and left:
                raise ModelError(f"Overloaded {left.pop()}")

    left = list(range(times))
    return setup


@pytest.mark.parametrize("way", ["run", "send"])
async def test_a_resend_carries_on_a_failed_turn_and_repeats_no_call(make_agent, server, bank, way):
    session = make_agent(REFUND, tools=[bank.refund()], plugins=[failing(2)]).session("s")
    for _ in range(2):
        with pytest.raises(ModelError):
            await getattr(session, way)("Go", id="m")
            await session.wait()
    for _ in range(2):
        await getattr(session, way)("Go", id="m")
        assert (await session.wait()).text == "Done."
    assert (bank.refunds, len(server.requests), server.requests[-1].user_texts) == (
        ["1"],
        2,
        ["Go"],
    )


async def test_a_resend_leaves_a_turn_that_the_conversation_has_passed(make_agent, bank):
    session = make_agent(REFUND, tools=[bank.refund()], plugins=[failing(1)]).session("s")
    with pytest.raises(ModelError):
        await session.run("Go", id="m")
    await session.run("Never mind")
    with pytest.raises(ModelError, match="Overloaded"):
        await session.run("Go", id="m")


@pytest.mark.parametrize(("by_a_person", "status"), [(False, "completed"), (True, "cancelled")])
async def test_a_resend_carries_on_unless_a_person_cancelled(make_agent, bank, by_a_person, status):
    bank.open.clear()
    session = make_agent(REFUND, tools=[bank.refund()]).session("s")
    running = asyncio.create_task(session.run("Go", id="m"))
    await bank.entered.wait()
    await session.cancel() if by_a_person else running.cancel()
    await asyncio.wait([running])
    again = await make_agent(tools=[bank.refund()]).run("Go", session="s", id="m")
    assert (again.status, bank.refunds) == (status, ["1"])


@pytest.mark.parametrize(("idempotent", "outcome"), [(False, "unknown"), (True, "ok")])
async def test_a_direct_call_that_lost_its_caller_runs_again_only_if_safe(
    make_agent, bank, idempotent, outcome
):
    bank.open.clear()
    session = make_agent(tools=[bank.refund(idempotent=idempotent)]).session("s")
    running = asyncio.create_task(session.call("refund", {"order": "1"}, id="c"))
    await bank.entered.wait()
    running.cancel()
    await asyncio.wait([running])
    bank.open.set()
    again = await session.call("refund", {"order": "1"}, id="c")
    assert ([call.outcome for call in again.calls], len(set(bank.keys))) == ([outcome], 1)
    assert len(bank.keys) == 1 + idempotent


async def test_an_id_names_one_call(make_agent, bank):
    agent = make_agent(tools=[bank.refund(), bank.refund(name="credit")])
    await agent.call("refund", {"order": "1"}, session="s", id="c")
    await agent.call("refund", {"cents": "100", "order": "1"}, session="s", id="c")
    for name, order in (("refund", "2"), ("credit", "1")):
        with pytest.raises(ConfigError, match="another input"):
            await agent.call(name, {"order": order}, session="s", id="c")
    with pytest.raises(ConfigError, match="session="):
        await agent.call("refund", {"order": "3"}, id="c")
    assert bank.refunds == ["1"]


@tool(approval=True)
def book(context: Context[list]) -> None:
    context.deps.append("booked")


@pytest.mark.parametrize("agents_own", [None, ["another tenant's"]])
async def test_a_handle_without_the_runs_deps_cannot_decide(make_agent, agents_own):
    agent, ledger = make_agent(Call("book"), tools=[book], deps=agents_own), []
    [request] = (await agent.run("Go", session="s", deps=ledger)).pending
    bare = agent.session("s")
    for decide in (bare.approve, bare.reject, lambda id: bare.decide(id, True)):
        with pytest.raises(ConfigError, match="deps"):
            await decide(request.id)
    await agent.session("s", deps=ledger).decide(request.id, True)
    with pytest.raises(ConfigError, match="deps"):
        await bare.resume()
    assert (await agent.run("And?", session="s", deps=ledger)).status == "completed"
    assert ledger == ["booked"]


async def test_an_agent_without_deps_may_record_a_decision_but_not_carry_it_out(make_agent):
    agent = make_agent(Call("book"), tools=[book], deps=(ledger := []))
    [request] = (await agent.run("Go", session="s")).pending
    office = make_agent(tools=[book]).session("s")
    with pytest.raises(ConfigError, match="deps"):
        await office.approve(request.id)
    await office.decide(request.id, True)
    await agent.session("s").resume()
    assert ledger == ["booked"]


async def test_a_resend_of_an_input_that_never_began_has_its_handles_approver(make_agent, bank):
    agent = make_agent(REFUND, tools=[bank.refund(approval=True)])
    left = [SessionStarted("agent"), InputQueued(Message("user", "Go"), agent="agent", id="m")]
    await agent.open_store.append("s", left, after=0)
    result = await agent.session("s", approver=lambda request: True).run("Go", id="m")
    assert (result.status, bank.refunds) == ("completed", ["1"])
