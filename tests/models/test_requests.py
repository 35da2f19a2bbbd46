"""What is sent: settings, quirks, media and schemas."""

import collections.abc
import json
import types
import typing

import jsonschema_rs
import pytest
import typing_extensions

from tests.models.conversations import ADD, HELLO, NUMBERS, ask, results_of, said
from tests.support.server import PROTOCOLS, Call, Server, Think, check
from treadle.errors import ConfigError
from treadle.models import Model
from treadle.types import File, Image, Message, Settings, Text, ToolCall, ToolResult, ToolSpec

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)
MODELS = {
    "openai-chat": ("gpt-4.1", "openai"),
    "openai-responses": ("gpt-6.2-sol", "openai"),
    "anthropic": ("claude-haiku-4-5", "anthropic"),
    "gemini": ("gemini-4-neon", "gemini"),
}
OUTPUT = {"type": "object", "properties": NUMBERS, "required": ["a", "b"]}


def body_of(name, request=None, **options):
    return Model(name, **options).prepare(request or ask()).body


def fits(value, kind):
    """Whether `value` is of an SDK's type. Unlike pydantic, this refuses unknown keys."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is typing.Literal:
        return value in arguments
    if typing_extensions.is_typeddict(kind):
        fields = typing.get_type_hints(kind, include_extras=True)
        required = {key for key, f in fields.items() if typing.get_origin(f) is typing.Required}
        has_keys = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return has_keys and all(fits(item, fields[key]) for key, item in value.items())
    if origin in (dict, collections.abc.Mapping):
        return isinstance(value, dict) and all(fits(each, arguments[1]) for each in value.values())
    if origin:
        return isinstance(value, list) and all(fits(each, arguments[0]) for each in value)
    return isinstance(value, int | float if kind is float else kind)


def fits_sdk(protocol, body):
    if protocol == "gemini":
        from google.genai import types as sdk

        kinds = {"contents": sdk.Content, "systemInstruction": sdk.Content, "tools": sdk.Tool}
        kinds |= {"toolConfig": sdk.ToolConfig, "generationConfig": sdk.GenerationConfig}
        try:
            for key, value in body.items():
                for each in value if isinstance(value, list) else [value]:
                    kinds[key].model_validate_json(json.dumps(each))
        except (KeyError, ValueError):
            return False
        return True
    from anthropic.types.message_create_params import MessageCreateParamsStreaming as Messages
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    kinds = {"openai-chat": Chat, "anthropic": Messages}
    return fits(body, kinds.get(protocol, ResponseCreateParamsStreaming))


@every_protocol
@pytest.mark.parametrize("thinking", [None, "off", "on", "high"])
async def test_bodies_fit_the_official_request_types(protocol, thinking):
    name, provider = MODELS[protocol]
    media = (Image(b"png"), Image(url="https://a.test/a.png"), File(b"%PDF", name="a.pdf"))
    step = ["Looking.", Call("add", {"a": 1}), Call("add")]
    async with Server(step if protocol == "openai-chat" else [Think("Hm."), *step]) as server:
        model = server.model(protocol, name, provider=provider, api_key="k", thinking=thinking)
        reply = await model.complete(ask())
    first, second = reply.tool_calls
    results = (
        ToolResult(first.id, "add", (Text("A"), *media)),
        ToolResult(second.id, "add", (), True),
    )
    history = [Message("user", (Text("See."), *media)), said(reply), Message("tool", results)]
    history += [Message("assistant", "Another model's words."), HELLO]
    settings = Settings(
        temperature=0.5,
        top_p=0.9,
        max_tokens=4000,
        stop=("END",),
        seed=1,
        web_search=True,
        cache=True,
    )
    fields = {"tools": (ADD,), "forced_tool": "add", "output_schema": OUTPUT, "settings": settings}
    body = model.prepare(ask(*history, system="Be brief.", **fields)).body
    assert fits_sdk(protocol, body)
    assert not fits_sdk(protocol, body | {"tools": [{"unknown": 1}]})


@every_protocol
def test_media_from_users_and_tools_reach_the_model(protocol):
    name, _ = MODELS[protocol]
    media = (Image(b"png"), File(b"%PDF"), File(b"\xef\xbb\xbfa,b", "text/csv"))
    call = Message("assistant", (ToolCall("c", "add", {}),))
    history = ask(Message("user", media), call, Message("tool", (ToolResult("c", "add", media),)))
    seen = check(protocol, body_of(name, history, protocol=protocol))
    assert seen.media == 4
    assert "\na,b" in seen.results[0]


def test_only_what_was_set_is_sent():
    assert body_of("deepseek-flash", stream=False).keys() == {"model", "messages"}
    assert body_of("gemini-4-neon").keys() == {"contents"}
    assert body_of("claude-opus-5-6").keys() == {"model", "messages", "max_tokens", "stream"}


def in_gemini(**fields):
    return {"generationConfig": {"thinkingConfig": fields}}


@pytest.mark.parametrize(
    ("name", "thinking", "fields"),
    [
        ("qwen-plus", True, {"enable_thinking": True}),
        ("qwen-plus", "Off", {"enable_thinking": False}),
        ("deepseek-flash", False, {"thinking": {"type": "disabled"}}),
        ("deepseek-flash", "medium", {"thinking": {"type": "enabled"}, "reasoning_effort": "high"}),
        ("gpt-6-luna", "low", {"reasoning": {"effort": "low", "summary": "auto"}}),
        ("claude-opus-5-6", "off", {"output_config": {"effort": "low"}}),
        ("claude-opus-5-6", "on", {"thinking": {"type": "adaptive", "display": "summarized"}}),
        ("claude-haiku-4-5", "low", {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ("gemini-4-neon", "minimal", in_gemini(includeThoughts=True, thinkingLevel="LOW")),
        ("gemini-2.5-flash-lite", "off", in_gemini(thinkingBudget=0)),
        ("openai/gpt-6.1-sol", "max", {"reasoning": {"enabled": True, "effort": "xhigh"}}),
        ("kimi-k3", "off", {"reasoning_effort": "low"}),
        ("kimi-k2.6", "off", {"thinking": {"type": "disabled"}}),
        ("glm-5.4", "on", {"thinking": {"type": "enabled", "clear_thinking": False}}),
        ("ollama:qwen3:8b", "off", {"reasoning_effort": "none"}),
        ("vllm:qwen3", "on", {"chat_template_kwargs": {"enable_thinking": True}}),
    ],
)
def test_thinking_is_put_in_each_providers_terms(name, thinking, fields):
    assert body_of(name, thinking=thinking) == body_of(name) | fields


@pytest.mark.parametrize(
    ("name", "protocol"), [("claude-haiku-4-5", "anthropic"), ("gemini-2.5-flash", "gemini")]
)
def test_a_model_behind_a_gateway_thinks_in_its_own_terms(name, protocol):
    request, options = ask(tools=(ADD,), forced_tool="add"), {"thinking": "low", "max_tokens": 9000}
    relayed = body_of(name, request, protocol=protocol, base_url="https://a.test/v1", **options)
    direct = body_of(name, request, **options)
    assert relayed | {"tools": None} == direct | {"tools": None}


def test_a_thinking_budget_stays_below_the_users_cap():
    body = body_of("claude-haiku-4-5", thinking="high", max_tokens=3000)
    assert (body["max_tokens"], body["thinking"]["budget_tokens"]) == (3000, 1500)


def test_caps_and_temperatures_follow_each_models_rules():
    settings = {"temperature": 1.5, "max_tokens": 9}
    chat = body_of("gpt-6-luna", protocol="openai-chat", **settings)
    assert (chat["max_completion_tokens"], chat.keys() & {"max_tokens", "temperature"}) == (
        9,
        set(),
    )
    assert body_of("gpt-6-luna", thinking="off", **settings)["temperature"] == 1.5
    assert "temperature" not in body_of("claude-sonnet-5-6", **settings)
    assert body_of("glm-5.4", **settings)["temperature"] == 1
    assert body_of("deepseek-flash", **settings)["max_tokens"] == 9


def test_a_tool_is_forced_where_it_can_be_and_otherwise_asked_for():
    request = ask(tools=(ADD,), forced_tool="add")
    assert check("openai-chat", body_of("deepseek-flash", request, thinking="off")).forced_tool
    thinking = check("openai-chat", body_of("deepseek-flash", request))
    assert (thinking.forced_tool, "add" in thinking.last) == (None, True)


def test_a_requests_settings_override_the_models_and_raw_options_come_last():
    options = {"generationConfig": {"topK": 3}, "tools": [{"urlContext": {}}]}
    request = ask(tools=(ADD,), settings=Settings(seed=2, options=options))
    body = body_of("gemini-4-neon", request, seed=1, temperature=0)
    assert body["generationConfig"] == {"temperature": 0, "seed": 2, "topK": 3}
    assert [next(iter(tool)) for tool in body["tools"]] == ["functionDeclarations", "urlContext"]
    assert "stream_options" not in body_of("qwen-plus", options={"stream_options": None})


def test_caching_is_marked_only_where_a_provider_needs_it():
    request = ask(system="Rules.", settings=Settings(cache=True))
    for name, marks in {
        "claude-opus-5-6": 2,
        "anthropic/claude-sonnet-5.6": 2,
        "glm-5.4": 0,
    }.items():
        assert json.dumps(body_of(name, request)).count("cache_control") == marks
        assert "cache_control" not in json.dumps(body_of(name))


@pytest.mark.parametrize("name", ["claude-opus-5-6", "anthropic/claude-opus-5.6"])
def test_every_cache_mark_has_the_lifetime_that_was_asked_for(name):
    options = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    sent = json.dumps(body_of(name, ask(system="Be brief."), cache=True, options=options))
    assert sent.count('"ttl": "1h"') == sent.count("cache_control") > 1


def test_web_search_that_a_provider_lacks_is_an_error():
    with pytest.raises(ConfigError, match="web_search does not work with deepseek"):
        body_of("deepseek-flash", web_search=True)


@pytest.mark.parametrize(
    ("name", "tools", "schema", "is_native", "is_in_words"),
    [
        ("gpt-6-luna", (ADD,), OUTPUT, True, False),
        ("gpt-6-luna", (), {"type": "array"}, False, True),
        ("claude-opus-5-6", (ADD,), OUTPUT, True, False),
        ("claude-opus-5-6", (), OUTPUT | {"additionalProperties": {"type": "string"}}, False, True),
        ("gemini-4-neon", (ADD,), OUTPUT, True, False),
        ("gemini-2.5-flash", (ADD,), OUTPUT, False, True),
        ("deepseek-flash", (), OUTPUT, False, True),
        ("vllm:m", (ADD,), OUTPUT, False, True),
        ("llamacpp:m", (), {"type": "array"}, True, True),
    ],
)
def test_an_output_schema_is_native_where_that_works(name, tools, schema, is_native, is_in_words):
    model = Model(name)
    body = model.prepare(ask(tools=tools, output_schema=schema)).body
    assert ("json_schema" in str(body) or "responseJsonSchema" in str(body)) == is_native
    assert ("JSON" in check(model.ref.protocol, body).system) == is_in_words


def test_strict_output_is_asked_for_only_where_the_schema_allows_it():
    def sent(**properties):
        schema = {"$ref": "#/$defs/O", "$defs": {"O": {"type": "object", "properties": properties}}}
        return body_of("gpt-6-luna", ask(output_schema=schema))["text"]["format"]

    closed = sent(size={"enum": ["S", "L"], "default": "S"})
    assert closed["strict"]
    size = {"enum": ["S", "L"], "type": "string", "description": 'Default: "S".'}
    assert closed["schema"]["properties"] == {"size": size}
    assert (closed["schema"]["required"], closed["schema"]["additionalProperties"]) == (
        ["size"],
        False,
    )
    assert sent(note={"anyOf": [{"type": "string"}, {"type": "null"}]})["strict"]
    assert not sent(note={"type": "string"})["strict"]  # The model would have to make one up.
    assert not sent(tags={"type": "object", "default": {}})["strict"]
    assert not sent(child={"$ref": "#/$defs/O", "default": None})["strict"]


@every_protocol
async def test_odd_tool_names_are_mapped_there_and_back(protocol):
    names = ["files.read", "files/read", "files_read", "3d", "x" * 80, "x" * 81, "天气"]
    tools = tuple(ToolSpec(name, "", {}) for name in names)
    async with Server(lambda seen: [Call(name) for name in seen.tools], "Done.") as server:
        model = server.model(protocol)
        reply = await model.complete(ask(tools=tools, forced_tool="3d"))
        await model.complete(ask(HELLO, said(reply), results_of(reply), tools=tools))
    assert [call.name for call in reply.tool_calls] == names
    after = server.requests[1]
    assert [name for kind, name in after.turns if kind == "call"] == after.tools


def variant(kind, **fields):
    properties = {"kind": {"const": kind}, **fields}
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/definitions/T"}}},
}
SCHEMAS = {
    "root anyOf": (
        {"anyOf": [variant("a", n={"type": "integer"}), {"$ref": "#/$defs/B"}]}
        | {"$defs": {"B": variant("b", n={"type": "string"}, m={})}},
        [{"kind": "a", "n": 1}, {"kind": "b", "n": "x", "m": 0}],
        {"kind": "c", "n": 1},
    ),
    "root allOf": (
        {
            "allOf": [
                OUTPUT | {"required": ["a"]},
                {"properties": {"c": {"type": "string"}}, "required": ["c"]},
            ]
        },
        [{"a": 1, "c": ""}],
        {"a": 1},
    ),
    "cyclic": (
        {"$ref": "#/definitions/T", "definitions": {"T": TREE}},
        [{"kids": [{"kids": [{}]}]}],
        {"kids": [{"kids": [1]}]},
    ),
    "a reference to the root and to a sibling": (
        {
            "properties": {
                "a": {"type": "integer"},
                "b": {"$ref": "#/properties/a"},
                "c": {"$ref": "#"},
            }
        },
        [{"b": 1, "c": {"c": {"b": 2}}}],
        {"c": {"b": "x"}},
    ),
    "free dictionary": (
        {"type": "object", "additionalProperties": {"type": "integer"}},
        [{"any": 1}],
        {"any": "x"},
    ),
    "remote, and keywords as names": (
        {"properties": {"a": {"$ref": "https://a.test/a"}, "definitions": {"type": "string"}}},
        [{"a": [1], "definitions": ""}],
        {"definitions": 1},
    ),
}


@pytest.mark.parametrize("name", ["claude-opus-5-6", "kimi-k3"])
@pytest.mark.parametrize("kind", SCHEMAS)
def test_a_schema_is_adapted_without_narrowing_it(kind, name):
    schema, valid, invalid = SCHEMAS[kind]
    before = json.dumps(schema)
    body = body_of(name, ask(tools=(ToolSpec("f", "", schema),)), protocol="anthropic")
    check("anthropic", body)
    sent = jsonschema_rs.validator_for(body["tools"][0]["input_schema"], offline=True)
    assert all(map(sent.is_valid, valid))
    assert not sent.is_valid(invalid)
    assert json.dumps(schema) == before


def test_kimi_is_told_each_type_where_it_looks_for_it():
    text = {"type": "string"}
    fields = {
        "choice": {"enum": ["a"]},
        "either": text | {"anyOf": [{"minLength": 2}, {"const": ""}]},
        "named": text | {"$ref": "#/$defs/T", "description": "A text."},
        "pair": {"type": "array", "items": [text, text]},
        "anything": {},
    }
    tool = ToolSpec("f", "", {"properties": fields, "$defs": {"T": text}})
    sent = body_of("kimi-k3", ask(tools=(tool,)))["tools"][0]["function"]["parameters"]
    kinds = ("string", "number", "boolean", "array", "object", "null")
    assert sent["properties"] == {
        "choice": text | {"enum": ["a"]},
        "either": {"anyOf": [text | {"minLength": 2}, text | {"const": ""}]},
        "named": {"$ref": "#/$defs/T", "description": "A text."},
        "pair": {"type": "array", "prefixItems": [text, text]},
        "anything": {"anyOf": [{"type": kind} for kind in kinds]},
    }
