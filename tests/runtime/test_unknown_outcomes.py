import asyncio
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import pytest

from tests.support.server import Call
from treadle import (
    NOT_DONE,
    ConfigError,
    ModelError,
    OutcomeUnknown,
    Principal,
    ProxyTool,
    ScriptedModel,
    SessionBusy,
    ToolCall,
    delete_idle_sessions,
    delete_session,
)
from treadle.plugins import AskUser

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


async def test_a_reworded_call_in_the_same_reply_is_held_back_even_if_approved(make_agent, bank):
    reply = [REFUND, Call("refund", {"order": "1", "cents": 99})]
    session = make_agent(reply, tools=[bank.refund(timeout=0.05, approval=True)]).session("s")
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


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclass
class Line:
    sku: str
    count: int
    speed: Speed
    gift: str = ""


def order(
    lines: list[Line], paid: bool, unit: Literal["kg", "lb"], tags: dict[str, str], note: str = ""
) -> None:
    raise OutcomeUnknown("The warehouse hung up.")


def ordering(sku, count, tags=None):
    line = {"sku": sku, "count": count, "speed": "fast", "gift": "a card"}
    return {"lines": [line], "paid": True, "unit": "kg", "tags": tags or {}, "note": "urgent"}


@pytest.mark.parametrize(
    ("second", "outcome"),
    [
        (ordering("tea", 9), "denied"),
        (ordering(" TEA ", 9), "denied"),
        (ordering("rice", 4), "denied"),
        (ordering("rice", 9, {"buyer": "kim"}), "denied"),
        (ordering("rice", 9, {"site": "oslo"}), "unknown"),
    ],
)
async def test_a_call_is_a_repeat_if_it_keeps_a_required_value(make_agent, second, outcome):
    script = Call("order", ordering("tea", 4, {"for": "kim"})), Call("order", second)
    assert (await make_agent(*script, tools=[order]).run("Go")).calls[1].outcome == outcome


async def test_where_a_schema_requires_nothing_all_that_was_given_counts(make_agent):
    def hang_up(arguments):
        raise ConnectionResetError

    schema = {"type": "object", "properties": {"to": {}, "text": {}, "tries": {"default": 3}}}
    texts = [("ann", "Hi"), ("ann", "Hello"), ("bob", "Bye")]
    script = [Call("mail", {"to": to, "text": text, "tries": 3}) for to, text in texts]
    result = await make_agent(*script, tools=[ProxyTool("mail", "", schema, hang_up)]).run("Go")
    assert [call.outcome for call in result.calls] == ["unknown", "denied", "unknown"]


async def test_an_approved_rewording_is_a_new_call_with_a_key_of_its_own(make_agent, bank):
    reworded = Call("refund", {"order": "1", "cents": 99})
    session = make_agent(REFUND, reworded, tools=[bank.refund(timeout=0.05)]).session("s")
    [request] = (await session.run("Go")).pending
    bank.open.set()
    await session.approve(request.id)
    assert ("similar" in request.reason, len(set(bank.keys))) == (True, 2)


async def test_unsettled_lists_each_session_redacted_and_pruning_spares_it(make_agent, bank):
    agent = make_agent(tools=[bank.refund(timeout=0.05, redact=["cents"])])
    users = [Principal(name, ["tools:*"]) for name in ("ann", "bob")]
    for user in users:
        await agent.call("refund", {"order": user.id}, session=user.id, principal=user)
    ann, bob = await agent.unsettled()
    assert (ann.session, ann.principal, ann.tool) == ("ann", "ann", "refund")
    assert ann.arguments == {"order": "ann", "cents": "[redacted]"}
    assert await agent.bind(users[1]).unsettled() == [bob]
    await agent.session("ann").resolve(ann.call_id, NOT_DONE)
    assert await delete_idle_sessions(agent.session("ann").store, 0) == ["ann"]
    assert await agent.unsettled() == [bob]


@pytest.mark.parametrize(("found", "outcome"), [("Receipt 5", "ok"), (NOT_DONE, "not_run")])
async def test_a_resolved_call_answers_with_its_resolution(make_agent, bank, found, outcome):
    session = make_agent(tools=[bank.refund(timeout=0.05)]).session("s")
    [call] = (await session.call("refund", {"order": "1"}, id="a")).calls
    await session.resolve(call.call_id, found)
    again = await make_agent(tools=[bank.refund()]).call(
        "refund", {"order": "1"}, session="s", id="a"
    )
    assert (again.calls[0].outcome, bank.refunds) == (outcome, ["1"])
    assert again.text == (found if outcome == "ok" else "This call had no effect.")


async def test_a_running_call_is_not_unsettled_and_cannot_be_called_undone(make_agent, bank):
    agent = make_agent(REFUND, tools=[bank.refund()])
    await agent.session("s").send("Go")
    await bank.entered.wait()
    assert await agent.unsettled() == []
    with pytest.raises(SessionBusy):
        await agent.session("s").resolve(bank.keys[0], NOT_DONE)


@pytest.mark.parametrize("through_sub_agent", [False, True])
async def test_a_fork_asks_before_it_repeats_what_it_left_out(make_agent, bank, through_sub_agent):
    bank.open.set()
    tools = [bank.refund(idempotent=True)]
    first = [Call("clerk", {"task": "Refund"}), REFUND, "Did."] if through_sub_agent else [REFUND]
    clerk = make_agent(name="clerk", tools=tools)
    other = Call("refund", {"order": "1", "cents": 5})
    session = make_agent(*first, "Done.", other, REFUND, REFUND, tools=[*tools, clerk]).session("s")
    await session.run("Go")
    fork = await session.fork(-1)
    [request] = (await fork.run("Go")).pending
    assert (request.arguments["cents"], len(bank.refunds)) == (100, 2)
    assert (await fork.approve(request.id)).status == "completed"
    assert len(set(bank.keys)) == 4


async def test_a_sub_agent_that_fails_after_an_effect_is_not_set_to_it_again(make_agent, bank):
    bank.open.set()

    def break_down(host):
        @host.before_step
        def once_it_has_refunded(turn):
            if turn.progress.results and turn.progress.results[0].outcome == "ok":
                raise ModelError("The provider is down.")

    clerk = make_agent(name="clerk", tools=[bank.refund()], plugins=[break_down])
    task, reworded = (Call("clerk", {"task": text}) for text in ("Refund 1", "Pay 1 back"))
    script = task, REFUND, task, reworded, REFUND, "Not allowed."
    result = await make_agent(*script, tools=[clerk]).run("Go")
    assert [call.outcome for call in result.calls] == ["unknown", "denied", "ok"]
    assert bank.refunds == ["1"]


async def test_sub_agents_side_by_side_see_each_others_open_outcomes(make_agent, bank):
    failed, refused = asyncio.Event(), asyncio.Event()

    def plugin(before, after):
        async def wait(turn):
            await (after() if turn.progress.results else before())

        return lambda host: host.before_step(wait)

    async def linger():
        failed.set()
        await refused.wait()

    async def leave():
        refused.set()

    def clerk(name, *hooks):
        model = ScriptedModel(ToolCall("c", "refund", {"order": "1"}), "Done.")
        tools = [bank.refund(timeout=0.05)]
        return make_agent(model=model, name=name, tools=tools, plugins=[plugin(*hooks)])

    clerks = [clerk("a", lambda: asyncio.sleep(0), linger), clerk("b", failed.wait, leave)]
    both = [Call(name, {"task": "Refund"}) for name in "ab"]
    await make_agent(both, tools=clerks, parallel_tools=True).run("Go")
    assert bank.refunds == ["1"]


async def test_an_outcome_that_opens_in_one_version_of_a_chat_guards_the_others(make_agent, bank):
    agent = make_agent(tools=[bank.refund(timeout=0.05)])
    await (original := agent.session("s")).run("Hello")
    sibling, latest = await original.fork(), await (await original.fork()).fork()
    [unknown] = (await latest.call("refund", {"order": "1"})).calls
    bank.open.set()
    for version in (original, sibling):
        [request] = (await version.call("refund", {"order": "1", "cents": 5})).pending
        assert "similar" in request.reason
    assert (await original.call("refund", {"order": "2"})).calls[0].outcome == "ok"
    assert (await agent.call("refund", {"order": "1"}, session="unrelated")).status == "completed"
    await latest.resolve(unknown.call_id, NOT_DONE)
    assert (await original.call("refund", {"order": "1"})).calls[0].outcome == "ok"


async def test_what_a_fork_finishes_guards_a_turn_that_was_waiting(make_agent, bank):
    bank.open.set()
    script = "Hi.", Call("ask_user", {"question": "?"}), REFUND
    agent = make_agent(*script, tools=[bank.refund()], plugins=[AskUser()])
    await (original := agent.session("s")).run("Hello")
    fork = await original.fork()
    [question] = (await original.run("Help")).pending
    await fork.call("refund", {"order": "1"})
    [request] = (await original.answer(question.id, "Refund it")).pending
    assert "already had its effect" in request.reason and bank.refunds == ["1"]
    await original.approve(request.id)
    assert (await original.call("refund", {"order": "1"})).status == "completed"


async def test_what_forks_have_both_seen_may_be_done_again(make_agent, bank):
    bank.open.set()
    original = make_agent(tools=[bank.refund()]).session("s")
    await original.call("refund", {"order": "1"})
    fork = await original.fork()
    assert (await fork.call("refund", {"order": "1"})).status == "completed"


@pytest.mark.parametrize("deleted", ["first", "middle"])
async def test_a_line_of_forks_outlasts_a_deleted_session(make_agent, bank, deleted):
    agent = make_agent(tools=[bank.refund(timeout=0.05)])
    await (first := agent.session("first")).run("Hello")
    other, last = await first.fork(), await (await first.fork(id="middle")).fork()
    await last.call("refund", {"order": "1"})
    await delete_session(first.store, deleted)
    assert (await other.call("refund", {"order": "1"})).status == "waiting"


async def test_a_stranger_who_reuses_a_deleted_forks_id_is_no_relative(make_agent, bank):
    bank.open.set()
    agent = make_agent(tools=[bank.refund()])
    await (first := agent.session("first")).run("Hello")
    await delete_session(first.store, (await first.fork(id="f")).id)
    await agent.call("refund", {"order": "1"}, session="f", principal=Principal("bo", ["tools:*"]))
    assert (await first.call("refund", {"order": "1"})).status == "completed"


async def test_a_damaged_fork_does_not_stop_its_original(make_agent, bank, tmp_path):
    bank.open.set()
    first = make_agent(store=f"{tmp_path}/logs/").session("first")
    await first.run("Hello")
    await first.fork(id="f")
    path = tmp_path / "logs/f.jsonl"
    path.write_text(path.read_text().replace("TurnStarted", "Nonsense"))
    again = make_agent(tools=[bank.refund()], store=f"{tmp_path}/logs/")
    assert (await again.call("refund", {"order": "1"}, session="first")).status == "completed"
