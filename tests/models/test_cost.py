"""What a reply costs, from what its provider says of it."""

import json

import pytest

from tests.models.conversations import ask
from tests.support.server import Server, Verbatim
from treadle import Agent, Budget, LimitReached, Pricing, Usage, cost


async def reply_to(body, protocol, name, **options):
    async with Server(Verbatim(json.dumps(body | {"model": name}))) as server:
        return await server.model(protocol, name, api_key="k", **options).complete(ask())


def answer(protocol, **usage):
    if protocol == "openai-chat":
        return {"choices": [{"message": {"content": "Hi"}}], "usage": {"prompt_tokens": 9} | usage}
    return {"status": "completed", "content": [], "usage": {"input_tokens": 9} | usage}


async def test_cache_writes_that_last_an_hour_have_their_own_rate():
    lifetimes = {"ephemeral_5m_input_tokens": 40_000, "ephemeral_1h_input_tokens": 60_000}
    written = {"cache_creation_input_tokens": 100_000, "cache_creation": lifetimes}
    body = answer("anthropic", input_tokens=0, **written)
    reply = await reply_to(body, "anthropic", "claude-haiku-4-5", provider="anthropic")
    assert reply.cost == pytest.approx(0.04 * 1.25 + 0.06 * 2)
    own = Pricing(1, 1, cache_write=10, cache_write_1h=100)
    assert cost(reply.usage, own) == pytest.approx(0.04 * 10 + 0.06 * 100)
    assert cost(reply.usage, Pricing(1, 1, cache_write=10)) is None
    assert cost(Usage(1000, cache_write_tokens=1000), Pricing(1, 1)) == 0.001


BYOK = {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses"])
@pytest.mark.parametrize(
    ("options", "usage", "expected"),
    [
        ({"provider": "openrouter"}, BYOK | {"is_byok": False}, 0.25),
        ({"provider": "openrouter"}, BYOK, 5.25),
        ({"provider": "openrouter"}, {"cost": 0}, 0),
        ({"provider": "xai"}, {"cost_in_usd_ticks": 5 * 10**9}, 0.5),
        ({"provider": "openrouter", "pricing": Pricing(10**6, 0)}, BYOK, 9),
        ({}, {"cost": 0.25}, None),
    ],
)
async def test_the_cost_that_a_provider_reports_is_used(protocol, options, usage, expected):
    reply = await reply_to(answer(protocol, **usage), protocol, "made/up", **options)
    assert reply.cost == expected


async def test_a_service_tier_changes_the_price():
    async def at(tier):
        body = answer("openai-responses") | {"service_tier": tier}
        return (await reply_to(body, "openai-responses", "gpt-6-luna", provider="openai")).cost

    assert await at("flex") < await at("default") == await at(None) < await at("priority")


@pytest.mark.parametrize(("name", "billed"), [("gemini-2.5-flash", 1), ("gemini-4-neon", 2)])
async def test_gemini_searches_are_counted_as_they_are_billed(name, billed):
    grounded = {"finishReason": "STOP", "groundingMetadata": {"webSearchQueries": ["a", "", "b"]}}
    reply = await reply_to({"candidates": [grounded], "modelVersion": name}, "gemini", name)
    assert reply.usage.web_search_requests == billed


async def test_file_searches_and_pictures_are_charged_at_their_list_prices():
    async def charged(*items, **fields):
        body = answer("openai-responses") | {"output": items} | fields
        return await reply_to(body, "openai-responses", "gpt-5-mini", provider="openai")

    plain = (await charged()).cost
    searches = [{"type": "file_search_call", "id": id} for id in "ab"]
    assert (await charged(*searches)).cost == pytest.approx(plain + 2 * 0.0025)
    counts = {"input_tokens": 300, "input_tokens_details": {"image_tokens": 200}}
    used = {"image_gen": counts | {"output_tokens": 4000}}
    for model, fee in (("gpt-image-1", (100 * 5 + 200 * 10 + 4000 * 40) / 1e6), ("unlisted", 0)):
        tools = [{"type": "image_generation", "model": model}]
        assert (await charged(tool_usage=used, tools=tools)).cost == pytest.approx(plain + fee)


@pytest.mark.parametrize(
    ("name", "details", "usd_a_million"),
    [
        ("gemini-2.5-flash-image", {"candidates": ("IMAGE", 1000)}, 800 * 0.3 + 1000 * 30),
        ("gemini-2.0-flash", {"prompt": ("AUDIO", 500)}, 300 * 0.1 + 500 * 0.7 + 1000 * 0.4),
    ],
)
async def test_geminis_media_have_their_own_rates(name, details, usd_a_million):
    counts = {"promptTokenCount": 800, "candidatesTokenCount": 1000}
    for side, (modality, count) in details.items():
        counts[f"{side}TokensDetails"] = [{"modality": modality, "tokenCount": count}]
    body = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": counts}
    reply = await reply_to(body, "gemini", name, provider="gemini")
    assert reply.cost == pytest.approx(usd_a_million / 1e6)


async def test_a_budget_counts_what_claude_does_beside_the_reply():
    steps = [
        {"type": "compaction", "input_tokens": 900_000, "output_tokens": 0, "cache_creation": None},
        {"type": "advisor_message", "model": "claude-haiku-4-5", "input_tokens": 100_000},
        {"type": "message", "input_tokens": 9},
    ]
    body = answer("anthropic", iterations=steps) | {"content": [{"type": "text", "text": "Hi"}]}
    async with Server(Verbatim(json.dumps(body))) as server:
        model = server.model("anthropic", provider="anthropic", api_key="k", pricing=Pricing(2, 0))
        agent = Agent(model, store="memory", budgets=[Budget(usd=1, per="month")])
        assert (await agent.run("Hello", session="s")).cost == pytest.approx(1.8 + 0.1 + 18e-6)
        with pytest.raises(LimitReached, match="used up"):
            await agent.run("Again", session="s")
