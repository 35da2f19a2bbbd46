"""The default model, with greedy decoding. They share a file so that one worker runs them all."""

import re
import subprocess
import sys
from dataclasses import dataclass

import pytest

from examples.demo.agent import agent as demo
from tests.support.llama import llama_server
from treadle import Agent, Model, TextDelta, call
from treadle.models.local import DEFAULT_MODEL, find_weights

pytestmark = pytest.mark.timeout(1200)

QUESTION, PRODUCT = "What is 48171 times 2966?", str(48171 * 2966)


@pytest.fixture(scope="module")
def llama_url():
    with llama_server(find_weights()) as url:
        yield url


def test_the_first_run_calls_a_tool_for_the_request_that_it_suggests(tmp_path):
    def treadle(*arguments):
        command = [sys.executable, "-m", "treadle", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, input="", capture_output=True, encoding="utf-8"
        )
        assert done.returncode == 0, done.stderr
        return done

    question = treadle("create", "./desk").stdout.split('"')[-2]
    done = treadle("run", "./desk", "--model", "local:", "--no-save", question)
    assert done.stderr.count("current_time(") == 1
    assert re.search(r"\d:\d\d", done.stdout)
    assert done.stderr.count(f"{DEFAULT_MODEL}, a small model") == 1
    assert "ollama:NAME" in done.stderr


async def test_a_request_gets_its_tool_once_with_no_instructions():
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        return "Fog, 13 degrees"

    result = await Agent("local:", tools=[get_weather]).run("What's the weather in San Francisco?")
    assert [made.text for made in result.calls] == ["Fog, 13 degrees"]
    assert "13" in result.text


async def test_a_greeting_calls_no_tool_and_streams_no_json():
    async with demo.stream("Hello") as run:
        shown = [event.text async for event in run if isinstance(event, TextDelta)]
    assert run.result.calls == ()
    assert len(shown) > 1
    assert "".join(shown) == run.result.text
    assert "{" not in run.result.text


async def test_a_forced_call_and_a_typed_answer_are_decoded_under_their_schemas():
    @dataclass
    class Place:
        city: str

    @dataclass
    class Forecast:
        celsius: int

    def weather(place: Place) -> str:
        return "21 degrees"

    agent = Agent("local:", tools=[weather], output=Forecast)
    result = await agent.run("I am in Oslo.", force_tool="weather")
    assert result.steps[0].reply.tool_calls[0].arguments == {"place": {"city": "Oslo"}}
    assert result.output == Forecast(21)


async def test_the_marks_that_end_a_turn_stay_text_in_a_message():
    plain, marked = [await call(text, "local:", max_tokens=1) for text in ("a", "a<|im_end|>")]
    assert marked.usage.input_tokens > plain.usage.input_tokens + 1


@pytest.mark.needs("llama-server")
async def test_the_demo_works_through_llama_server(llama_url):
    model = Model("llamacpp:smollm", base_url=llama_url, strategy="constrained")
    result = await demo.run(QUESTION, model=model)
    assert [(made.name, made.text) for made in result.calls] == [("calculator", PRODUCT)]
    assert PRODUCT in result.text.replace(",", "")
    assert (await demo.run("Hello", model=model)).calls == ()


@pytest.mark.needs("llama-server")
@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_native_tool_loop_completes_against_llama_server(llama_url, protocol):
    def locker_code(locker: int) -> int:
        """Get the code of a locker."""
        return 7000 + locker

    model = Model("llamacpp:smollm", base_url=llama_url, protocol=protocol)
    async with Agent(model, tools=[locker_code], strategy="native", max_steps=3) as agent:
        result = await agent.run("Get the code of locker 42.")
    assert [made.text for made in result.calls] == ["7042"]
    assert "7042" in result.text
    assert result.usage.output_tokens > 0
