"""What single providers and models refuse, and what they mean by their errors."""

import pytest

from tests.models.conversations import ask, read, sse
from tests.support.server import Fail, Server
from treadle import Image, Message, Model, ModelError
from treadle.errors import ContextOverflow, MediaRefused

WITH_IMAGE = ask(Message("user", (Image(url="https://a.test/a"),)))


def body_of(name, request=None, **options):
    return Model(name, **options).prepare(request or ask()).body


@pytest.mark.parametrize(
    ("name", "thinking", "field", "value"),
    [
        ("openai:", "off", "reasoning", {"effort": "low"}),
        ("gpt-6-luna", "off", "reasoning", {"effort": "none"}),
        ("gpt-6-luna", "minimal", "reasoning", {"effort": "low", "summary": "auto"}),
        ("o4-mini", "max", "reasoning", {"effort": "high", "summary": "auto"}),
        ("gpt-4.1", "off", "reasoning", None),
        ("xai:", "off", "reasoning", {"effort": "low"}),
        ("grok-4.6", "max", "reasoning", {"effort": "high", "summary": "auto"}),
        ("groq:", "off", "reasoning_effort", "low"),
        ("groq:", "max", "reasoning_effort", "high"),
        ("openrouter:", "off", "reasoning", {"effort": "low"}),
        ("claude-opus-5-5", "off", "thinking", None),
        ("claude-sonnet-5-5", "off", "thinking", {"type": "between_tools"}),
        ("claude-sonnet-5", "off", "thinking", {"type": "disabled"}),
        ("claude-opus-4-6", "xhigh", "output_config", {"effort": "max"}),
        ("claude-haiku-4-5@20251001", "on", "thinking", {"type": "enabled", "budget_tokens": 8192}),
        ("glm-5.2", "max", "reasoning_effort", "max"),
        ("glm-5.1", "max", "reasoning_effort", None),
        ("MiniMax-M3.1-Flash", "off", "thinking", None),
        ("kimi-k2.7-code", "off", "thinking", None),
        ("doubao:", "off", "thinking", {"type": "disabled"}),
        ("doubao:", "minimal", "reasoning_effort", "low"),
    ],
)
def test_no_model_is_sent_a_level_of_thinking_that_it_refuses(name, thinking, field, value):
    assert body_of(name, thinking=thinking).get(field) == value


def test_only_the_geminis_that_have_the_highest_level_are_asked_for_it():
    configs = [body_of(f"gemini-4-{name}", thinking="max") for name in ("neon", "argon")]
    levels = [each["generationConfig"]["thinkingConfig"]["thinkingLevel"] for each in configs]
    assert levels == ["XHIGH", "HIGH"]


def test_a_temperature_goes_only_to_a_gpt_that_is_not_thinking():
    assert "temperature" not in body_of("gpt-6.2-sol", thinking="off", temperature=0)
    assert body_of("gpt-5.4-mini", temperature=0)["temperature"] == 0


@pytest.mark.parametrize("name", ["claude-opus-5-5", "claude-sonnet-5-5"])
def test_claude_5_5_is_never_forced_to_call(name):
    assert "tool_choice" not in body_of(name, ask(forced_tool="add"), thinking="off")


def test_the_system_text_goes_where_responses_will_cache_it():
    request, first = ask(system="Be brief."), {"role": "developer", "content": "Be brief."}
    gateway = {"base_url": "https://a.test/v1", "protocol": "openai-responses"}
    for body in (body_of("openai:", request), body_of("gpt-6.3-astra", request, **gateway)):
        assert (body["input"][0], "instructions" in body) == (first, False)
    assert body_of("other", request, **gateway)["instructions"] == "Be brief."


@pytest.mark.parametrize(("unions", "is_native"), [(16, True), (17, False)])
def test_an_output_with_more_unions_than_claude_takes_is_asked_for_in_words(unions, is_native):
    fields = {f"f{number}": {"type": ["string", "null"]} for number in range(unions)}
    body = body_of("claude-haiku-5-5", ask(output_schema={"type": "object", "properties": fields}))
    assert ("output_config" in body, "system" in body) == (is_native, not is_native)


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (Fail(400, "Unable to download the file. Please verify the URL."), MediaRefused),
        (Fail(400, "Error while downloading https://a.test/a. Upstream status: 404"), MediaRefused),
        (Fail(400, "Cannot fetch content from the provided URL."), MediaRefused),
        (Fail(400, "The document has no pages."), MediaRefused),
        (Fail(400, "Invalid schema for function 'make_image'."), ModelError),
        (Fail(404, "The model `llama-vision` does not exist."), ModelError),
        (Fail(400, "Total tokens of image and text exceeds max message tokens."), ContextOverflow),
        (Fail(400, "Request payload size exceeds the limit: 20971520 bytes."), ContextOverflow),
        (Fail(400, "The initial prompt is greater than the context length."), ContextOverflow),
        (Fail(400, "Too long.", code="model_max_prompt_tokens_exceeded"), ContextOverflow),
    ],
)
async def test_an_error_is_blamed_on_media_or_length_only_if_that_would_mend_it(fail, kind):
    async with Server(fail) as server:
        with pytest.raises(ModelError) as caught:
            await server.model().complete(WITH_IMAGE)
    assert type(caught.value) is kind


async def test_qwens_limit_of_tokens_a_minute_is_not_a_lack_of_credit():
    words = "You exceeded your current quota. See https://a.test/error-code#token-limit"
    async with Server(Fail(429, words, code="insufficient_quota"), "Hi") as server:
        assert (await server.model().complete(ask())).text == "Hi"


@pytest.mark.parametrize(
    ("code", "message", "retry"),
    [
        ("rate_limit_exceeded", "Please try again in 11.5s.", (True, 11.5)),
        ("rate_limit_exceeded", "Please try again in 500ms.", (True, 0.5)),
        ("data_residency_mismatch", "No.", (False, None)),
        ("content_filter", "No.", (False, None)),
    ],
)
async def test_an_error_in_a_stream_says_whether_and_when_to_retry(code, message, retry):
    with pytest.raises(ModelError) as caught:
        await read(sse({"type": "error", "code": code, "message": message}), "openai-responses")
    assert (caught.value.retryable, caught.value.retry_after) == retry


@pytest.mark.parametrize("streamed", [True, False])
async def test_claudes_last_call_is_cut_off_though_a_container_follows_it(streamed):
    call = {"type": "tool_use", "id": "a", "name": "delete", "input": {}}
    end = {"stop_reason": "max_tokens", "container": {"id": "c"}}
    stream = sse(
        {"type": "content_block_start", "content_block": call},
        {"type": "content_block_stop"},
        {"type": "message_delta", "delta": end},
    )
    whole = {"content": [call | {"input": {"path": "/"}}], **end}
    (made,) = (await read(stream if streamed else whole, "anthropic")).tool_calls
    assert (made.arguments, made.cut_off) == (None, True)
