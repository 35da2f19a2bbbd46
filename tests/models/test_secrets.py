"""Secrets in settings reach the provider, and no log, error or shown request."""

import json
from contextlib import nullcontext

import pytest

from tests.support.server import Server, Verbatim
from treadle import Agent, ConfigError, HostedMCP, ModelError, ScriptedModel, Settings, past_request

URL = "https://ada:plum-01@mcp.example.com/v1/s/Zm9vplum02YmFy/support-desk-tools?k=plum-03-Zm9vYmFyYmF6"
SECRET = {
    "hosted_tools": [HostedMCP("desk", URL, options={"headers": {"X-Team": "plum-04"}})],
    "options": {
        "tools": [{"type": "mcp", "server_label": "b", "authorization": "Bearer plum-05"}],
        "data_sources": [{"authentication": {"type": "api_key", "key": "plum-06-Zm9vYmFyYmF6"}}],
    },
}


def agent_with(server, place, **arguments):
    if place == "model":
        return Agent(server.model("openai-responses", **SECRET), **arguments)
    return Agent(server.model("openai-responses"), settings=Settings(**SECRET), **arguments)


@pytest.mark.parametrize("place", ["model", "agent"])
async def test_they_are_sent_and_not_logged(place, tmp_path):
    async with Server("One.", "Two.") as server:
        for _ in range(2):
            async with agent_with(server, place, store=tmp_path / "desk.db") as agent:
                await agent.run("Hello", session="s")
                events = await agent.session("s").events()
    assert [json.dumps(it.body).count("plum") for it in server.requests] == [6, 6]
    assert "plum" not in repr(events)
    assert [type(it).__name__ for it in events].count("SettingsChanged") == 1
    model, request = past_request(events, 2)
    [hosted, _] = model.prepare(request).body["tools"]
    shown = "https://[redacted]@mcp.example.com/v1/s/[redacted]/support-desk-tools?k=[redacted]"
    assert hosted["server_url"] == shown


async def test_an_error_that_quotes_them_does_not_pass_them_on():
    said = json.dumps({"error": {"message": f"No tools at {URL} for plum-04 or plum-05"}})
    async with Server(Verbatim(said, status=424)) as server:
        agent = agent_with(server, "model", store="memory")
        with pytest.raises(ModelError, match="No tools at") as raised:
            await agent.run("Hello", session="s")
    assert "plum" not in str(raised.value) + repr(await agent.session("s").events())


async def test_a_run_cannot_bring_one_since_its_settings_are_logged():
    async with Server("Hi.") as server:
        agent = Agent(server.model("openai-responses"))
        with pytest.raises(ConfigError, match="hold a secret") as raised:
            await agent.run("Hello", settings=Settings(**SECRET))
        assert "plum" not in str(raised.value)
        ordinary = {"prompt_cache_key": "desk", "metadata": {"author": "Ada"}, "max_tokens": 5}
        assert (await agent.run("Hello", settings=Settings(options=ordinary))).text == "Hi."


@pytest.mark.parametrize(
    ("options", "is_secret"),
    [
        ({"filters": {"type": "eq", "key": "country", "value": "se"}}, False),
        ({"bos_token": "<|begin_of_text|>"}, False),
        ({"idempotency_key": "0b7c6f0e-51a4-4f0c-9d55-1f6a2c8e9b10"}, False),
        ({"source_url": "https://news.example/list?page=3&sort=new"}, False),
        ({"source_url": "https://news.example/list?page=3&token=plum"}, True),
        ({"source_url": "https://news.example/list?s=Zm9v1YmFyYmF6cXV4%3D"}, True),
        ({"bot_token": "81234:AAHplumZm9vYmFyYmF6"}, True),
        ({"api_key": "plum"}, True),
        ({"password": "plum"}, True),
    ],
)
async def test_a_runs_option_is_judged_by_its_name_and_its_look(options, is_secret):
    agent = Agent(ScriptedModel("Hi."))
    with pytest.raises(ConfigError, match="hold a secret") if is_secret else nullcontext():
        assert (await agent.run("Hello", settings=Settings(options=options))).text == "Hi."
