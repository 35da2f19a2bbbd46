"""A request that is refused for something that Treadle chose is changed, and sent again."""

import asyncio
import json

import jsonschema_rs
import pytest

from tests.models.conversations import ADD, ask, chat_stream, fragment, read
from tests.support.server import Call, Fail, Server, Think, Verbatim
from treadle import Agent, ConfigError, Image, Message, Model, ModelError, Text, ToolSpec
from treadle.models import Request
from treadle.models.http.sign_in import AzureAuth
from treadle.types import File, ToolCall

CLOSED = ToolSpec("add", "Add.", ADD.parameters | {"required": ["a", "b"]})
USE_RESPONSES = (
    "Function tools with reasoning_effort are not supported for gpt-5.6-terra in "
    "/v1/chat/completions. To use function tools, use /v1/responses or set reasoning_effort to "
    "'none'."
)


def refusing(*faults):
    """A server that refuses a body which has the first of a pair, with the second."""

    def answer(seen):
        sent = json.dumps(seen.body) + seen.url
        return next((Fail(400, words) for fault, words in faults if fault in sent), "Hi")

    return Server(default=answer)


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("azure:support", '"include"', "Encrypted content is not supported with this model."),
        ("azure:support", "developer", "'input[0].role' does not support 'developer'."),
        ("azure:support", '"strict": true', "Invalid schema for function 'add'."),
        ("vllm:m", "stream_options", "Extra inputs are not permitted: stream_options"),
        ("vllm:m", '"max_tokens"', "'max_tokens' is unsupported. Use 'max_completion_tokens'."),
        ("groq:m", "max_completion_tokens", "Unknown field max_completion_tokens"),
        ("mistral:m", "prompt_cache_key", "prompt_cache_key: Extra inputs are not permitted"),
        ("anthropic:", "eager_input", "tools.0.custom.eager_input_streaming: Extra inputs"),
        ("gpt-5.6-terra", "/chat/completions", USE_RESPONSES),
    ],
)
async def test_what_was_refused_is_changed_once_for_the_endpoint(name, fault, words):
    request = ask(system="Be brief.", tools=(CLOSED,))
    async with refusing((fault, words)) as server:
        model = Model(name, base_url=server.url, api_key="k", max_tokens=50, cache=True)
        for _ in range(3):
            assert (await model.complete(request)).text == "Hi"
    assert len(server.requests) == 4
    assert server.requests[-1].tools == ["add"] and 50 in server.requests[-1].body.values()


async def test_requests_that_are_refused_together_and_for_two_reasons_all_get_through():
    faults = (
        ("stream_options", "No stream_options."),
        ('"max_tokens', "Use 'max_completion_tokens'"),
    )
    async with refusing(*faults) as server:
        model = server.model(max_tokens=9)
        replies = await asyncio.gather(*(model.complete(ask()) for _ in range(8)))
    assert {reply.text for reply in replies} == {"Hi"}


async def test_an_azure_deployment_that_needs_responses_moves_to_the_address_that_has_it():
    async with refusing(("/chat/", USE_RESPONSES)) as server:
        url = server.url.replace("/v1", "/openai/deployments/desk?api-version=2025-01-01")
        await Model("azure:gpt-6-luna", base_url=url, api_key="k").complete(ask(tools=(ADD,)))
    moved = server.requests[-1]
    assert (moved.url, moved.body["model"]) == ("/openai/v1/responses", "desk")


@pytest.mark.parametrize(
    ("options", "fault", "words"),
    [
        ({"options": {"stream_options": {"include_usage": True}}}, "stream_o", "No stream_options"),
        ({"temperature": 0.3}, "temperature", "temperature is not supported while reasoning."),
        ({"protocol": "openai-chat"}, "/chat/", USE_RESPONSES),
        ({"seed": 7}, "/chat/", USE_RESPONSES),
        ({"thinking": "high"}, "reasoning_effort", "Unsupported parameter: 'reasoning_effort'."),
    ],
)
async def test_what_the_user_set_is_never_dropped(options, fault, words):
    async with refusing((fault, words)) as server:
        model = Model("m", base_url=server.url, **options)
        before = model.prepare(ask())
        with pytest.raises(ModelError) as raised:
            await model.complete(ask())
    assert raised.value.message == words and len(server.requests) <= 4
    assert model.prepare(ask()) == before  # A change that did not help is not kept.


async def test_a_host_without_responses_fails_with_the_first_refusal():
    async with Server(Fail(400, USE_RESPONSES), Fail(404, "Not found.")) as server:
        with pytest.raises(ModelError, match="Function tools"):
            await Model("m", base_url=server.url).complete(ask())


@pytest.mark.parametrize(
    ("level", "takes", "words", "sent"),
    [
        ("xhigh", "high max", "No effort level 'xhigh'. Supported levels: high, low, max.", "max"),
        ("off", "high", "'none' is not supported. Supported values are: 'high'.", "high"),
        ("off", "low high", "Reasoning is mandatory for this endpoint.", "low"),
        ("off", "", "Unsupported parameter: 'reasoning_effort'.", None),
        ("max", "high", "Invalid reasoning_effort.", "high"),
    ],
)
async def test_a_thinking_level_that_is_refused_becomes_the_nearest(level, takes, words, sent):
    def answer(seen):
        is_taken = seen.body.get("reasoning_effort") in (None, *takes.split())
        return "Hi" if is_taken else Fail(400, words)

    async with Server(default=answer) as server:
        model = server.model(thinking=level)
        await model.complete(ask())
    assert model.prepare(ask()).body.get("reasoning_effort") == sent


@pytest.mark.parametrize(
    ("name", "level", "sent"),
    [
        ("gpt-5.2", "minimal", '"low"'),
        ("gpt-5.1", "max", '"high"'),
        ("gpt-5.4-pro", "off", '"medium"'),
        ("gpt-5-pro", "low", '"high"'),
        ("gemini:gemma-4-26b-a4b-it", "off", '"MINIMAL"'),
        ("openai/o4-mini", "off", '"low"'),
    ],
)
def test_a_level_that_a_model_is_known_to_lack_is_not_sent(name, level, sent):
    assert sent in json.dumps(Model(name, thinking=level).prepare(ask()).body)


async def test_reasoning_that_no_longer_holds_is_left_out_and_the_log_remembers(tmp_path):
    refusal = Fail(400, "messages.1.content.0: Invalid `signature` in `thinking` block.")
    async with Server([Think("Hm."), "A"], refusal, [Think("So."), "B"], "C") as server:
        for _ in range(3):
            async with Agent(server.model("anthropic"), store=tmp_path / "s.db") as agent:
                await agent.run("Go on.", session="a")
    assert [seen.signatures for seen in server.requests] == [0, 1, 0, 1]


@pytest.mark.parametrize("change", [{"web_search": True}, {"options": {"system": "Be terse."}}])
async def test_a_setting_that_changes_the_prefix_ends_old_reasoning(change, tmp_path):
    async with Server([Think("Hm."), "A"], "B") as server:
        for options in ({}, change):
            async with Agent(
                server.model("anthropic", **options), store=tmp_path / "s.db"
            ) as agent:
                await agent.run("Go on.", session="a")
    assert server.requests[1].signatures == 0 and not server.refused


@pytest.mark.parametrize(
    "words",
    [
        "At most 3 image(s) may be provided.",
        "request contains 9 images, exceeding the maximum of 3 allowed per request",
        "Too much media: 0 document pages + 9 images > 3",
        "Too many images in request. Max is 3.",
        "Image count 9 exceeds limit 3 per request.",
        "Exceeded maximum number of images (3) allowed in the request.",
    ],
)
async def test_of_too_many_images_the_oldest_go_and_the_caller_is_told(words):
    def answer(seen):
        return Fail(400, words) if seen.media > 3 else "Seen."

    pages = [Image(b"page %d" % number) for number in range(9)]
    async with Server(default=answer) as server, Agent(server.model()) as agent:
        result = await agent.run([Text("Read these."), *pages])
    kinds = [part["type"] for part in server.requests[-1].body["messages"][-1]["content"]]
    assert kinds == ["text"] * 7 + ["image_url"] * 3
    assert result.left_out == tuple(pages[:6])


async def test_the_caller_is_told_of_a_message_that_was_clipped():
    text = "A long report. " * 4000
    async with Server(default="Read.", window=4000) as server, Agent(server.model()) as agent:
        assert (await agent.run(text)).left_out == (Text(text),)
        assert (await agent.run("Thanks.")).left_out == ()


def schema_sent(name, schema):
    (tool,) = Model(name).prepare(ask(tools=(ToolSpec("f", "F.", schema),))).body["tools"]
    return tool


def test_a_schema_of_an_older_draft_is_sent_in_todays():
    size = {"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True}
    pair = {"type": "array", "items": [size, {"$ref": "#/properties/pair/items/0"}]}
    sent = schema_sent("anthropic:", {"type": "object", "properties": {"pair": pair}})
    validator = jsonschema_rs.Draft202012Validator(sent["input_schema"])
    assert [validator.is_valid({"pair": it}) for it in ([1, 2], [0, 2], [1, 0])] == [1, 0, 0]


@pytest.mark.parametrize("name", ["anthropic:", "openai:"])
def test_a_tool_is_strict_only_if_no_field_is_optional(name):
    assert schema_sent(name, CLOSED.parameters)["strict"]
    for field in ({"type": "array", "items": {"type": "string"}}, {"type": "object"}):
        loose = CLOSED.parameters | {"properties": ADD.parameters["properties"] | {"tags": field}}
        assert not schema_sent(name, loose).get("strict")


@pytest.mark.parametrize("name", ["anthropic:", "claude-opus-5-6"])
async def test_property_names_that_claude_refuses_are_mapped_there_and_back(name):
    inner = {"type": "object", "properties": {"größe": {"type": "integer"}}, "required": ["größe"]}
    schema = {"type": "object", "properties": {"$top": {"type": "array", "items": inner}}}

    def answer(seen):
        (tool,) = seen.body["tools"]
        sent = tool.get("input_schema") or tool["function"]["parameters"]
        ((outer, field),) = sent["properties"].items()
        if outer == "$top":
            return Fail(400, "tools.0.input_schema.properties: Property keys should match pattern")
        assert field["items"]["required"][0].isascii() and "$top" in field["description"]
        return Call("f", {outer: [{field["items"]["required"][0]: 3}]})

    async with Server(default=answer) as server:
        model = Model(name, base_url=server.url, api_key="k")
        reply = await model.complete(ask(tools=(ToolSpec("f", "F.", schema),)))
    assert reply.tool_calls[0].arguments == {"$top": [{"größe": 3}]}


def test_a_nullable_choice_in_an_output_is_a_union():
    field = {"type": ["integer", "null"], "enum": [1, 2, None]}
    schema = {"type": "object", "properties": {"n": field}, "required": ["n"]}
    sent = Model("anthropic:").prepare(ask(output_schema=schema)).body["output_config"]["format"]
    forms = [{"type": "integer", "enum": [1, 2]}, {"type": "null", "enum": [None]}]
    assert sent["schema"]["properties"]["n"] == {"anyOf": forms}


def test_gemini_is_held_to_an_output_type_only_when_no_tool_is_forced():
    for forced in ("add", None):
        request = ask(tools=(ADD,), forced_tool=forced, output_schema=CLOSED.parameters)
        assert bool(Model("gemini:").prepare(request).body["generationConfig"]) is not bool(forced)


def test_a_tool_named_as_claudes_own_search_is_an_error():
    request = ask(tools=(ToolSpec("web_search", "Look.", ADD.parameters),))
    with pytest.raises(ConfigError, match="rename"):
        Model("anthropic:", web_search=True).prepare(request)


def test_mistral_gets_a_document_by_url_and_one_cache_key_for_a_conversation():
    model, first = Model("mistral:", cache=True), Message("user", (File(b"%PDF"),))
    longer = ask(first, Message("assistant", "Read."), Message("user", "And?"))
    one, two, other = (model.prepare(each).body for each in (ask(first), longer, ask()))
    url = "data:application/pdf;base64,JVBERg=="
    assert one["messages"][0]["content"] == [{"type": "document_url", "document_url": url}]
    assert one["prompt_cache_key"] == two["prompt_cache_key"] != other["prompt_cache_key"]


@pytest.mark.parametrize(
    ("pieces", "reasoning", "text"),
    [
        (["Add them.\n</th", "ink>\nSix."], "Add them.\n", "Six."),
        (["Close it with </think> there."], "", "Close it with </think> there."),
        (["Write:\n```\n</think>\n```"], "", "Write:\n```\n</think>\n```"),
        (["Pay ", 0, ".", 75, " if ", True], "", "Pay 0.75 if true"),
    ],
)
async def test_text_is_read_as_the_model_meant_it(pieces, reasoning, text):
    reply = await read(chat_stream(*({"content": piece} for piece in pieces)))
    assert (reply.reasoning, reply.text) == (reasoning, text)


async def test_a_template_token_after_a_tools_name_and_a_long_header_are_passed_over():
    body = chat_stream(fragment("{}", "add<|channel|>json", index=0))
    async with Server(Verbatim(body, headers={"Set-Cookie": "a=" + "b" * 20_000})) as server:
        reply = await server.model().complete(ask(tools=(ADD,)))
    assert reply.tool_calls[0].name == "add"


async def test_signatures_that_gemini_refuses_are_left_out():
    def answer(seen):
        return Fail(400, "Invalid thought signature.") if seen.signatures else "Fine."

    async with Server([Think("Hm."), "One."], default=answer) as server:
        agent = Agent(server.model("gemini"), store="memory")
        for _ in range(3):
            await agent.run("Go on.", session="s")
    assert [seen.signatures for seen in server.requests] == [0, 1, 0, 0]


@pytest.mark.parametrize(("bad", "good"), [("old", "new"), ("new", "old")])
async def test_a_refused_image_does_not_cost_a_good_one(bad, good):
    def answer(seen):
        is_bad = f"{bad}.png" in json.dumps(seen.body).replace(f"{bad}.png]", "")
        return Fail(400, "Unable to download the image.") if is_bad else "Seen."

    old, new = (Image(url=f"https://example.com/{name}.png") for name in ("old", "new"))
    async with Server("Seen.", default=answer) as server:
        agent = Agent(server.model(), store="memory")
        await agent.run(["Look.", old], session="s")
        result = await agent.run(["And this.", new], session="s")
        asked = len(server.requests)
        await agent.run("Compare them.", session="s")
    assert result.left_out == ((new,) if bad == "new" else ())
    assert (len(server.requests), server.requests[-1].media) == (asked + 1, 1)
    assert f'{good}.png"' in json.dumps(server.requests[-1].body)


def test_past_calls_have_the_property_names_that_their_tools_are_sent_with():
    spec = ToolSpec("find", "Find.", {"type": "object", "properties": {"$filter": {}}})
    call = ToolCall("a", "find", {"$filter": {"free key": 1}})
    history = [Message("user", "Find."), Message("assistant", (call,))]
    body = Model("claude-sonnet-5-6").prepare(Request(messages=history, tools=(spec,))).body
    [name] = body["tools"][0]["input_schema"]["properties"]
    assert name != "$filter"
    assert body["messages"][1]["content"][0]["input"] == {name: {"free key": 1}}


async def test_an_async_azure_credential_is_named_as_the_mistake():
    class Credential:
        async def get_token(self, scope):
            raise AssertionError

    async with Server() as server:
        with pytest.raises(ConfigError, match=r"not from azure\.identity\.aio"):
            await Agent(server.model(auth=AzureAuth(Credential()))).run("Hello")
