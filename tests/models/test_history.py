"""Any history can be sent to any provider."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.conversations import ADD, HELLO, ask, results_of, said
from tests.support.server import PROTOCOLS, Call, Server, Think, check
from treadle.models import Model
from treadle.types import Image, Message, Opaque, Reasoning, Text, ToolCall, ToolResult

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def offline(protocol):
    return Model("m", protocol=protocol, base_url="http://localhost:1/v1")


def seen_as(protocol, *messages):
    return check(protocol, offline(protocol).prepare(ask(*messages)).body)


def called(*ids):
    return Message("assistant", tuple(ToolCall(id, "add", {}) for id in ids))


def answered(**texts):
    return Message("tool", tuple(ToolResult(id, "add", (Text(t),)) for id, t in texts.items()))


@pytest.mark.parametrize(("first", "second"), [*itertools.product(PROTOCOLS, repeat=2)])
async def test_a_conversation_moves_to_another_protocol_and_back(first, second):
    # The ids recur, and are valid only where they came from.
    id = "toolu_1" if "anthropic" in (first, second) else "functions.add:0"
    step = [Think("Adding."), "One moment.", Call("add", {"a": 1}, id), Call("add", {"a": 2}, "b")]
    history, memo = [HELLO], {}
    async with Server(default=step) as server:
        for protocol in (first, second, first, first):
            request = ask(*history, system="Be brief.", tools=(ADD,), memo=memo)
            reply = await server.model(protocol).complete(request)
            history += [said(reply), results_of(reply)]
    assert [len(seen.results) for seen in server.requests] == [0, 2, 4, 6]
    own = [0, 1, 2, 3] if first == second else [0, 0, 1, 2]
    assert [seen.signatures for seen in server.requests] == own
    assert server.requests[-1].call_ids[:2] == [id, "b"]


@pytest.mark.parametrize("protocol", ["anthropic", "openai-responses"])
async def test_signed_reasoning_is_dropped_once_its_prefix_has_changed(protocol):
    history, memo = [HELLO], {}
    async with Server(default=[Think("Hm."), Call("add")]) as server:
        for system, stale_before in (("Old.", 0), ("New.", 3), ("New.", 3)):
            request = ask(*history, system=system, stale_before=stale_before, memo=memo)
            reply = await server.model(protocol).complete(request)
            history += [said(reply), results_of(reply)]
    assert [seen.signatures for seen in server.requests] == [0, 0, 1]


@pytest.mark.parametrize("strategy", ["native", "xml"])
async def test_reasoning_signed_over_a_spoken_tool_choice_is_not_echoed(strategy):
    async with Server(default=[Think("Hm."), "Adding."]) as server:
        options = {"provider": "anthropic", "api_key": "k", "strategy": strategy}
        model = server.model("anthropic", "claude-sonnet-5-6", **options)
        reply = await model.complete(ask(tools=(ADD,), forced_tool="add"))
        await model.complete(ask(HELLO, said(reply), HELLO, tools=(ADD,)))
    forced, after = server.requests
    assert (forced.forced_tool, forced.last) == (None, "Call the tool add now.")
    assert after.signatures == 0


@every_protocol
def test_a_call_without_a_result_is_given_one(protocol):
    seen = seen_as(protocol, HELLO, called("a", "b"), Message("user", "Stop."), answered(b="2"))
    assert "unknown" in seen.results[0]
    assert seen.turns[-2:] == [("result", "2"), ("user", "Stop.")]


@every_protocol
def test_a_result_without_a_call_becomes_text(protocol):
    seen = seen_as(protocol, answered(gone="42"))
    assert (seen.results, seen.last.endswith("42")) == ([], True)


@every_protocol
def test_results_with_one_id_pair_with_their_calls_in_order(protocol):
    results = Message("tool", answered(a="1").parts + answered(a="2").parts)
    assert seen_as(protocol, HELLO, called("a", "a"), results).results == ["1", "2"]


@every_protocol
def test_there_is_one_system_message_and_it_is_first(protocol):
    rule, reminder = Message("system", "Rule."), Message("system", "Reminder.")
    seen = seen_as(protocol, rule, HELLO, Message("assistant", "Hi."), reminder)
    assert (seen.system, seen.turns[-1]) == ("Rule.", ("user", "Reminder."))


@every_protocol
def test_a_lone_surrogate_is_replaced(protocol):
    assert seen_as(protocol, Message("user", "a\ud800\x00")).last == "a\ufffd\x00"


def test_ids_and_turns_follow_each_providers_rules():
    history = ask(HELLO, HELLO, called("toolu_01"), answered(toolu_01="1"), HELLO)
    mistral = Model("mistral-large-latest").prepare(history).body["messages"]
    assert [message["role"] for message in mistral] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert (len(mistral[2]["tool_call_id"]), mistral[2]["tool_call_id"].isalnum()) == (9, True)
    kimi = Model("kimi-k3").prepare(history).body["messages"]
    assert (kimi[3]["tool_call_id"], kimi[2]["reasoning_content"]) == ("functions.add:0", " ")


texts = st.sampled_from(["", " ", "words"])
ids = st.sampled_from(["", "a", "c00000001", "not valid!", "x" * 70])
contents = st.builds(Text, texts) | st.just(Image(b"png"))
replies = st.one_of(
    st.builds(Text, texts),
    st.builds(Reasoning, texts, st.just({"signature": "foreign"})),
    st.builds(ToolCall, ids, st.sampled_from(["add", "1.odd"]), st.sampled_from([None, {"a": 1}])),
    st.just(Opaque({"type": "foreign"})),
)
results = st.builds(ToolResult, ids, st.just("add"), st.lists(contents, max_size=2).map(tuple))
messages = st.one_of(
    st.builds(Message, st.just(role), st.lists(parts, max_size=3).map(tuple))
    for role, parts in [
        ("user", contents),
        ("system", st.builds(Text, texts)),
        ("assistant", replies),
        ("tool", results),
    ]
)


@every_protocol
@given(st.lists(messages, max_size=8))
def test_any_history_is_valid_and_the_memo_changes_nothing(protocol, history):
    model, memo = offline(protocol), {}
    history = [*history, HELLO]
    start = next(place for place, message in enumerate(history) if message.role == "user")
    for end in range(start + 1, len(history) + 1):
        body = model.prepare(ask(*history[:end], memo=memo)).body
        assert body == model.prepare(ask(*history[:end])).body
        check(protocol, body)
        assert "foreign" not in json.dumps(body)


@every_protocol
async def test_large_messages_arrive_whole_and_in_order_among_small_ones(protocol):
    texts = ["a" * 70_000, "b\0", "c" * 3_000_000, "d\0" * 40_000, "e"]
    history = [
        Message("assistant" if place % 2 else "user", text) for place, text in enumerate(texts)
    ]
    async with Server("Read.") as server:
        await server.model(protocol).complete(ask(*history))
    sent = json.dumps(server.requests[0].body)
    places = [sent.index(json.dumps(text)) for text in texts]
    assert places == sorted(places)
