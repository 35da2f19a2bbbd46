"""Resolutions that meet a running turn, a resend or a failing store."""

import asyncio

import pytest

from tests.support.server import Call
from treadle import NOT_DONE, CallResolved, Context, StoreError, Turn, tool
from treadle.plugins import Audit

REFUND = Call("refund", {"order": "1"})


@pytest.mark.parametrize(("found", "refunds"), [("It went through.", 1), (NOT_DONE, 2)])
async def test_a_retry_that_was_written_before_the_model_heard_is_still_a_repeat(
    make_agent, bank, found, refunds
):
    async def resolved_meanwhile(seen):
        operator = make_agent().session("s")
        [call_id] = (await operator.state()).unknown
        await operator.resolve(call_id, found)
        return Call("refund", {"order": "1", "cents": 99})

    bank.open.clear()
    agent = make_agent(REFUND, resolved_meanwhile, tools=[bank.refund(timeout=0.05)])
    result = await agent.run("Go", session="s")
    assert (len(bank.refunds), len(result.pending)) == (refunds, 2 - refunds)


async def test_a_resent_direct_call_goes_by_its_own_result_and_not_an_inner_one(make_agent, bank):
    paid = []

    async def pay(context: Context) -> None:
        paid.append(1)
        await Turn.of(context).call("refund", {"order": "1"}, key="a", within=context)

    bank.open.clear()
    session = make_agent(tools=[tool(pay), bank.refund(read_only=True)]).session("s")
    calling = asyncio.create_task(session.call("pay", id="m"))
    await bank.entered.wait()
    calling.cancel()
    await asyncio.wait([calling])
    bank.open.set()
    [call_id] = (await session.state()).unknown
    await session.resolve(call_id, "Paid.")
    assert ((await session.call("pay", id="m")).text, paid) == ("Paid.", [1])


async def test_a_resolution_is_audited_even_if_its_process_ends_as_it_is_logged(make_agent, bank):
    bank.open.clear()
    records = []
    agent = make_agent(tools=[bank.refund(timeout=0.05)], plugins=[Audit(records.append)])
    session = agent.session("s")
    [call] = (await session.call("refund", {"order": "1"})).calls
    append = session.store.append

    async def append_and_end(id, events, **options):
        await append(id, events, **options)
        raise StoreError("The process has ended.")

    session.store.append = append_and_end
    with pytest.raises(StoreError):
        await session.resolve(call.call_id, "It went through.", by="ops")
    assert (type((await session.events())[-1]), records[-1].settled_by) == (CallResolved, "ops")
