import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle import Agent, ConfigError, Principal, RateLimit, ScriptedModel, tool

NAMES = ["a", "ab", "a.b", "a.b.c", "read", "A"]
AGENT = Agent("m", tools=[tool(lambda: 1, name=name, read_only=name == "ab") for name in NAMES])
GRANTS = {f"tool:{name}": [name] for name in NAMES} | {
    "tools:*": NAMES,
    "tools:read": ["ab"],
    "tools:a.*": ["a.b", "a.b.c"],
    "tools:a.b.*": ["a.b.c"],
}
pieces = st.sampled_from(["tool", "tools", ":", ".", "*", " ", "\n", *NAMES]) | st.characters()
starts = st.sampled_from(["", "tool:", "tools:"])


@given(st.builds(lambda start, rest: start + "".join(rest), starts, st.lists(pieces, max_size=5)))
def test_any_text_is_refused_or_grants_exactly_what_it_spells(scope):
    try:
        granted = asyncio.run(AGENT.available_tools(Principal("ann", [scope])))
    except ConfigError:
        assert scope not in GRANTS
    else:
        assert [each.name for each in granted] == GRANTS.get(scope, [])


@pytest.mark.parametrize("limit", [(2.5, 60), (1, float("nan")), (1, float("inf"))])
def test_a_rate_limit_that_cannot_be_counted_is_refused(limit):
    with pytest.raises(ConfigError, match="whole number of calls"):
        RateLimit(*limit)


async def test_a_rate_limit_on_a_mistyped_tool_is_reported():
    limit = RateLimit(1, 9, "tool:refnud")
    agent = Agent(ScriptedModel(), tools=[tool(lambda: 1, name="refund")], rate_limits=[limit])
    with pytest.raises(ConfigError, match="'tool:refnud' matches no tool"):
        await agent.available_tools()
