"""How gateways and compatible servers bend each protocol."""

import json

import pytest

from tests.models.conversations import ADD, ask, chat_stream, fragment, read, sse
from tests.support.server import Server, Verbatim
from treadle import ModelError, ReasoningDelta, TextDelta, Usage

WHOLE = '{"n": {"n": 1}}'
SENT = {
    "repeated": [WHOLE, WHOLE],
    "repeated after its fragments": ["", WHOLE[:6], WHOLE[6:], WHOLE.replace(" ", "")],
    "snapshots": [WHOLE[:2], WHOLE[:9], WHOLE],
    "after an empty object": ["{}", WHOLE[:6], WHOLE[6:]],
    "whole, after an empty object": ["{}", WHOLE],
    "before an empty object": [WHOLE, "{}"],
    "with an inner object apart": [WHOLE[:6], WHOLE[6:-1], "}"],
}


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("later", [{}, {"id": "a"}, {"name": "f"}, {"id": "a", "name": "f"}])
@pytest.mark.parametrize("style", SENT)
async def test_arguments_that_are_sent_again_make_one_call(style, later):
    first, *rest = SENT[style]
    deltas = [fragment(first, "f", index=0, id="a"), *(fragment(p, index=0, **later) for p in rest)]
    assert calls_of(await read(chat_stream(*deltas))) == [("f", json.loads(WHOLE))]


async def test_equal_calls_with_ids_of_their_own_stay_two():
    deltas = [fragment(WHOLE, "f", index=0, id=id) for id in "ab"]
    assert len((await read(chat_stream(*deltas))).tool_calls) == 2


async def test_a_cut_off_call_is_not_taken_for_snapshots():
    deltas = [fragment('{"n": ', "f", index=0), fragment('{"n": 1}', index=0)]
    assert calls_of(await read(chat_stream(*deltas, finish="length"))) == [("f", None)]


@pytest.mark.parametrize("names", [("get_", "time"), ("get_", "get_time"), (None, "get_time")])
async def test_a_name_may_come_in_pieces_or_late(names):
    head = fragment("", names[0], index=0, id="a")
    padding = fragment("", "", index=1)
    reply = await read(chat_stream(head, fragment("{}", names[1], index=0), padding))
    assert calls_of(reply) == [("get_time", {})]


async def test_a_whole_reply_is_its_message_and_a_stream_is_its_deltas():
    message = {"content": "Hi"} | fragment("{}", "f", id="a")
    whole = {"choices": [{"message": message, "delta": {"content": ""}, "finish_reason": "stop"}]}
    summary = {"choices": [{"message": message, "finish_reason": "stop"}]}
    pieces = [{"choices": [{"message": {"content": piece}}]} for piece in "Hi"]
    last = {"choices": [{"message": message | {"content": ""}, "finish_reason": "stop"}]}
    for body in (whole, sse({"choices": [{"delta": message}]}, summary), sse(*pieces, last)):
        reply = await read(body)
        assert (reply.text, calls_of(reply)) == ("Hi", [("f", {})])


async def test_an_error_with_no_wrapper_fails_a_stream():
    error = {"object": "error", "message": "Out of memory.", "code": 500}
    with pytest.raises(ModelError, match="Out of memory"):
        await read(sse({"choices": [{"delta": {"content": "Hi"}}]}, error) + "data: [DONE]\n\n")


async def test_usage_may_stand_inside_the_last_choice():
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    reply = await read(sse({"choices": [{"delta": {}, "finish_reason": "stop", "usage": usage}]}))
    assert reply.usage == Usage(7, 2)


@pytest.mark.parametrize(
    ("raw", "meaning"), [("MAX_TOKENS", "length"), ("content_filter: SAFETY", "refusal")]
)
async def test_a_relayed_finish_reason_keeps_its_meaning(raw, meaning):
    reply = await read(chat_stream({"content": "Hi"}, finish=raw))
    assert (reply.raw_finish_reason, reply.finish_reason) == (raw, meaning)


async def test_reasoning_may_be_a_chunk_of_content():
    content = [{"type": "reasoning", "summary": [{"text": "Hm"}]}, {"type": "text", "text": "Hi"}]
    reply = await read(chat_stream({"content": content}))
    assert (reply.reasoning, reply.text) == ("Hm", "Hi")


@pytest.mark.parametrize(
    ("provider", "name", "tool"),
    [("glm", "glm-5.4", "web_search"), ("groq", "openai/gpt-oss-120b", "browser_search")],
)
async def test_a_providers_own_search_goes_beside_our_tools_and_gives_sources(provider, name, tool):
    page = {"title": "A", "url": "https://a.test", "link": "https://a.test"}
    step = {"index": 0, "type": "search", "search_results": {"results": [page]}}
    found = {
        "glm": {"web_search": [page]},
        "groq": {"choices": [{"delta": {"executed_tools": [step]}}]},
    }
    body = sse({"model": name}, found[provider], found[provider]) + chat_stream({"content": "Hi"})
    async with Server(Verbatim(body)) as server:
        model = server.model(name=name, provider=provider, api_key="k", web_search=True)
        reply = await model.complete(ask())
    assert [(source.url, source.title) for source in reply.sources] == [("https://a.test", "A")]
    assert reply.usage.web_search_requests == 1
    offered = model.prepare(ask(tools=(ADD,))).body["tools"]
    assert [each["type"] for each in offered] == ["function", tool]


def function_call(arguments):
    return {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments}


async def test_responses_calls_may_share_an_id_and_have_objects_for_arguments():
    output = [function_call('{"n": 1}'), function_call({"n": 2})]
    reply = await read({"status": "completed", "output": output}, "openai-responses")
    assert calls_of(reply) == [("f", {"n": 1}), ("f", {"n": 2})]


async def test_a_responses_call_that_is_named_late_and_finished_twice_is_one_call():
    added = {"type": "response.output_item.added", "item": function_call("") | {"name": ""}}
    done = {"type": "response.output_item.done", "item": function_call("{}")}
    body = sse(added, done, done, {"type": "response.completed"})
    assert calls_of(await read(body, "openai-responses")) == [("f", {})]


@pytest.mark.parametrize("streamed", [True, False])
async def test_think_tags_in_responses_are_reasoning(streamed):
    texts, events, output = ["<think>Hm</think>\nHi", " <", "b>"], [], []
    for index, text in enumerate(texts):
        output.append({"type": "message", "id": f"m{index}", "content": [{"text": text}]})
        events += [
            {"type": "response.output_item.added", "item": output[-1] | {"content": []}},
            *({"type": "response.output_text.delta", "delta": piece} for piece in text),
            {"type": "response.output_item.done", "item": output[-1]},
        ]
    whole, shown = {"status": "completed", "output": output}, []
    body = sse(*events, {"type": "response.completed", "response": whole}) if streamed else whole
    reply = await read(body, "openai-responses", shown.append)
    for kind, text, expected in (
        (ReasoningDelta, reply.reasoning, "Hm"),
        (TextDelta, reply.text, "Hi <b>"),
    ):
        assert "".join(event.text for event in shown if type(event) is kind) == text == expected


def message(id, block, *deltas):
    return [
        {"type": "message_start", "message": {"id": id}},
        {"type": "content_block_start", "content_block": block},
        *({"type": "content_block_delta", "delta": delta} for delta in deltas),
    ]


async def test_two_anthropic_replies_in_one_stream_are_asked_for_again():
    call = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
    with pytest.raises(ModelError, match="began again") as caught:
        await read(sse(*message("a", call), *message("b", call)), "anthropic")
    assert caught.value.retryable
    repeated = sse(*message("a", call), message("a", call)[0], {"type": "message_stop"})
    assert calls_of(await read(repeated, "anthropic")) == [("f", {})]


async def test_a_streamed_anthropic_compaction_keeps_its_summary():
    summary = {"content": "So far.", "encrypted_content": "E"}
    events = message("a", {"type": "compaction", "content": None}, summary)
    reply = await read(sse(*events, {"type": "message_stop"}), "anthropic")
    assert reply.parts[0].state == {"type": "compaction"} | summary


@pytest.mark.parametrize("is_finished", [True, False])
async def test_gemini_arguments_may_stream_by_path(is_finished):
    partials = [
        {"jsonPath": "$.stops[0].city", "stringValue": "Os", "willContinue": True},
        {"jsonPath": "$.stops[0].city", "stringValue": "lo"},
        {"jsonPath": "$.stops[1]['by air']", "boolValue": False},
        {"jsonPath": "$.days", "numberValue": 2},
        {"jsonPath": "$.note", "nullValue": "NULL_VALUE"},
    ]
    calls = [
        {"name": "f", "willContinue": True},
        *({"partialArgs": [partial], "willContinue": True} for partial in partials),
        *[{}] * is_finished,
    ]
    chunks = [{"candidates": [{"content": {"parts": [{"functionCall": call}]}}]} for call in calls]
    reply = await read(sse(*chunks, {"candidates": [{"finishReason": "STOP"}]}), "gemini")
    arguments = {"stops": [{"city": "Oslo"}, {"by air": False}], "days": 2, "note": None}
    assert calls_of(reply) == [("f", arguments if is_finished else None)]


async def test_an_unspecified_block_reason_is_no_refusal():
    feedback = {"promptFeedback": {"blockReason": "BLOCK_REASON_UNSPECIFIED"}}
    body = feedback | {"candidates": [{"content": {"parts": [{"text": "Hi"}]}}]}
    assert (await read(body, "gemini")).finish_reason == "stop"


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(("rest", "reasoning"), [("<think>Hm.</think>Hi", "Hm."), ("<thin Hi", "")])
async def test_blanks_before_a_think_tag_read_the_same_however_they_are_cut(size, rest, reasoning):
    text = " \n" * 100 + rest
    pieces = ({"content": text[at : at + size]} for at in range(0, len(text), size))
    reply = await read(chat_stream(*pieces))
    assert (reply.reasoning, reply.text) == (reasoning, "Hi" if reasoning else text)
