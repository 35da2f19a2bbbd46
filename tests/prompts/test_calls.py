import asyncio
from contextlib import aclosing

import pytest

from treadle import (
    Agent,
    ConfigError,
    InlineTool,
    LimitReached,
    Message,
    Model,
    ModelAdapter,
    ModelError,
    Param,
    Prompt,
    Reply,
    ScriptedModel,
    Settings,
    System,
    Text,
    ToolCall,
    call,
    call_text,
    stream_text,
)


def refund(cents: int) -> str:
    raise AssertionError("A single call runs no tool.")


async def streamed(*args, **options):
    return "".join([text async for text in stream_text(*args, **options)])


both_texts = pytest.mark.parametrize("ask", [call_text, streamed])


async def test_a_call_gives_the_tool_calls_and_runs_none():
    model = ScriptedModel(ToolCall("1", "refund", {"cents": 5}))
    reply = await call([System("Be brief."), refund, "Refund me."], model, force_tool="refund")
    assert reply.tool_calls[0].arguments == {"cents": 5}
    (request,) = model.requests
    assert (request.system, request.forced_tool) == ("Be brief.", "refund")


async def test_options_override_the_tree_which_overrides_the_model():
    named, given = ScriptedModel("named"), ScriptedModel("given")
    prompt = Prompt(refund, "Hi", model=Model(named), strategy="xml", temperature=1, max_tokens=9)
    model = Model(given, seed=3, max_tokens=1)
    assert await call_text(prompt) == "named"
    assert await call_text(prompt, model, strategy="native", temperature=0) == "given"
    assert [len(each.requests[0].tools) for each in (named, given)] == [0, 1]
    assert given.requests[0].settings == Settings(temperature=0, max_tokens=9, seed=3)


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        (System("Alone."), {}, "no message"),
        ("Hi", {"strategy": "xlm"}, "Known: auto, constrained"),
        ("Hi", {"force_tool": "refund"}, "Unknown tool"),
        ("Hi", {"temprature": 1}, "Did you mean 'temperature'"),
        ("Hi", {"temperature": "hot"}, "temperature"),
        ("Hi", {"thinking": "hard"}, "thinking"),
    ],
)
async def test_a_mistake_is_raised_before_the_request(prompt, options, words):
    model = ScriptedModel("Hello.")
    with pytest.raises(ConfigError, match=words):
        await call(prompt, model, **options)
    assert not model.requests


@both_texts
async def test_text_that_was_cut_short_is_not_passed_off_as_whole(ask):
    with pytest.raises(LimitReached, match="max_tokens") as raised:
        await ask("Hi", ScriptedModel(Reply((Text("Once upon"),), finish_reason="length")))
    assert raised.value.result.text == "Once upon"


@both_texts
@pytest.mark.parametrize(
    ("reply", "words"), [(Reply(finish_reason="refusal", refusal="No."), "No."), (Reply(), "empty")]
)
async def test_a_refusal_or_an_empty_reply_is_not_an_empty_string(ask, reply, words):
    with pytest.raises(ModelError, match=words):
        await ask("Hi", ScriptedModel(reply))


async def test_a_retry_never_repeats_or_splices_streamed_text():
    broken = ["One ", ModelError("Dropped.", retryable=True, retry_after=0)]
    assert await streamed("Hi", ScriptedModel(broken, ["On", "e two"])) == "One two"
    with pytest.raises(ModelError, match="began differently"):
        await streamed("Hi", ScriptedModel(broken, "Uno dos"))


async def test_leaving_a_stream_ends_its_request():
    ended = []

    class Endless(ModelAdapter):
        async def stream(self, request):
            try:
                yield "First"
                await asyncio.Event().wait()
            finally:
                ended.append(True)

    async with aclosing(stream_text("Hi", Endless())) as texts:
        assert await anext(texts) == "First"
    assert ended


async def test_an_agents_instructions_are_components_of_the_runs_context():
    def instructions(context):
        greet = InlineTool("greet", "", Param("name"), handler=lambda name: f"Hello, {name}.")
        return [f"You serve {context.deps}.", greet, Message("user", "An example.")]

    model = ScriptedModel(ToolCall("1", "greet", {"name": "Ann"}), "Done.")
    await Agent(model, instructions=instructions).run("Hi", deps="Ann")
    last = model.requests[-1]
    assert (last.system, last.messages[0].text) == ("You serve Ann.", "An example.")
    assert last.messages[-1].parts[0].text == "Hello, Ann."
