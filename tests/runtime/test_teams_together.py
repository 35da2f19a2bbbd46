"""Handoffs, checks, kept requests and seeding, where they meet each other and the rest."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Annotated

import pytest
from pydantic import AfterValidator

from tests.support.server import PROTOCOLS, Call, Think
from treadle import (
    Agent,
    Blocked,
    ConfigError,
    ModelAdapter,
    ProxyTool,
    ToolCall,
    ToolError,
    export_session,
    import_session,
    tool,
)
from treadle.plugins import AskUser, Compaction
from treadle.testing import crash_test, fake_models, replay, tool_call
from treadle.testing.crashing_store import Boundary, Crash, CrashingStore

TRANSFER, REFUND = Call("transfer_to_billing"), Call("refund", {"order": "7"})


@tool(ends_turn=True, read_only=True)
def say(text: str) -> str:
    return text


def no_codes(text):
    if "0451" in text:
        raise Blocked("No door codes.")
    if "damn" in text:
        raise ToolError("Mind your words.")


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_history_stays_valid_through_every_feature(make_agent, server, bank, protocol):
    tools = [bank.refund(approval=True, on_message="keep"), say]
    options = {"protocol": protocol, "plugins": [AskUser(), compaction := Compaction()]}
    billing = make_agent(name="Billing desk", tools=tools, **options)
    agent = make_agent(handoffs=[billing], check_output=[no_codes], protocol=protocol)
    session = agent.session("s")
    await session.seed([{"role": "assistant", "content": "Welcome."}])
    transfer = lambda seen: [Think("Hm."), "A moment.", Call(seen.tools[0])]  # noqa: E731
    server.script += [transfer, Call("ask_user", {"question": "Which?"}), REFUND]
    await session.run("Refund me")
    [request] = (await session.run("Order 7")).pending
    server.script += [Call("say", {"text": "Soon."}), "damn", "Paid."]
    assert (await session.run("Any news?")).output == "Soon."
    assert (await session.approve(request.id)).text == "Paid."
    await compaction.compact(session)
    moved = await import_session(session.store, await export_session(session.store, "s"), id="t")
    for each in (session, await session.fork(), agent.session(moved)):
        assert (await each.run("Thanks")).agent == "Billing desk"
    assert (server.refused, bank.refunds) == ([], ["7"])


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_sdk_objects_and_responses_items_can_be_seeded(make_agent, server, protocol):
    from openai.types import responses as r
    from openai.types.chat import ChatCompletionMessage

    def call(id):
        return r.ResponseFunctionToolCall(
            type="function_call", call_id=id, name="stock", arguments='{"sku": 1}'
        )

    said = r.ResponseOutputText(type="output_text", text="Plenty.", annotations=[])
    whole = {"id": "m", "role": "assistant", "status": "completed", "type": "message"}
    await (session := make_agent(protocol=protocol).session("s")).seed(
        [
            {"role": "user", "content": [{"type": "input_text", "text": "Stock?"}]},
            r.ResponseReasoningItem(id="r", type="reasoning", summary=[]),
            *map(call, "ab"),
            *[{"type": "function_call_output", "call_id": id, "output": id * 2} for id in "ab"],
            r.ResponseOutputMessage(content=[said], **whole),
            {"role": "user", "content": "And guns?"},
            ChatCompletionMessage(role="assistant", content=None, refusal="I cannot help."),
        ]
    )
    await session.run("Fine")
    [seen] = server.requests
    assert (seen.user_texts, seen.results) == (["Stock?", "And guns?", "Fine"], ["aa", "bb"])
    assert "Plenty." in repr(seen.body) and "I cannot help." in repr(seen.body)


@dataclass
class Accept:
    note: str


@dataclass
class Decline:
    note: str


async def test_a_check_may_change_the_output_in_place_or_to_a_member_that_looks_alike():
    def mask(output):
        output.note = output.note.replace("0451", "****")

    agent = Agent("gpt-6.2-sol", output=Accept | Decline)
    for checks, kind in (([mask], Accept), ([mask, lambda it: Decline(it.note)], Decline)):
        session = agent.replace(check_output=checks).session()
        with fake_models([Accept("Use 0451")]):
            assert (await session.run("Go")).output == kind("Use ****")
        assert "Use 0451" not in repr(await session.events())


@pytest.mark.parametrize(
    ("kind", "answer", "output"),
    [
        (dict[int, str], '{"2": "b", "1": "a"}', {2: "b", 1: "a"}),
        (Annotated[int, AfterValidator(lambda dollars: dollars * 100)], "3", 300),
    ],
)
async def test_an_output_that_passes_is_as_it_would_be_with_no_check(kind, answer, output):
    agent = Agent("gpt-6.2-sol", output=kind, check_output=[lambda _: None])
    with fake_models([answer]):
        assert repr((await agent.run("Go")).output) == repr(output)


async def test_a_handoff_beside_a_gated_call_and_one_that_ends_the_turn(bank):
    billing = Agent("gpt-6.2-sol", name="billing", output=Accept)
    agent = Agent("gpt-6.2-sol", tools=[bank.refund(approval=True), say], handoffs=[billing])
    calls = [tool_call("refund", order="7"), tool_call(say, text="Hi")]
    script = [[tool_call("transfer_to_billing"), *calls], Accept("Done")]
    with fake_models(script):
        assert (await agent.session(approver=lambda _: True).run("Go")).output == Accept("Done")
    await crash_test(agent, script, effects=lambda: bank.refunds, reset=bank.refunds.clear)


async def test_a_value_that_ends_the_turn_is_checked_before_it_is_logged(make_agent):
    values = iter(["damn it", "Fine.", "It is 0451"])
    fetch = tool(lambda: next(values), name="fetch", ends_turn=True)
    session = make_agent(*[Call("fetch")] * 3, tools=[fetch], check_output=[no_codes]).session("s")
    assert (await session.run("Go")).output == "Fine."
    with pytest.raises(Blocked):
        await session.run("Again")
    logged, state = repr(await session.events()), await session.state()
    assert ("damn it" in logged, "It is 0451" in logged, state.unknown) == (False, False, {})


@pytest.mark.parametrize("through_sub_agent", [False, True])
async def test_an_answer_that_is_handed_in_is_checked_too(make_agent, server, through_sub_agent):
    options, script = {"plugins": [AskUser()]}, [Call("ask_user", {"question": "Code?"})]
    if through_sub_agent:
        options = {"tools": [make_agent(name="clerk", **options)]}
        script.insert(0, Call("clerk", {"task": "Ask"}))
    session = make_agent(*script * 2, check_input=[no_codes], **options).session("s")
    with pytest.raises(Blocked):
        await session.answer((await session.run("Go")).pending[0].id, "It is 0451")
    result = await session.answer((await session.run("Again")).pending[0].id, "Knock")
    sent = repr([it.body for it in server.requests])
    assert (result.status, "It is 0451" in sent, "Knock" in sent) == ("completed", False, True)


async def test_a_check_with_no_model_has_its_callers(make_agent):
    guard = Agent(name="guard", output=bool)
    with pytest.raises(Blocked):
        await make_agent('{"value": false}', check_input=[guard]).run("Hi")


@pytest.mark.parametrize(("one", "other"), [*zip(PROTOCOLS, [*PROTOCOLS][::-1], strict=True)])
async def test_models_that_reason_hand_back_and_forth_across_providers(
    make_agent, server, one, other
):
    billing = make_agent(name="billing", protocol=other, handoffs=lambda: [agent])
    script = [[Think("Hm."), "A moment.", it] for it in (TRANSFER, Call("transfer_to_agent"))] * 2
    agent = make_agent(*script, protocol=one, handoffs=[billing], check_output=[no_codes])
    assert ((await agent.run("Go")).agent, server.refused) == ("agent", [])
    assert [it.user_texts for it in server.requests] == [["Go"]] * 5


async def test_a_direct_call_stays_its_own_agents_after_a_handoff(make_agent, bank):
    options = {"tools": [bank.refund(approval=True)], "handoffs": [make_agent(name="billing")]}
    session = make_agent(TRANSFER, **options).session("s")
    await session.run("Go")
    [request] = (await session.call("refund", {"order": "7"})).pending
    await session.approve(request.id)
    assert bank.refunds == ["7"]


async def test_two_members_of_one_name_are_refused(make_agent):
    other = make_agent(name="sales", handoffs=[make_agent(name="billing")])
    with pytest.raises(ConfigError, match="Two agents"):
        await make_agent(TRANSFER, handoffs=[make_agent(name="billing"), other]).run("Go")


async def test_a_request_of_a_tool_that_a_turn_brings_can_be_withdrawn(make_agent, server, bank):
    refund = bank.refund(approval=True, on_message="keep")
    agent = make_agent(REFUND, instructions=lambda context: ["Help.", refund])
    [request] = (await agent.run("Refund", session="s")).pending
    server.script.append(Call("withdraw_request", {"request": request.id}))
    await agent.run("Forget it", session="s")
    assert (await agent.pending(), server.requests[0].tools) == ([], ["refund"])


async def test_a_tool_of_ones_own_may_be_named_withdraw_request(make_agent):
    own = ProxyTool("withdraw_request", "Take money out.", {}, lambda _: "Paid out.")
    assert (await make_agent(tools=[own]).call(own.name)).text == "Paid out."


class Clerk(ModelAdapter):
    """Answers by the last message alone, so that it can go on from any crash."""

    async def stream(self, request):
        last, said = request.messages[-1], repr(request.messages)
        if last.text == "Refund":
            yield ToolCall("a", "refund", {"order": "7"})
        elif last.text == "Forget it":
            id = said.split("as request ")[1].split(",")[0]
            yield ToolCall("b", "withdraw_request", {"request": id})
        else:
            yield "Noted."


@pytest.mark.parametrize("then", ["resume", "message"])
@pytest.mark.parametrize("end", ["approve", "withdraw"])
async def test_the_model_hears_a_kept_calls_true_outcome_after_any_crash(bank, end, then):
    tools = [bank.refund(approval=True, on_message="keep")]
    for place in count(2):
        bank.refunds.clear()
        session = Agent(Clerk(), tools=tools, store=(store := CrashingStore())).session("s")
        [request] = (await session.run("Refund")).pending
        await session.run("Any news?")
        store._boundary = Boundary(store.appends + place // 2, bool(place % 2))
        with suppress(Crash):
            await (session.approve(request.id) if end == "approve" else session.run("Forget it"))
        if not store.dead:
            break
        session = Agent(Clerk(), tools=tools, store=store.restarted()).session("s")
        await (session.resume() if then == "resume" else session.run("Hello?"))
        state = await session.state()
        told = sum("no longer waits" in it.text for it in state.history)
        assert told == (end == "approve" and not state.pending), store.crashed_at
        assert len(bank.refunds) <= told
        assert "error" not in [it.outcome for it in state.turns[-1].results], store.crashed_at
    assert place > 8


async def test_a_team_that_asks_and_checks_outlasts_any_crash(bank):
    tools, plugins = [bank.refund(approval=True), say], [AskUser()]
    billing = Agent("gpt-6.2-sol", name="billing", tools=tools, plugins=plugins)
    agent = Agent("gpt-6.2-sol", handoffs=[billing], check_input=[no_codes])
    script = [
        tool_call("transfer_to_billing"),
        tool_call("ask_user", question="Which?"),
        tool_call("refund", order="7"),
        tool_call(say, text="Paid."),
    ]
    await crash_test(agent, script, effects=lambda: bank.refunds, reset=bank.refunds.clear)


async def test_a_teams_session_replays(make_agent, server, bank):
    guard = Agent(server.model(), name="guard", output=bool)
    options = {"tools": [bank.refund(approval=True), say], "check_output": [no_codes]}
    billing = make_agent(name="billing", **options)
    script = ("true", TRANSFER, REFUND, "damn", "Paid.", "true", Call("say", {"text": "Bye."}))
    agent = make_agent(*script, handoffs=[billing], check_input=[guard])
    [request] = (await (session := agent.session("s")).run("Refund")).pending
    await session.approve(request.id, arguments={"order": "8"})
    await session.run("Thanks")
    assert "4 steps" in (await replay(agent, session)).summary
    assert bank.refunds == ["8"]


@pytest.mark.parametrize("end", ["approve", "reject", "withdraw", "wait"])
async def test_questions_and_kept_requests_replay(make_agent, server, bank, end):
    def make(**facts):
        return make_agent(tools=[bank.refund(on_message="keep", **facts)], plugins=[AskUser()])

    server.script += [Call("ask_user", {"question": "Which?"}), REFUND, "Soon."]
    await (session := make(approval=True).session("s")).seed([{"role": "user", "content": "Hi"}])
    await session.run("Refund")
    [request] = (await session.run("Order 7")).pending
    await session.run("Any news?")
    if end == "withdraw":
        server.script.append(Call("withdraw_request", {"request": request.id}))
        await session.run("Forget it")
    elif end != "wait":
        await getattr(session, end)(request.id)
    await replay(make(approval=True), session)
    assert (await replay(make(), session, check=False)).problems
    assert bank.refunds == ["7"] * (end == "approve")


async def test_a_worker_runs_a_team(make_agent, server, bank):
    class Local:
        async def dispatch(self, agent, id):
            tasks.append(asyncio.create_task(worker.session(id).work(lambda: False)))

    tasks, tools = [], [bank.refund(approval=True, on_message="keep")]
    billing = make_agent(name="billing", tools=tools, plugins=[AskUser()])
    worker = make_agent(handoffs=[billing], check_input=[no_codes])
    script = (TRANSFER, Call("ask_user", {"question": "Which?"}), REFUND, "Soon.", "Paid.")
    session = make_agent(*script, handoffs=[billing], dispatcher=Local()).session("s")
    await session.run("Refund")
    [request] = (await session.run("Order 7")).pending
    with pytest.raises(Blocked):
        await session.run("It is 0451")
    assert (await session.run("Any news?")).agent == "billing"
    assert ((await session.approve(request.id)).text, bank.refunds) == ("Paid.", ["7"])
    await asyncio.gather(*tasks)
