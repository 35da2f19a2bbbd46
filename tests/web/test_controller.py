import asyncio
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest

from tests.support.waiting import until
from treadle import (
    Agent,
    ConfigError,
    Context,
    Model,
    ModelError,
    Pricing,
    ReasoningDelta,
    ToolCall,
    Usage,
    tool,
)
from treadle.plugins import Todos
from treadle.web import AssistantMessage, ChatController, ToolMessage
from treadle.web.sse import snapshots


@pytest.fixture
async def agent(model, tools):
    priced = Model(model, pricing=Pricing(1000, 2000))
    agent = Agent(priced, tools=tools, plugins=[Todos()], store="memory")
    yield agent
    await agent.aclose(0)


async def reach(chat, phase):
    await until(lambda: chat.store.snapshot.phase == phase)
    return chat.store.snapshot


async def test_listeners_see_each_phase_of_a_turn(agent, model, refunds):
    phases = []
    async with ChatController(agent) as chat:
        unsubscribe = chat.store.subscribe(lambda: phases.append(chat.store.snapshot.phase))
        await chat.run("Refund me")
        model.reply(ToolCall("1", "refund", {"cents": 5}), Usage(100, 10))
        waiting = await reach(chat, "waiting")
        await chat.approve(waiting.pending[0].id)
        model.reply("Done.", Usage(200, 20))
        done = await reach(chat, "complete")
        assert done is chat.store.snapshot
        unsubscribe()
        await chat.run("More")
        await reach(chat, "thinking")
    assert list(dict.fromkeys(phases))[-4:] == ["thinking", "tool-calling", "waiting", "complete"]
    assert phases[-1] == "complete"
    assert [call.status for call in waiting.calls] == ["waiting"]
    assert (done.calls, done.messages[1].result, refunds) == ((), "Refunded.", [5])
    assert (done.usage.input_tokens, done.usage.cost) == (300, pytest.approx(0.36))
    with pytest.raises(AttributeError):
        done.phase = "idle"


async def test_a_retry_discards_the_partial_reply(agent, model):
    async with ChatController(agent) as chat:
        await chat.run("Hi")
        model.say(ReasoningDelta("Hm."), "Wrong")
        await until(lambda: chat.store.snapshot.text == "Wrong")
        assert chat.store.snapshot.reasoning == "Hm."
        model.say(ModelError("Dropped", retryable=True, retry_after=0))
        await until(lambda: chat.store.snapshot.retry)
        model.say("Right")
        await until(lambda: chat.store.snapshot.text)
        assert (chat.store.snapshot.text, chat.store.snapshot.reasoning) == ("Right", "")


async def test_nothing_of_an_aborted_run_reaches_the_next(agent, model):
    contexts = []

    @tool(read_only=True)
    async def slow(context: Context) -> None:
        """Never ends."""
        contexts.append(context)
        context.output("early")
        await asyncio.Event().wait()

    agent.load(lambda host: host.tool(slow))
    async with ChatController(agent) as chat:
        await chat.run("One")
        model.reply(ToolCall("1", "slow", {}))
        await until(lambda: list(chat.store.snapshot.output.values()) == ["early"])
        await chat.abort()
        await chat.run("Two")
        await until(lambda: len(model.requests) == 2)
        contexts[0].output("late")
        model.say("New")
        await until(lambda: chat.store.snapshot.text)
        assert (chat.store.snapshot.text, chat.store.snapshot.output) == ("New", {})


async def test_reset_stops_the_turn_and_starts_an_empty_session(agent, model):
    async with ChatController(agent) as chat:
        old = chat.session
        await chat.run("One")
        model.say("Half")
        await until(lambda: chat.store.snapshot.text)
        await chat.reset()
        assert (await old.wait()).status == "cancelled"
        fresh = chat.store.snapshot
        assert (fresh.messages, fresh.text, fresh.phase) == ((), "", "idle")
        assert fresh.session == chat.session.id != old.id


async def test_a_failed_turn_shows_its_error_and_can_be_resumed(agent, model):
    async with ChatController(agent) as chat:
        await chat.run("Hi")
        model.say(ModelError("No credit."))
        failed = await reach(chat, "error")
        assert "No credit." in failed.error and failed.resumable
        await chat.resume()
        model.reply("Hello.")
        assert (await reach(chat, "complete")).error is None


async def test_the_filter_also_covers_what_is_streaming(agent, model):
    def show(message):
        if isinstance(message, AssistantMessage):
            return msgspec.structs.replace(message, reasoning="")
        return None if isinstance(message, ToolMessage) else message

    seen = []
    async with ChatController(agent, show=show) as chat:
        chat.store.subscribe(lambda: seen.append(repr(chat.store.snapshot)))
        await chat.run("Hi")
        model.reply(ToolCall("1", "add", {"a": 7777, "b": 0}))
        model.say(ReasoningDelta("Private."), "Public.")
        await until(lambda: chat.store.snapshot.text)
        model.reply()
        done = await reach(chat, "complete")
    assert [message.text for message in done.messages] == ["Hi", "Public."]
    assert not any("Private" in shown or "'add'" in shown for shown in seen)


async def test_todos_and_actions(agent, model):
    todos = [{"text": "Look", "status": "in_progress"}]
    actions = {"name": lambda session, prefix: prefix + session.id}
    agent.load(lambda host: host.command("shout", lambda session, text: text.upper()))
    async with ChatController(agent, "s", actions=actions) as chat:
        await chat.run("Plan")
        model.reply(ToolCall("1", "write_todos", {"todos": todos}))
        assert list(await until(lambda: chat.store.snapshot.todos)) == todos
        assert [await chat.act("name", "id "), await chat.act("shout", "a")] == ["id s", "A"]
        with pytest.raises(ConfigError, match="Did you mean 'shout'"):
            await chat.act("shuot")


def test_the_controller_needs_no_web_framework():
    code = "import sys, treadle.web; print({'starlette', 'markdown_it'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("ticks", range(4))
async def test_a_stream_ends_when_its_client_leaves_just_as_the_chat_changes(ticks):
    listeners = []
    store = SimpleNamespace(snapshot=None, subscribe=lambda it: listeners.append(it) or list)

    async def follow():
        async for _ in snapshots(store, lambda: asyncio.sleep(0, False)):
            pass

    following = asyncio.create_task(follow())
    await asyncio.sleep(0.1)  # Past the first frame, it waits for a change.
    listeners[0]()
    for _ in range(ticks):
        await asyncio.sleep(0)
    following.cancel()
    await until(following.cancelled)
