"""`output` as a JSON Schema."""

import pytest

from tests.support.server import Call
from treadle import Agent, ConfigError, Workflow, tool

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}


@pytest.mark.parametrize("protocol", ["openai-chat", "openai-responses", "anthropic", "gemini"])
@pytest.mark.parametrize("place", ["$defs", "definitions"])
async def test_an_answer_is_checked_and_given_as_plain_data(make_agent, server, protocol, place):
    schema = {"type": "array", "items": {"$ref": f"#/{place}/point"}, place: {"point": POINT}}
    agent = make_agent('{"value": [{}]}', '{"value": [{"x": 1}]}', output=schema, protocol=protocol)
    assert (await agent.run("Go")).output == [{"x": 1}]
    assert "integer" in str(server.requests[0].body) and "does not fit" in server.requests[1].last


async def test_a_tool_may_give_the_answer_and_a_check_may_change_it(make_agent):
    done = tool(lambda: {"x": 2}, name="done", ends_turn=True)
    checks = [lambda it: {"x": it["x"] + 1}]
    agent = make_agent(Call("done"), '{"x": 5}', tools=[done], output=POINT, check_output=checks)
    assert [(await agent.run("Go")).output for _ in range(2)] == [{"x": 3}, {"x": 6}]


def test_a_wrong_schema_is_refused_at_once():
    with pytest.raises(ConfigError, match="output"):
        Agent(output={"type": "objekt"})


async def test_a_workflow_gets_it_too(make_agent):
    agent = make_agent('{"x": 1}', output=POINT)

    async def twice(flow, text: str) -> int:
        return 2 * (await flow.run(agent, text)).output["x"]

    assert (await Workflow(twice).run("Go")).output == 2
