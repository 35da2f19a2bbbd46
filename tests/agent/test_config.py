import pytest

from treadle import Agent, ConfigError, Principal, ScriptedModel


def test_no_argument_can_be_set_on_an_agent_or_on_a_view_of_it():
    agent = Agent(ScriptedModel(), max_steps=7)
    for each in (agent, agent.bind(Principal("ann"))):
        with pytest.raises(ConfigError, match="replace"):
            each.max_steps = 1
    assert (agent.max_steps, agent.config.max_steps) == (7, 7)


async def test_a_replacement_shares_the_sessions_and_leaves_the_original_alone():
    first = Agent(ScriptedModel("One.", "Three."), instructions="Count.", store="memory")
    await first.run("Go", session="s")
    model = ScriptedModel("Two.")
    async with first.replace(model=model, max_steps=3) as second:
        assert (await second.run("On", session="s")).text == "Two."
    assert (model.requests[0].system, len(model.requests[0].messages)) == ("Count.", 3)
    assert (first.max_steps, (await first.run("On", session="s")).text) == (100, "Three.")


async def test_a_replacement_of_a_view_acts_for_the_same_principal():
    view = Agent(ScriptedModel("Hi."), store="memory").bind(Principal("ann"))
    await view.replace(max_steps=2).run("Hello", session="s")
    assert [info.owner for info in await view.sessions()] == ["ann"]
