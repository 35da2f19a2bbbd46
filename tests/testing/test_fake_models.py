import asyncio
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from treadle import Agent, ConfigError, Model, ModelError, TextDelta, ToolError, call_text, tool
from treadle.testing import RecordedCall, fake_models, tool_call


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@dataclass
class Ticket:
    topic: str
    urgent: bool


class Desk(StrEnum):
    SALES = "sales"


async def test_tools_really_run_and_are_recorded():
    @tool
    def fail() -> str:
        """Fail."""
        raise ToolError("No.")

    agent = Agent("claude-sonnet-5-6", tools=[add, fail])
    with fake_models([["Adding.", tool_call(add, a=1, b=2), tool_call(fail)], "3"]) as fakes:
        result = await agent.run("1 + 2?")
    assert (result.text, result.cost) == ("3", 0)
    assert fakes.prompts == ["1 + 2?"]
    assert [step.reply.finish_reason for step in result.steps] == ["tool_calls", "stop"]
    assert fakes.calls == [
        RecordedCall("agent", "add", {"a": 1, "b": 2}, "3"),
        RecordedCall("agent", "fail", {}, "No.", is_error=True),
    ]
    assert [spec.name for spec in fakes.requests[0].tools] == ["add", "fail"]


async def test_text_streams_word_by_word():
    with fake_models([" One two\nthree "]):
        async with Agent("no-such-model").stream("Count") as run:
            deltas = [event.text async for event in run if isinstance(event, TextDelta)]
    assert len(deltas) >= 3
    assert "".join(deltas) == run.result.text == " One two\nthree "


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Ticket, Ticket("late", True)),
        (list[Ticket], [Ticket("late", False)]),
        (list[str], ["a", "b"]),
        (list[str], []),
        (int, 7),
        (bool, False),
        (Literal["yes", "no"], "no"),
        (Desk, Desk.SALES),
    ],
)
def test_typed_output(kind, value):
    with fake_models([value]):
        assert Agent("gpt-5", output=kind).run_sync("Sort this").output == value


async def test_each_agent_has_its_own_script():
    helper = Agent("gpt-5", name="helper", tools=[add])
    lead = Agent("gemini-3-pro", name="lead", tools=[helper])
    with fake_models({"helper": [tool_call(add, a=2, b=2), "4"]}) as fakes:
        fakes.script(tool_call(helper, task="2 + 2"), "It is 4.", agent=lead)
        assert (await lead.run("Ask")).text == "It is 4."
    assert [(it.agent, it.result) for it in fakes.calls] == [("lead", "4"), ("helper", "4")]
    assert fakes.prompts == ["Ask", "2 + 2"]


async def test_an_agent_with_no_model_or_with_a_budget_needs_nothing_real():
    with fake_models([tool_call(add, a=1, b=1), "2"] * 3):
        for model in (None, "claude-sonnet-5-6", "no-such-model"):
            budget = 1 if model == "claude-sonnet-5-6" else None
            assert (await Agent(model, tools=[add], max_cost=budget).run("1 + 1")).text == "2"


async def test_errors_are_raised_retried_and_never_fall_back():
    agent = Agent(Model("gpt-5", fallbacks=["claude-sonnet-5-6"]))
    with fake_models([ModelError("Busy", retryable=True), "Hi", ModelError("Down")]):
        assert (await agent.run("Hello")).text == "Hi"
        with pytest.raises(ModelError, match="Down"):
            await agent.run("Hello")


def test_an_unscripted_prompt_fails_even_behind_a_500():
    app, agent = FastAPI(), Agent("claude-sonnet-5-6", name="desk")

    @app.get("/")
    async def ask():
        return (await agent.run("Where is my order?")).text

    expected = "agent 'desk'.*Where is my order"
    with pytest.raises(AssertionError, match=expected), fake_models(["Here."]):
        client = TestClient(app, raise_server_exceptions=False)
        assert [client.get("/").status_code for _ in range(2)] == [200, 500]


def test_an_unused_script_fails_and_says_who_asked():
    script = {"agent": ["Hi"], "agnet": ["Never"]}
    with pytest.raises(AssertionError, match=r"'agnet'.*Never.*'agent'"), fake_models(script):
        Agent("gpt-5").run_sync("Hello")


def test_the_tests_own_failure_is_not_hidden_by_leftovers():
    with pytest.raises(KeyError), fake_models(["Never"]):
        raise KeyError


async def test_an_assertion_in_a_reply_cannot_be_swallowed():
    def picky(request):
        assert "polite" in request.system

    with pytest.raises(AssertionError, match="scripted reply for agent"), fake_models([picky]):
        await asyncio.gather(Agent("gpt-5").run("Hello"), return_exceptions=True)


async def test_the_innermost_script_answers():
    with fake_models(["outer"]):
        with fake_models(["inner"]):
            assert await call_text("Hi", model="gpt-5") == "inner"
        assert await call_text("Hi", model="gpt-5") == "outer"


async def test_concurrent_runs_each_get_one_reply():
    agent = Agent("gpt-5")
    with fake_models([lambda request: request.messages[-1].text.upper()] * 20):
        texts = [f"run {n}" for n in range(20)]
        results = await asyncio.gather(*(asyncio.to_thread(agent.run_sync, it) for it in texts))
    assert [result.text for result in results] == [text.upper() for text in texts]


@pytest.mark.parametrize("script", ["Hello", {"agent": "Hello"}, tool_call("add")])
def test_a_script_must_be_a_list(script):
    with pytest.raises(ConfigError, match="in a list"), fake_models(script):
        pass
