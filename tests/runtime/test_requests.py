"""Requests that are edited, that outlast chat, or that the user's next message answers."""

import asyncio

import pytest

from tests.support.server import Call
from treadle import ApprovalClosed, ConfigError, Principal
from treadle.plugins import AskUser, Audit

REFUND = Call("refund", {"order": "1", "cents": 900})


@pytest.mark.parametrize("through_sub_agent", [False, True])
async def test_edited_arguments_are_validated_run_audited_and_told(
    make_agent, server, bank, through_sub_agent
):
    records, tools = [], [bank.refund(approval=True)]
    if through_sub_agent:
        tools = [make_agent(Call("clerk", {"task": "Refund"}), name="clerk", tools=tools)]
    session = make_agent(REFUND, tools=tools, plugins=[Audit(records.append)]).session("s")
    [request] = (await session.run("Go")).pending
    with pytest.raises(ConfigError, match="cents"):
        await session.approve(request.id, arguments={"cents": "lots"})
    await session.approve(request.id, arguments={"order": "2"})
    end = next(it for it in records if (it.tool, it.outcome) == ("refund", "ok"))
    assert (bank.refunds, end.arguments["order"], end.requested["order"]) == (["2"], "2", "1")
    assert any('"order":"2"' in result for it in server.requests for result in it.results)


async def test_edited_arguments_meet_the_policies_again(make_agent, bank):
    options = {
        "tools": [bank.refund(approval=True)],
        "policies": [lambda _, __, it: it["cents"] < 1000],
    }
    session = make_agent(REFUND, **options).session("s")
    [request] = (await session.run("Go")).pending
    result = await session.approve(request.id, arguments={"cents": 5000})
    assert (result.calls[0].outcome, bank.refunds) == ("denied", [])


@pytest.fixture
def desk(make_agent, bank):
    return lambda *script, **options: make_agent(
        *script, tools=[bank.refund(approval=True, on_message="keep")], **options
    )


@pytest.mark.parametrize("approved", [True, False])
async def test_a_kept_request_outlasts_chat_and_the_model_hears_its_outcome(
    desk, server, bank, approved
):
    ann = Principal("ann", ["tools:*"])
    [request] = (await desk(REFUND).run("Refund", session="s", principal=ann)).pending
    chat = await desk(REFUND, "Not yet.").run("Any news?", session="s", principal=ann)
    assert (chat.text, chat.calls[0].outcome, await desk().pending()) == (
        "Not yet.",
        "denied",
        [request],
    )
    assert await (await desk().session("s").fork()).pending() == []
    session = desk("All settled.").session("s")
    result = await (session.approve if approved else session.reject)(request.id)
    assert (result.text, bank.refunds, await desk().pending()) == (
        "All settled.",
        ["1"] * approved,
        [],
    )
    assert ("refunded 1" if approved else "rejected") in server.requests[-1].last
    with pytest.raises(ApprovalClosed):
        await session.approve(request.id)


async def test_the_model_can_withdraw_a_kept_request(desk, bank):
    records = []
    agent = desk(REFUND, plugins=[Audit(records.append)])
    [request] = (await agent.run("Refund", session="s")).pending
    desk(Call("withdraw_request", {"request": request.id}))
    await agent.run("Forget it", session="s")
    with pytest.raises(ApprovalClosed):
        await agent.session("s").approve(request.id)
    assert ("refund", "not_run", "agent") in [
        (it.tool, it.outcome, it.settled_by) for it in records
    ]
    assert (bank.refunds, await agent.pending()) == ([], [])


async def test_a_kept_request_that_expires_wakes_the_conversation(desk, server):
    agent = desk(REFUND, approval_ttl=0.5)
    await agent.run("Refund", session="s")
    await agent.run("Any news?", session="s")
    await asyncio.sleep(0.5)
    assert (await agent.wake()).carried_on == ["s"]
    assert "expired" in server.requests[-1].last


async def test_deciding_one_kept_request_leaves_another_open(desk, bank):
    agent = desk(REFUND, Call("refund", {"order": "2"}))
    await agent.run("Refund 1", session="s")
    await agent.run("And 2", session="s")
    first, second = await agent.pending()
    await agent.session("s").approve(first.id)
    assert await agent.pending() == [second]
    await agent.session("s").approve(second.id)
    assert bank.refunds == ["1", "2"]


@pytest.mark.parametrize("through_sub_agent", [False, True])
async def test_the_users_next_message_answers_a_question(make_agent, server, through_sub_agent):
    def make(*script):
        if not through_sub_agent:
            return make_agent(*script, plugins=[AskUser()])
        return make_agent(*script, tools=[make_agent(name="clerk", plugins=[AskUser()])])

    script = [Call("clerk", {"task": "Book"})] * through_sub_agent
    waiting = await make(*script, Call("ask_user", {"question": "Where?"})).run(
        "Book", session="s", principal=Principal("ann", ["tools:*"] * through_sub_agent)
    )
    assert [(it.kind, it.arguments) for it in waiting.pending] == [
        ("question", {"question": "Where?"})
    ]
    result = await make().run("Oslo", session="s")
    assert (result.status, server.requests[1 + through_sub_agent].results) == (
        "completed",
        ["Oslo"],
    )
    assert server.requests[-1].user_texts == ["Book"]


async def test_an_unanswered_question_is_no_unknown_outcome(make_agent):
    ask = Call("ask_user", {"question": "Where?"})
    session = (agent := make_agent(ask, ask, plugins=[AskUser()])).session("s")
    await session.run("Book")
    await session.cancel()
    await session.wait()
    assert ((await session.run("Well?")).pending[0].kind, await agent.unsettled()) == (
        "question",
        [],
    )
