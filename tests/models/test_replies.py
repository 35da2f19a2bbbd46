"""Each way in which providers write a good reply."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.models.conversations import (
    HELLO,
    ask,
    chat_stream,
    fragment,
    read,
    results_of,
    said,
    sse,
)
from tests.support.server import PROTOCOLS, Answer, Call, Server, Think, Verbatim
from treadle.models.arguments import read_arguments
from treadle.models.http.framing import EventSplitter
from treadle.types import (
    ArgumentsDelta,
    BlockEnd,
    BlockStart,
    ReasoningDelta,
    Settings,
    TextDelta,
    Usage,
    UsageReported,
)


async def echo_of(body, protocol="openai-chat", **options):
    """The reply to this response, and the body of the request after it."""
    async with Server(Verbatim(body if isinstance(body, str) else json.dumps(body))) as server:
        model = server.model(protocol, **options)
        reply = await model.complete(ask())
    return reply, model.prepare(ask(HELLO, said(reply), results_of(reply))).body


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("stream", [True, False])
async def test_listeners_see_the_same_blocks_in_every_protocol(protocol, stream):
    events = []
    answer = Answer([Think("Hm."), "Sure.", Call("add", '{"a":1}', "id1")], input_tokens=7)
    async with Server(answer) as server:
        reply = await server.model(protocol, stream=stream).complete(ask(), events.append)
    assert events == [
        *(BlockStart(0, "reasoning"), ReasoningDelta("Hm.", 0), BlockEnd(0)),
        *(BlockStart(1, "text"), TextDelta("Sure.", 1), BlockEnd(1)),
        *(BlockStart(2, "call", "add"), ArgumentsDelta('{"a":1}', 2), BlockEnd(2)),
        UsageReported(Usage(7, 10)),
    ]
    assert (reply.finish_reason, reply.tool_calls[0].id) == ("tool_calls", "id1")


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("finish", ["stop", "length", "refusal"])
async def test_finish_reasons_mean_the_same_in_every_protocol(protocol, finish):
    async with Server(Answer("Well", finish=finish)) as server:
        assert (await server.model(protocol).complete(ask())).finish_reason == finish


A1, A2, B1, B2 = '{"n":', "1}", '{"n"', ":2}"
PARALLEL = {
    "no index": [(A1, "f", {"id": "a"}), (A2, None, {}), (B1, "f", {"id": "b"}), (B2, None, {})],
    "no index or id": [(A1, "f", {}), (A2, None, {}), (B1, "f", {}), (B2, None, {})],
    "all at 0": [(A1 + A2, "f", {"index": 0, "id": "a"}), (B1 + B2, "f", {"index": 0, "id": "b"})],
    "all at 0, no id": [(A1 + A2, "f", {"index": 0}), (B1 + B2, "f", {"index": 0})],
    "all at 0, one id": [(part, "f", {"index": 0, "id": "a"}) for part in (A1 + A2, B1 + B2)],
    "empty ids": [
        *((A1, "f", {"index": 0, "id": "a"}), (A2, "", {"index": 0, "id": ""})),
        *((B1, "f", {"index": 1, "id": "b"}), (B2, "", {"index": 1, "id": ""})),
    ],
    "interleaved": [
        *((A1, "f", {"index": 0, "id": "a"}), (B1, "f", {"index": 1, "id": "b"})),
        *((A2, None, {"index": 0}), (B2, None, {"index": 1})),
    ],
    "interleaved by id": [
        *((A1, "f", {"id": "a"}), (B1, "f", {"id": "b"})),
        *((A2, None, {"id": "a"}), (B2, None, {"id": "b"})),
    ],
    "interleaved by id, all at 0, named": [
        (part, "f", {"index": 0, "id": id})
        for part, id in zip((A1, B1, A2, B2), "abab", strict=True)
    ],
    "id and name repeated": [
        *((part, "f", {"index": 0, "id": "a"}) for part in ("", A1, A2, "")),
        *((part, "f", {"index": 1, "id": "b"}) for part in ("", B1, B2, "")),
    ],
    "name repeated": [
        *((part, "f", {"index": 0}) for part in ("", A1, A2, "")),
        *((part, "f", {"index": 1}) for part in ("", B1, B2, "")),
    ],
    "a new id on each fragment": [
        *((A1, "f", {"index": 0, "id": "a"}), (A2, None, {"index": 0, "id": "x"})),
        *((B1, "f", {"index": 1, "id": "b"}), (B2, "f", {"index": 1, "id": "y"})),
    ],
    "one id for both": [
        (A1 + A2, "f", {"index": 0, "id": "a"}),
        (B1 + B2, "f", {"index": 1, "id": "a"}),
    ],
    "all at 0, no id, heads apart": [
        (part, name, {"index": 0})
        for part, name in [("", "f"), (A1, None), (A2, None), ("", "f"), (B1, None), (B2, None)]
    ],
    "objects": [({"n": 1}, "f", {"index": 1}), ({"n": 2}, "f", {"index": 2})],
}


@pytest.mark.parametrize("style", PARALLEL)
async def test_parallel_calls_are_assembled_apart(style):
    deltas = [fragment(arguments, name, **fields) for arguments, name, fields in PARALLEL[style]]
    calls = (await read(chat_stream(*deltas))).tool_calls
    assert [(call.name, call.arguments) for call in calls] == [("f", {"n": 1}), ("f", {"n": 2})]
    assert all(call.id for call in calls)


async def test_calls_with_no_arguments_index_or_id_stay_apart():
    calls = (await read(chat_stream(*[fragment("", name) for name in "ffg"]))).tool_calls
    assert [(call.name, call.arguments) for call in calls] == [("f", {}), ("f", {}), ("g", {})]


@pytest.mark.parametrize(
    "text",
    [
        '{"a": "x, }", "b": [1, 2,],}',
        "{'a': 'x, }', 'b': [1, 2]}",
        '```json\n{"a": "x, }", "b": [1, 2]}\n```',
        json.dumps(json.dumps({"a": "x, }", "b": [1, 2]})),
        '{a: "x, }", b: [1, 2]}',
    ],
)
def test_slips_of_syntax_are_repaired(text):
    assert read_arguments(text) == {"a": "x, }", "b": [1, 2]}


def test_python_literals_keep_their_quotes_and_backslashes():
    arguments = {"a": "it's \"True\", \\'", "b": [True, None], "c": "line\n"}
    assert read_arguments(repr(arguments)) == arguments


@pytest.mark.parametrize("text", ["", " ", '""', "null", "{}"])
def test_nothing_means_no_arguments(text):
    assert read_arguments(text) == {}


@pytest.mark.parametrize("text", ["3", "[1]", "hello", '{"a": 1}{"a": 2}', "{" * 10**5, '{"a": }'])
def test_what_is_not_one_object_is_unreadable(text):
    assert read_arguments(text) is None


values = st.recursive(
    st.integers() | st.text("a\"'{}[]\\,/ "),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("k}"), inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(st.text("ab"), values, max_size=3))
def test_no_prefix_of_arguments_is_ever_readable(arguments):
    text = json.dumps(arguments)
    assert read_arguments(text) == arguments
    assert [end for end in range(1, len(text)) if read_arguments(text[:end]) is not None] == []


@given(
    st.lists(
        st.tuples(
            st.lists(st.text("a: \u2028\x85é{", min_size=1), min_size=1, max_size=2),
            st.sampled_from(["", "", "", "event: x\n", ": note\n", "\n", "id: 1\nevent: y\n"]),
        )
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.integers(0, 200)),
)
def test_events_are_the_same_however_the_bytes_are_cut(events, newline, cuts):
    text = "".join(
        before + "".join(f"data: {line}\n" for line in lines) + "\n" for lines, before in events
    )
    body, places = text.replace("\n", newline).encode(), sorted({0, *cuts})
    splitter, found = EventSplitter(), []
    for start, end in zip(places, [*places[1:], None], strict=True):
        found += splitter.feed(body[start:end])
    assert found == ["\n".join(lines).encode() for lines, _ in events]
    assert splitter.flush() == []


async def test_odd_framing_is_read_a_byte_at_a_time():
    chunk = json.dumps({"choices": [{"delta": {"content": "a\u2028é😀"}}]}, ensure_ascii=False)
    body = f"\ufeff: hi\r\n\r\ndata:{chunk}\r\n\r\ndata:\r\n\r\ndata: [DONE]\r\n\r\n".encode()
    assert (await read([bytes([byte]) for byte in body], content_type=None)).text == "a\u2028é😀"


async def test_events_with_no_blank_line_between_them_are_read():
    body = chat_stream({"content": "a"}, {"content": "b"}).replace("\n\n", "\n")
    assert (await read(body)).text == "ab"


async def test_lines_and_requests_of_several_megabytes_are_carried():
    large = "x" * 5_000_000
    async with Server(Answer(Call("save", {"text": large}), piece=10**7), "Saved.") as server:
        reply = await server.model().complete(ask())
        await server.model().complete(ask(HELLO, said(reply), results_of(reply)))
    assert reply.tool_calls[0].arguments == {"text": large}
    assert server.requests[1].headers["Content-Type"] == "application/json"


async def test_a_surrogate_pair_may_span_events_and_a_lone_one_is_replaced():
    deltas = [{"content": text} for text in ("a\ud83d", "\ude00", " \udc00 ", r"\ud800")]
    events = []
    body = chat_stream(*deltas, fragment(r'{"s": "\ud800"}', "f")).encode()
    reply = await read(body.replace(b'"a', b'"\xff', 1), emit=events.append)
    assert reply.text == "\ufffd😀 \ufffd \\ud800"
    assert "".join(event.text for event in events if type(event) is TextDelta) == reply.text
    assert reply.tool_calls[0].arguments == {"s": "\ufffd"}


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("content", "reasoning", "text"),
    [
        ("\n<think>a < b</think>\n\nYes <think>", "a < b", "Yes <think>"),
        ("<think>cut </thi", "cut </thi", ""),
        ("<thin", "", "<thin"),
        (" Use <think>x</think>", "", " Use <think>x</think>"),
    ],
)
async def test_think_tags_that_open_a_reply_are_reasoning(content, reasoning, text, size):
    pieces = [{"content": content[at : at + size]} for at in range(0, len(content), size)]
    reply = await read(chat_stream(*pieces))
    assert (reply.reasoning, reply.text) == (reasoning, text)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_goes_back_in_the_field_that_it_came_in(field):
    reply, body = await echo_of(chat_stream({field: "H"}, {field: "m"}, fragment("{}", "f")))
    assert reply.reasoning == body["messages"][1][field] == "Hm"


async def test_reasoning_details_are_merged_with_a_signature_that_comes_last():
    text = {"type": "reasoning.text", "index": 0}
    hidden = {"type": "reasoning.encrypted", "index": 0, "data": "E"}
    pieces = [text | {"text": "H"}, text | {"text": "m"}, text | {"signature": "S"}, hidden]
    deltas = [{"reasoning_details": [piece]} for piece in pieces]
    reply, body = await echo_of(chat_stream(*deltas, {"content": "Hi"}))
    merged = [text | {"text": "Hm", "signature": "S"}, hidden]
    assert (reply.reasoning, body["messages"][1]["reasoning_details"]) == ("Hm", merged)


async def test_typed_content_chunks_and_signed_calls_go_back_as_they_came():
    content = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "text", "text": "Hi"},
    ]
    extra = {"google": {"thought_signature": "S"}}
    reply, body = await echo_of(
        chat_stream({"content": content}, fragment("", "f", extra_content=extra))
    )
    assert (reply.reasoning, reply.text) == ("Hm", "Hi")
    assert body["messages"][1]["content"] == content
    assert body["messages"][1]["tool_calls"][0]["extra_content"] == extra


async def test_chat_sources_refusal_and_usage_outside_the_completion_count():
    cited = {"type": "url_citation", "url_citation": {"url": "https://a.test", "title": "A"}}
    usage = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 15}
    reply = await read(
        {
            "choices": [{"message": {"refusal": "No.", "annotations": [cited]}}],
            "citations": ["https://b.test", "https://a.test"],
            "usage": usage | {"prompt_cache_hit_tokens": 4},
        }
    )
    assert {(s.url, s.title) for s in reply.sources} == {
        ("https://a.test", "A"),
        ("https://b.test", ""),
    }
    assert (reply.refusal, reply.finish_reason, reply.usage) == ("No.", "refusal", Usage(9, 6, 4))


async def test_responses_replays_the_finished_reasoning_item_and_the_phase():
    thought = {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "whole"}
    action = {"type": "search", "sources": [{"url": "https://a.test"}]}
    search = {"type": "web_search_call", "id": "w", "action": action}
    text = [{"type": "output_text", "text": "Hi"}]
    message = {"type": "message", "id": "m", "phase": "commentary", "content": text}
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"a":1}'}
    output = [thought, search, message, call]
    stream = sse(  # With no indexes, and no deltas.
        {"type": "response.output_item.added", "item": thought | {"encrypted_content": "wh"}},
        *({"type": "response.output_item.done", "item": item} for item in output),
        {"type": "response.completed", "response": {"status": "completed", "output": output}},
    )
    reply, body = await echo_of(stream, "openai-responses")
    assert (reply.text, reply.usage.web_search_requests, len(reply.sources)) == ("Hi", 1, 1)
    assert body["input"][1:3] == [thought, search]
    assert (body["input"][3]["id"], body["input"][3]["phase"]) == ("m", "commentary")
    assert body["input"][4] == call


async def test_a_paused_anthropic_turn_goes_back_untouched_unless_the_user_moves_on():
    result = {"type": "web_search_result", "url": "https://a.test", "encrypted_content": "E"}
    content = [
        {"type": "redacted_thinking", "data": "D"},
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [result]},
        {"type": "text", "text": "So", "citations": [{"url": "https://b.test"}]},
        {"type": "server_tool_use", "id": "s2", "name": "web_search", "input": {}},
    ]
    usage = {"input_tokens": 1, "cache_read_input_tokens": 2, "cache_creation_input_tokens": 4}
    usage["server_tool_use"] = {"web_search_requests": 1}
    paused = json.dumps({"content": content, "stop_reason": "pause_turn", "usage": usage})
    async with Server(Verbatim(paused)) as server:
        model = server.model("anthropic")
        reply = await model.complete(ask())
    assert (reply.finish_reason, reply.usage, len(reply.sources)) == (
        "pause",
        Usage(7, 0, 2, 4, 1),
        2,
    )
    assert model.prepare(ask(HELLO, said(reply))).body["messages"][1]["content"] == content
    moved_on = model.prepare(ask(HELLO, said(reply), HELLO))
    assert moved_on.body["messages"][1]["content"] == content[:-1]


async def test_a_paused_gemini_reply_repeats_the_request_with_the_latest_token():
    history = [HELLO]
    script = [Answer("One ", finish="pause"), Answer("two ", finish="pause"), "three.", "Yes."]
    async with Server(*script) as server:
        model, memo = server.model("gemini"), {}
        for _ in range(3):
            history.append(said(await model.complete(ask(*history, memo=memo))))
        await model.complete(ask(*history, HELLO, memo=memo, settings=Settings()))
    first, _, third, after = [seen.body for seen in server.requests]
    assert third == first | {"continuationToken": "token002"}
    assert "token00" not in json.dumps(after)
    assert "".join(part["text"] for part in after["contents"][1]["parts"]) == "One two three."


async def test_gemini_blocked_prompts_grounding_and_a_signature_that_comes_last():
    blocked = await read({"promptFeedback": {"blockReason": "SAFETY"}}, "gemini")
    assert (blocked.finish_reason, blocked.raw_finish_reason) == ("refusal", "SAFETY")
    grounding = {"webSearchQueries": ["q"], "groundingChunks": [{"web": {"uri": "https://a.test"}}]}
    last = {"content": {"parts": [{"text": "", "thoughtSignature": "S"}]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 1, "thoughtsTokenCount": 2}
    stream = sse(
        {"candidates": [{"content": {"parts": [{"text": "Hi"}]}}], "usageMetadata": usage},
        {"candidates": [last | {"groundingMetadata": grounding}]},
    )
    reply, body = await echo_of(stream, "gemini")
    assert (reply.usage, reply.sources[0].url) == (Usage(5, 3, 0, 0, 1), "https://a.test")
    assert body["contents"][1]["parts"] == [{"text": "Hi", "thoughtSignature": "S"}]
