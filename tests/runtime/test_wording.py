"""What a request tells the person who decides it."""

import pytest
from pydantic import SecretStr

from treadle import Agent, ConfigError, ScriptedModel, ToolCall, tool


def transfer(token: str, iban: str, key: SecretStr, amount: int = 2, via: str = "") -> str:
    """Send a currency."""
    return "Sent."


CALL = ToolCall(
    "1", "transfer", {"token": "BTC", "iban": "DE44", "key": "k-9", "via": "https://u:pw7@h/"}
)


async def asked(summary=None, **options):
    gated = tool(transfer, approval=True, redact=["iban"], summary=summary)
    async with Agent(ScriptedModel(CALL), tools=[gated], store="memory", **options) as agent:
        await agent.run("Send it", session="s")
        [request] = await agent.pending()
        return request


async def test_a_tool_words_its_request_from_arguments_and_defaults():
    request = await asked(lambda amount, token: f"Send {amount} {token}")
    assert request.summary == "Send 2 BTC"


async def test_a_summary_cannot_quote_a_declared_secret():
    summary = (await asked(lambda iban, key, arguments: f"{iban} {key} {arguments}")).summary
    assert "BTC" in summary and not any(it in summary for it in ("DE44", "k-9", "pw7"))


async def test_a_summary_that_fails_costs_only_itself(caplog):
    assert (await asked(lambda amount: 1 / 0)).summary == "" and "summary of" in caplog.text
    with pytest.raises(ConfigError, match="amout"):
        await asked(lambda amout: "")


async def test_only_whoever_decides_gets_what_a_name_alone_has_hidden():
    heard = []
    request = await asked(on_approval=heard.append)
    assert request.unmasked == {"token": "BTC"} and "BTC" not in repr(request)
    assert heard == [request] and heard[0].unmasked is None


@pytest.mark.parametrize(("redact", "task"), [([], "Pay into ... now"), (["task"], "[redacted]")])
async def test_a_sub_agents_request_has_its_task_less_any_secret(redact, task):
    gated = tool(transfer, approval=True, redact=["iban"])
    clerk = Agent(ScriptedModel(CALL), name="clerk", tools=[gated]).as_tool(redact=redact)
    model = ScriptedModel(ToolCall("0", "clerk", {"task": "Pay into DE44 now"}))
    async with Agent(model, tools=[clerk], store="memory") as agent:
        [request] = (await agent.run("Go", session="s")).pending
    assert (request.agent, request.task) == ("clerk", task)
