"""A turn that began on a model of its own goes on with no other."""

import gc
import time
from datetime import timedelta

import pytest

from tests.support.server import Call, Fail, Server
from treadle import Agent, ConfigError, ModelError, ScriptedModel, ToolCall, register_model
from treadle.plugins import AskUser

REFUND = Call("refund", {"order": "1"})


@pytest.fixture
async def private(server):
    async with Server(default="Privately.") as running:
        yield running
    assert server.requests == []


async def in_background(session, id):
    await session.decide(id, True, go_on=True)
    return await session.wait()


async def by_resume(session, id):
    await session.decide(id, True)
    return await session.resume()


WAYS = [lambda it, id: it.approve(id), lambda it, id: it.reject(id), in_background, by_resume]


@pytest.mark.parametrize("go_on", WAYS)
@pytest.mark.parametrize("kept", [False, True])
async def test_a_decision_keeps_the_model(make_agent, private, bank, go_on, kept):
    private.script.append(REFUND)
    agent = make_agent(tools=[bank.refund(approval=True, on_message="keep")])
    [request] = (await agent.run("Go", session="s", model=private.model())).pending
    if kept:
        await agent.run("Any news?", session="s", model=private.model())
    assert (await go_on(agent.session("s"), request.id)).text == "Privately."


@pytest.mark.parametrize("go_on", WAYS[:3])
async def test_another_process_must_bring_it(make_agent, private, bank, go_on):
    private.script += [REFUND, Call("refund", {"order": "2"})]
    first, second = (make_agent(tools=[bank.refund(approval=True)]) for _ in range(2))
    [request] = (await first.run("Go", session="s", model=private.model())).pending
    with pytest.raises(ConfigError, match="model="):
        await go_on(second.session("s"), request.id)
    assert (await second.pending(), bank.refunds) == ([request], [])
    [request] = (await go_on(second.session("s", model=private.model()), request.id)).pending
    assert (await second.session("s").approve(request.id)).text == "Privately."


async def test_a_name_is_logged_so_any_process_has_it(make_agent, private, bank):
    undo = register_model("in-house", ScriptedModel(ToolCall("c", "refund", {"order": "1"}), "Ok."))
    first, second = (make_agent(tools=[bank.refund(approval=True)]) for _ in range(2))
    [request] = (await first.run("Go", session="s", model="in-house")).pending
    await second.session("s").decide(request.id, True)
    assert (await second.wake()).carried_on == ["s"]
    assert (await second.session("s").result()).text == "Ok."
    undo()


async def test_a_failed_turn_and_a_sent_message_keep_it(make_agent, private):
    private.script.append(Fail(400, "No."))
    agent = make_agent()
    with pytest.raises(ModelError):
        await agent.run("Go", session="s", model=private.model())
    with pytest.raises(ConfigError, match="model="):
        await make_agent().session("s").resume()
    assert (await agent.session("s").resume()).text == "Privately."
    await agent.session("s", model=private.model()).send("More")
    assert (await agent.session("s").wait()).text == "Privately."


async def test_a_check_of_an_answer_uses_it(make_agent, private):
    private.script += ["true", Call("ask_user", {"question": "Who?"}), "true"]
    agent = make_agent(plugins=[AskUser()], check_input=[Agent(name="polite", output=bool)])
    [request] = (await agent.run("Go", session="s", model=private.model())).pending
    assert (await agent.session("s").answer(request.id, "Me")).text == "Privately."


async def test_an_answer_with_its_own_model_moves_the_turn_there(make_agent, server, private, bank):
    ask = Call("ask_user", {"question": "Which?"})
    agent = make_agent(ask, plugins=[AskUser()], tools=[bank.refund(approval=True)])
    await agent.run("Go", session="s")
    server.requests.clear()
    private.script.append(REFUND)
    [request] = (await agent.run("Secret", session="s", model=private.model())).pending
    assert (await agent.session("s").approve(request.id)).text == "Privately."


async def test_a_scheduled_message_keeps_the_model_that_an_earlier_turn_shared(monkeypatch):
    agent = Agent(ScriptedModel(*["The agent's."] * 70), store="memory")
    session = agent.session("s", model=ScriptedModel("First.", "Later."))
    await session.send("Remind me", at=timedelta(hours=1))
    await session.run("Hello")
    del session
    for number in range(70):  # More than stay in memory.
        await agent.run("Hello", session=f"other {number}")
    gc.collect()
    later = time.time() + 4000
    monkeypatch.setattr(time, "time", lambda: later)
    assert (await agent.wake()).carried_on == ["s"]
    assert (await agent.session("s").result()).text == "Later."
