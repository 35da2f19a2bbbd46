"""Bedrock's Converse, against a server that checks each request with botocore's service model."""

from dataclasses import dataclass

import pytest
from botocore.eventstream import EventStreamBuffer

from tests.models.conversations import ADD, HELLO, ask, results_of, said
from tests.support.bedrock import EVENTS, Bedrock, call, check, delta, frame, frames
from tests.support.server import Verbatim
from treadle import Agent, ConfigError, ContextOverflow, MediaRefused, Model, ModelError
from treadle.types import File, Image, Message, Settings, Text, ToolCall, ToolResult, ToolSpec

CLAUDE, NOVA = "us.anthropic.claude-sonnet-4-6", "us.amazon.nova-pro-v1:0"
LLAMA = "us.meta.llama4-maverick-17b-instruct-v1:0"
THOUGHT = {"reasoningContent": {"reasoningText": {"text": "Two sums.", "signature": "c2ln"}}}
both_ways = pytest.mark.parametrize("stream", [True, False])


def body_for(name, request, **options):
    body = Model(f"bedrock:{name}", **options).prepare(request).body
    check(name, body)
    return body


def test_the_servers_frames_are_those_that_botocore_reads():
    (buffer := EventStreamBuffer()).add_data(b"".join(frames([{"text": "Hello"}], "end_turn")))
    assert [each.headers[":event-type"] for each in buffer][-2:] == ["messageStop", "metadata"]


@both_ways
async def test_an_agent_thinks_makes_parallel_calls_and_gives_typed_output(stream):
    @dataclass
    class Sums:
        total: int

    def add(a: int, b: int) -> int:
        return a + b

    blocks = [THOUGHT, call("t1", "add", a=1, b=2), call("t2", "add", a=3, b=4)]
    async with Bedrock((blocks, "tool_use"), '{"total": 10}') as server:
        model = server.model(stream=stream, thinking="high")
        result = await Agent(model, instructions="Add.", tools=[add], output=Sums).run("Go.")
    headers, body = server.requests[1]
    assert (result.output, headers["Authorization"]) == (Sums(10), "Bearer made-up")
    assert result.cost > 0
    assert body["messages"][1]["content"] == blocks
    *results, point = body["messages"][2]["content"]
    assert [each["toolResult"]["content"] for each in results] == [[{"text": "3"}], [{"text": "7"}]]
    assert point == body["system"][1] == {"cachePoint": {"type": "default"}}
    assert body["additionalModelRequestFields"]["output_config"] == {"effort": "high"}
    assert '"total"' in body["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"]


@both_ways
async def test_cited_text_is_text_and_names_its_pages(stream):
    cited = [{"title": "Tides", "location": {"web": {"url": "https://sea.example/t"}}}]
    cited += [{"location": {"documentPage": {"documentIndex": 0, "start": 1, "end": 2}}}]
    block = {"citationsContent": {"content": [{"text": "at six."}], "citations": cited}}
    async with Bedrock([{"text": "High tide is "}, block]) as server:
        reply = await server.model(stream=stream).complete(ask())
    assert reply.text == "High tide is at six."
    assert [(it.url, it.title) for it in reply.sources] == [("https://sea.example/t", "Tides")]


@both_ways
async def test_each_way_to_stop(stream):
    script = [("Blocked.", "guardrail_intervened"), ([], "model_context_window_exceeded")]
    script += [([call("t", "add")], "max_tokens"), ([], "malformed_tool_use"), "Again."]
    async with Bedrock(*script) as server:
        model = server.model(stream=stream)
        reply = await model.complete(ask())
        assert (reply.text, reply.finish_reason) == ("Blocked.", "refusal")
        with pytest.raises(ContextOverflow):
            await model.complete(ask())
        assert (await model.complete(ask())).tool_calls[0].cut_off
        assert (await model.complete(ask())).text == "Again."


@pytest.mark.parametrize(
    ("kind", "message", "error", "retryable"),
    [
        ("throttlingException", "Too many tokens, please wait.", ModelError, True),
        ("modelStreamErrorException", "Model produced invalid sequence.", ModelError, True),
        ("validationException", "The request is wrong.", ModelError, False),
        ("validationException", "Input is too long for requested model.", ContextOverflow, False),
    ],
)
async def test_an_exception_inside_a_stream(kind, message, error, retryable):
    body = delta(0, text="Half") + frame(kind, {"message": message}, "exception")
    async with Bedrock(Verbatim(body, content_type=EVENTS)) as server:
        with pytest.raises(error) as caught:
            await server.model(max_retries=0).complete(ask())
    assert (caught.value.message, caught.value.retryable) == (message, retryable)


@pytest.mark.parametrize("fault", ["length", "payload", "cut"])
async def test_a_damaged_stream_gives_no_reply(fault):
    body = bytearray(b"".join(frames([call("t", "add", a=1)], "tool_use")))
    if fault == "cut":
        del body[body.index(b"stopReason") :]
    else:
        body[1 if fault == "length" else body.index(b"1}")] ^= 2
    async with Bedrock(Verbatim(bytes(body), content_type=EVENTS)) as server:
        with pytest.raises(ModelError) as caught:
            await server.model(max_retries=0).complete(ask())
    assert caught.value.retryable


@pytest.mark.parametrize("name", [CLAUDE, NOVA, LLAMA])
def test_an_awkward_history_is_made_valid(name):
    report = File(b"%PDF", name="Q3  réport (v2).pdf")
    calls = (Text(" "), ToolCall("a/1", "$READ", {}), ToolCall("b", "add", None))
    results = (
        ToolResult("a/1", "$READ", (report, Image(b"png"))),
        ToolResult("b", "add", (Text(""),), is_error=True),
    )
    history = [Message("assistant", "Welcome."), Message("user", (report, report))]
    history += [Message("assistant", calls), Message("tool", results), Message("user", (report,))]
    body = body_for(name, ask(*history, system=" "), cache=True)
    assert str(body).count("'format': 'pdf'") == 4
    assert ("cachePoint" in str(body)) == (name == CLAUDE)


def test_only_some_models_take_an_image_in_a_result_or_text_beside_one():
    result = ToolResult("a", "add", (Image(b"x", "image/jpeg"),))
    history = (HELLO, Message("assistant", (ToolCall("a", "add", {}),)), Message("tool", (result,)))
    request = ask(*history, HELLO, tools=(ADD, ToolSpec("bare", "", {"type": "object"})))
    assert [len(body_for(name, request)["messages"]) for name in (CLAUDE, NOVA, LLAMA)] == [3, 3, 5]


async def test_each_request_extends_the_one_before():
    history, memo = [Message("user", (File(b"%PDF"),))], {}
    async with Bedrock([call("t", "add")], "Done.") as server:
        reply = await server.model().complete(ask(*history, tools=(ADD,), memo=memo))
        history += [said(reply), results_of(reply), *history]
        await server.model().complete(ask(*history, tools=(ADD,), memo=memo))
    (_, first), (_, second) = server.requests
    assert second["messages"][:1] == first["messages"]
    assert second["messages"] == body_for(CLAUDE, ask(*history, tools=(ADD,)))["messages"]


@pytest.mark.parametrize(
    "message",
    [
        "This model doesn't support the video content block that you provided.",
        "This model doesn't support the s3Uri field. Remove s3Uri and try again.",
        "This model doesn't support documents.",
    ],
)
async def test_media_that_a_model_refuses_are_named_as_the_cause(message):
    async with Bedrock(Verbatim(f'{{"message": "{message}"}}', 400)) as server:
        with pytest.raises(MediaRefused):
            await server.model().complete(ask(Message("user", (File(url="s3://b/a.pdf"),))))


async def test_a_url_that_bedrock_cannot_fetch_does_not_end_a_conversation():
    async with Bedrock("I see none.") as server:
        result = await Agent(server.model()).run(["Look.", Image(url="https://a.example/a.png")])
    assert result.text == "I see none."


def test_settings_reach_the_fields_that_each_model_has():
    options = {"top_k": 5, "serviceTier": {"type": "flex"}}
    old = "anthropic.claude-sonnet-4-5-20250929-v1:0"
    body = body_for(old, ask(), thinking="on", max_tokens=4000, temperature=0.5, options=options)
    own = {"thinking": {"type": "enabled", "budget_tokens": 2000}, "top_k": 5}
    assert (body["additionalModelRequestFields"], body["serviceTier"]["type"]) == (own, "flex")
    assert body["inferenceConfig"] == {"maxTokens": 4000}
    body = body_for("openai.gpt-oss-120b-1:0", ask(), thinking="off", temperature=1.5)
    assert body["additionalModelRequestFields"] == {"reasoning_effort": "low"}
    assert body["inferenceConfig"] == {"temperature": 1.0}
    forced = ask(tools=(ADD,), forced_tool="add")
    assert body_for(NOVA, forced)["toolConfig"]["toolChoice"] == {"tool": {"name": "add"}}
    assert "toolChoice" not in body_for(LLAMA, forced)["toolConfig"]
    with pytest.raises(ConfigError, match="web_search"):
        body_for(CLAUDE, ask(settings=Settings(web_search=True)))


@pytest.mark.parametrize("field", ["cachePoint", "outputConfig"])
async def test_a_field_that_treadle_chose_and_a_model_refuses_is_left_out(field):
    refusal = Verbatim(f'{{"message": "This model does not support the {field} field."}}', 400)
    async with Bedrock(refusal, "{}") as server:
        schema = {"type": "object", "properties": {}}
        await server.model(cache=True).complete(ask(output_schema=schema))
    assert [field in str(body) for _, body in server.requests] == [True, False]
