"""Naming a model, its key, presets, adapters and prices."""

import asyncio
from pathlib import Path

import pytest

from tests.models.conversations import ADD, ask
from tests.support.server import Answer, Server
from treadle.errors import ConfigError, ModelError
from treadle.models import (
    Model,
    ModelAdapter,
    Provider,
    Quirks,
    ScriptedModel,
    as_model,
    known_models,
    register_model,
    register_preset,
    register_protocol,
    register_provider,
)
from treadle.models.adapter import intercept
from treadle.models.presets import presets_path
from treadle.models.protocols.openai_chat import OpenAIChat
from treadle.types import (
    ArgumentsDelta,
    BlockStart,
    Pricing,
    ReasoningDelta,
    Reply,
    Text,
    TextDelta,
    ToolCall,
    Usage,
)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("gpt-6.2-sol", "https://api.openai.com/v1/responses"),
        ("claude-sonnet-5-6", "https://api.anthropic.com/v1/messages"),
        ("MiniMax-M4", "https://api.minimax.io/v1/chat/completions"),
        ("qwen/qwen3.8-max:free", "https://openrouter.ai/api/v1/chat/completions"),
        ("groq:openai/gpt-oss-120b", "https://api.groq.com/openai/v1/chat/completions"),
        ("ollama:qwen3:8b", "http://localhost:11434/v1/chat/completions"),
        ("azure:mine", "https://shop.openai.azure.com/openai/v1/responses"),
        (
            "Google:gemini-4-neon",
            "https://generativelanguage.googleapis.com/v1beta/models/"
            "gemini-4-neon:streamGenerateContent?alt=sse",
        ),
    ],
)
def test_a_name_selects_its_provider(name, url, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://shop.openai.azure.com/")
    model = Model(name)
    assert model.prepare(ask()).url == url
    assert Model.from_ref(model.ref).prepare(ask()) == model.prepare(ask())


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://API.moonshot.cn/v1/", "kimi"),
        ("https://api.anthropic.com/v1", "anthropic"),
        ("http://api.anthropic.com/v1", ""),
        ("https://api.anthropic.com.example/v1", ""),
        ("http://localhost:8000/v1", ""),
    ],
)
def test_a_known_host_selects_its_provider_whatever_the_name(url, provider):
    assert Model("gpt-6-luna", base_url=url).ref.provider == provider


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("antropic:claude", {}, "Did you mean 'anthropic'"),
        ("mystery", {}, "PROVIDER:mystery"),
        ("m", {"provider": "deepsek"}, "Did you mean 'deepseek'"),
        ("glm-5.4", {"protocol": "openai"}, "Unknown protocol"),
        ("glm-5.4", {"temprature": 1}, "Did you mean 'temperature'"),
        ("glm-5.4", {"thinking": "hihg"}, "Did you mean 'high'"),
        ("glm-5.4", {"max_retries": -1}, "max_retries"),
        ("m", {"base_url": "localhost:8000"}, "not an address"),
        ("m", {"base_url": "https://me:pw@a.test"}, "password"),
        (42, {}, "a name or a ModelAdapter"),
    ],
)
def test_a_mistake_is_named_when_the_model_is_built(name, options, message):
    with pytest.raises(ConfigError, match=message):
        Model(name, **options)


async def test_a_missing_key_names_its_variable_at_the_first_request(monkeypatch):
    async with Server("Hi", key="sk-12345") as server:
        model = Model("m", provider="deepseek", base_url=server.url)
        with pytest.raises(ConfigError, match="DEEPSEEK_API_KEY"):
            await model.complete(ask())
        monkeypatch.setenv("DEEPSEEK_API_KEY", "wrong")
        with pytest.raises(ModelError, match=r"401 \(check DEEPSEEK_API_KEY"):
            await model.complete(ask())
        monkeypatch.setenv("DEEPSEEK_API_KEY", " sk-12345\r\n")
        assert (await model.complete(ask())).text == "Hi"


@pytest.mark.parametrize(
    ("provider", "header", "value"),
    [
        ("anthropic", "Authorization", "Bearer k"),
        ("gemini", "x-goog-api-key", "k"),
        ("azure", "api-key", "k"),
    ],
)
async def test_a_key_goes_in_its_providers_header(provider, header, value):
    async with Server("Hi") as server:
        model = Model("m", provider=provider, base_url=f"{server.url}?v=1", api_key="k")
        await model.complete(ask())
    assert server.requests[0].headers[header] == value
    assert server.requests[0].url.endswith("v=1")


async def test_no_key_is_carried_to_another_host(monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-secret")
    undo = register_preset("work", "deepseek-flash", api_key="sk-secret")
    async with Server(default="Hi") as server:
        given = Model("deepseek-flash", api_key="sk-secret", headers={"X-Token": "sk-secret"})
        for model in (
            Model("deepseek-flash", base_url=server.url),
            Model("work", base_url=server.url),
            given.replace(base_url=server.url),
            Model("deepseek:deepseek-flash").replace(base_url=server.url),
            Model.from_ref(Model("m", provider="deepseek", base_url=server.url).ref),
        ):
            await model.complete(ask())
    undo()
    assert ["sk-secret" in str(seen.headers) for seen in server.requests] == [False] * 5


def test_the_default_model_is_the_named_one_then_a_keyed_one_then_the_embedded_one(monkeypatch):
    embedded = as_model(None)
    assert (embedded.ref.provider, embedded.strategy, embedded.has_price) == (
        "local",
        "constrained",
        True,
    )
    monkeypatch.setattr("treadle.models.model.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="TREADLE_MODEL"):
        as_model(None)
    monkeypatch.setenv("GEMINI_API_KEY", "k")
    assert as_model(None).ref.provider == "gemini"
    monkeypatch.setenv("TREADLE_MODEL", "glm-5.4")
    assert as_model(None).name == "glm-5.4"


def test_a_model_with_no_native_tools_gets_a_text_strategy():
    assert Model("vllm:m").strategy == "native"
    assert Model("vllm:m", native_tools=False).strategy == "constrained"
    model = Model("deepseek-flash", native_tools=False)
    assert (model.strategy, "tools" in model.prepare(ask(tools=(ADD,))).body) == ("xml", False)


def write_presets(text):
    path = Path(presets_path())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


async def test_a_preset_in_the_file_sets_everything_and_is_listed(monkeypatch):
    monkeypatch.setenv("WORK_KEY", "sk-12345")
    async with Server("Hi", key="sk-12345") as server:
        write_presets(
            f'\ufeff[gpt-work]\r\nmodel = "big"\r\nbase_url = "{server.url}"\r\n'
            'thinking = "low"\r\n'
            'api_key_env = "WORK_KEY"\r\nheaders = { X-Team = "desk" }\r\n'
            "pricing = { input = 1, output = 2 }\r\n"
        )
        reply = await Model("gpt-work", thinking="high").complete(ask())
    (seen,) = server.requests
    assert (seen.body["model"], seen.body["reasoning_effort"]) == ("big", "high")
    assert (seen.headers["X-Team"], reply.pricing) == ("desk", Pricing(1, 2))
    listed = {known.name: known.key_set for known in known_models()}
    assert (listed["gpt-work"], listed["openai"]) == (True, False)
    assert "sk-12345" not in repr(known_models())


@pytest.mark.parametrize("text", ["[work", 'model = "m"', "[work]\nthinking = true"])
def test_a_broken_presets_file_is_named(text):
    write_presets(text)
    with pytest.raises(ConfigError, match=r"models\.toml"):
        Model("work")


async def test_a_provider_and_a_protocol_can_be_added_and_taken_away(monkeypatch):
    class Versioned(OpenAIChat):
        def path(self, model, stream):
            return "/2027/chat/completions"

    monkeypatch.setenv("ACME_KEY", "sk-12345")
    async with Server("Hi", key="sk-12345") as server:
        quirks = Quirks(max_tokens_field="cap")
        row = Provider("acme", server.url, ("ACME_KEY",), "versioned", "acme-", quirks=quirks)
        undos = [register_provider(row), register_protocol("versioned", Versioned())]
        await Model("acme-1", max_tokens=5).complete(ask())
    for undo in undos:
        undo()
    assert (server.requests[0].url, server.requests[0].body["cap"]) == (
        "/v1/2027/chat/completions",
        5,
    )
    with pytest.raises(ConfigError):
        Model("acme-1")


async def test_an_adapter_may_yield_pieces_of_any_kind():
    class Mine(ModelAdapter):
        async def stream(self, request):
            for piece in (
                ReasoningDelta("Hm"),
                "A",
                TextDelta("\ud800"),
                BlockStart(9, "call", "f"),
            ):
                yield piece
            yield ArgumentsDelta("{'a': 1}", 9)
            yield ToolCall("", "g", None, "{")
            yield Usage(1000, 0)

    undo = register_model("mine", Mine())
    reply = await Model("mine", pricing=Pricing(2, 0)).complete(ask())
    undo()
    assert (reply.reasoning, reply.text, reply.cost) == ("Hm", "A\ufffd", 0.002)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [
        ("f", {"a": 1}),
        ("g", None),
    ]
    assert all(call.id for call in reply.tool_calls)
    with pytest.raises(ConfigError):
        Model("mine")


async def test_a_scripted_model_plays_each_kind_of_reply_and_keeps_the_requests():
    again = ModelError("Busy.", retryable=True, retry_after=0)
    cut = Reply((Text("Cu"),), finish_reason="length")
    script = ScriptedModel(again, lambda request: request.system, cut, [object()])
    model = Model(script, temperature=0.5)
    assert (
        '{"type":"integer"}' in (await model.complete(ask(output_schema={"type": "integer"}))).text
    )
    reply = await model.complete(ask())
    assert (reply.text, reply.finish_reason) == ("Cu", "length")
    with pytest.raises(ConfigError, match="yielded"):
        await model.complete(ask())
    with pytest.raises(ModelError, match="no reply for request 5"):
        await model.complete(ask())
    assert script.requests[0].settings.temperature == 0.5


async def test_an_interceptor_gets_native_requests_from_every_thread():
    double = ScriptedModel("One", "Two")
    async with Server("Real") as server:
        model = server.model(strategy="xml")
        with intercept(double):
            await asyncio.to_thread(asyncio.run, model.complete(ask(tools=(ADD,))))
            assert (await Model("any name").complete(ask())).text == "Two"
        assert (await model.complete(ask())).text == "Real"
    assert double.requests[0].tools == (ADD,)


def test_list_prices_count_the_cache_and_searches():
    def cost(**usage):
        return Reply(usage=Usage(**usage), model_id="claude-haiku-4-5", provider="anthropic").cost

    assert cost(input_tokens=100_000, output_tokens=100_000) == pytest.approx(0.6)
    cached = cost(input_tokens=100_000, cache_read_tokens=60_000, cache_write_tokens=40_000)
    assert cached == pytest.approx(0.056)
    assert cost(input_tokens=1000, web_search_requests=2) == pytest.approx(0.021)
    searched = Usage(1000, web_search_requests=1)
    assert Reply(usage=searched, model_id="deepseek-flash", provider="deepseek").cost is None


@pytest.mark.parametrize(
    ("name", "options", "is_priced"),
    [
        ("gpt-6.2-sol", {}, True),
        ("kimi-k3", {"provider": "kimi"}, True),
        ("gpt-6.2-sol", {"provider": "ollama"}, False),
        ("made-up", {"provider": "deepseek"}, False),
        ("made-up", {"pricing": Pricing(1, 1)}, True),
    ],
)
async def test_an_unknown_price_is_none_and_is_known_beforehand(name, options, is_priced):
    async with Server(Answer("Hi", input_tokens=100)) as server:
        model = server.model(name=name, api_key="k", **options)
        cost = (await model.complete(ask())).cost
    assert model.has_price == is_priced
    assert cost > 0 if is_priced else cost is None


def test_a_window_is_given_or_looked_up():
    listed = Model("claude-sonnet-5-6")
    assert (listed.declared_window, listed.context_window) == (None, 1_000_000)
    assert listed.replace(context_window=5000).context_window == 5000
    assert Model("ollama:qwen3").context_window is None
