"""`approve(always=True)`, and all that it does not cover."""

import time

import pytest

from tests.support.server import Call
from treadle.plugins import Audit


def refund(order):
    return Call("refund", {"order": order})


@pytest.mark.parametrize("below", [False, True])
async def test_later_calls_run_in_any_process_and_name_the_approver(make_agent, bank, below):
    records, tools, script = [], [bank.refund(approval=True)], [refund("1"), refund("2")]
    if below:
        tools = [make_agent(name="clerk", tools=tools)]
        script = [Call("clerk", {"task": "Refund"}), *script]
    options = {"tools": tools, "plugins": [Audit(records.append)]}
    [request] = (await make_agent(*script, **options).run("Go", session="s")).pending
    await make_agent(**options).session("s").decide(request.id, True, by="boss", always=True)
    assert (await make_agent(**options).session("s").resume()).status == "completed"
    ends = [it.approver for it in records if (it.tool, it.outcome) == ("refund", "ok")]
    assert (bank.refunds, ends) == (["1", "2"], ["boss", "boss"])


@pytest.mark.parametrize("way", ["session", "repeat", "strict", "late", "tool"])
async def test_what_still_asks(make_agent, bank, monkeypatch, way):
    tools = [bank.refund(approval=True, once_per=["order"]), bank.refund(name="pay", approval=True)]
    agent = make_agent(refund("1"), tools=tools)
    [request] = (await agent.run("Go", session="s")).pending
    await agent.session("s").approve(request.id, always=True)
    if way == "late":
        monkeypatch.setattr(time, "time", lambda: request.expires_at + 1)
    result = await agent.call(
        "pay" if way == "tool" else "refund",
        {"order": "1" if way == "repeat" else "2"},
        session="t" if way == "session" else "s",
        self_approval=way != "strict",
    )
    assert (result.status, bank.refunds) == ("waiting", ["1"])
