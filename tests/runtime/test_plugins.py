import asyncio

import pytest
from msgspec.structs import replace

from treadle import (
    Agent,
    ConfigError,
    ContextOverflow,
    Model,
    PluginEvent,
    Provider,
    ScriptedModel,
    TextDelta,
    ToolCall,
    plugin,
    tool,
)

ADD = ToolCall("1", "add", {"a": 1, "b": 2})


def add(a: int, b: int) -> int:
    return a + b


class Part:
    """Provides a service of its own name, and notes when it comes and goes."""

    def __init__(self, name, notes, *needs):
        self.__name__, self.notes, self.needs = name, notes, needs

    def setup(self, host):
        self.notes.append(f"+{self.__name__}{''.join(map(host.service, self.needs))}")
        host.provide(self.__name__, self.__name__.upper())
        host.on_dispose(lambda: self.notes.append(f"-{self.__name__}"))


def everything(host):
    host.tool(add)
    host.prompt("Extra.")
    host.model("extra-model", ScriptedModel())
    host.provider(Provider("extra", base_url="http://127.0.0.1/v1"))
    host.provide("extra", 1)
    host.command("extra", lambda session, rest: rest)
    host.on_stop(lambda turn: "Go on.")


async def assert_nothing_is_left(agent, model):
    assert (await agent.run("Hi")).text == "Done."
    assert (model.requests[-1].system, model.requests[-1].tools) == ("", ())
    assert "extra" not in {*agent.services, *agent.commands}
    for name in ("extra-model", "extra:x"):
        with pytest.raises(ConfigError):
            Model(name)


async def test_plugins_load_by_need_and_are_disposed_in_reverse():
    notes = []
    plugins = [Part("c", notes, "a", "b"), Part("b", notes, "a"), Part("a", notes)]
    await Agent(ScriptedModel(), plugins=plugins).aclose()
    assert notes == ["+a", "+bA", "+cAB", "-c", "-b", "-a"]


async def test_unloading_takes_those_that_need_it_first_and_leaves_the_rest():
    notes = []
    a, b, c, d = Part("a", notes), Part("b", notes, "a"), Part("c", notes, "b"), Part("d", notes)
    agent = Agent(ScriptedModel(), plugins=[a, b, c, d])
    notes.clear()
    await agent.unload(a)
    assert notes == ["-c", "-b", "-a"]
    assert agent.services.keys() & set("abcd") == {"d"}
    with pytest.raises(ConfigError, match="not loaded"):
        await agent.unload(b)
    agent.load(b, a)
    assert notes[3:] == ["+a", "+bA"]


async def test_unloading_undoes_every_registration():
    agent = Agent(model := ScriptedModel("Done."), plugins=[everything])
    assert (Model("extra-model").name, Model("extra:x").name) == ("extra-model", "x")
    await agent.unload(everything)
    await assert_nothing_is_left(agent, model)


async def test_a_failed_load_leaves_nothing_registered():
    def broken(host):
        host.tool(tool(add, name="half"))
        raise RuntimeError("half way")

    agent, notes = Agent(model := ScriptedModel("Done.")), []
    with pytest.raises(RuntimeError, match="half way"):
        agent.load(everything, Part("a", notes), broken)
    await assert_nothing_is_left(agent, model)
    await agent.aclose()
    assert notes == ["+a", "-a"]


async def asynchronous(host): ...


@pytest.mark.parametrize(
    ("plugins", "problem"),
    [
        ([plugin(needs=["db"])(lambda host: None)], "needs 'db'"),
        ([Part("a", [], "b"), Part("b", [], "a")], "a needs 'b'; b needs 'a'"),
        ([Part("a", []), lambda host: host.service("a")], "add it to its needs"),
        ([Part("a", []), Part("a", [])], "already exists"),
        ([Part], "not a plugin"),
        ([asynchronous], "on_start"),
    ],
)
def test_a_stack_that_cannot_load_names_the_plugins(plugins, problem):
    with pytest.raises(ConfigError, match=problem):
        Agent(ScriptedModel(), plugins=plugins)


async def test_a_plugin_can_come_and_go_within_a_turn():
    def adder(host):
        host.tool(add)

    async def switch() -> None:
        await agent.unload(adder) if "add" in [it.name for it in agent.all_tools()] else agent.load(
            adder
        )

    flip = ToolCall("2", "switch", {})
    agent = Agent(model := ScriptedModel(flip, ADD, flip, ADD, "Done."), tools=[switch])
    result = await agent.run("Hi")
    assert [len(request.tools) for request in model.requests] == [1, 2, 2, 1, 1]
    assert [call.outcome for call in result.calls] == ["ok", "ok", "ok", "invalid"]


async def test_hooks_run_in_the_order_of_a_turn():
    notes = []

    def wrapping(name):
        async def hook(*given):
            notes.append(f"<{name}")
            value = await given[-1](*given[1:-1])
            notes.append(f"{name}>")
            return value

        return hook

    def noting(host):
        host.on_start(lambda: notes.append("start"))
        host.around_turn(wrapping("turn"))
        host.prompt(lambda turn: notes.append("prompt"))
        host.before_step(lambda turn: notes.append("step"))
        host.around_request(wrapping("request"))
        host.policy(lambda *_: notes.append("policy") or True)
        host.around_call(wrapping("outer"))
        host.around_call(wrapping("inner"))
        host.on_audit(lambda record: notes.append("audit"))
        host.on_stop(lambda turn: notes.append("stop"))
        host.on_flush(lambda: notes.append("flush"))
        host.on_dispose(lambda: notes.append("dispose"))

    async with Agent(ScriptedModel(ADD, "3"), tools=[add], plugins=[noting]) as agent:
        await agent.run("Hi")
    assert " ".join(notes) == (
        "start <turn prompt step <request request> policy audit <outer <inner inner> outer> audit "
        "step <request request> stop turn> flush flush dispose"
    )


async def test_hooks_can_change_requests_results_and_endings():
    def meddling(host):
        host.prompt(lambda turn: f"Session of {turn.config.name}.")
        host.on_stop(lambda turn: "Say more." if len(turn.progress.replies) < 3 else None)

        @host.around_request
        async def shout(turn, request, send):
            return await send(replace(request, system=request.system.upper()))

        @host.around_call
        async def scale(call, run):
            return await run() * 10 + call.arguments["a"]

    model = ScriptedModel(ADD, "Short.", "Longer.")
    result = await Agent(model, tools=[add], plugins=[meddling]).run("Hi")
    assert (result.text, result.calls[0].text) == ("Longer.", "31")
    assert model.requests[0].system == "SESSION OF AGENT."
    assert "Say more." in model.requests[2].messages[-1].text


async def test_a_policy_refuses_with_its_reason():
    agent = Agent(
        ScriptedModel(), tools=[add], plugins=[lambda host: host.policy(lambda *_: "No.")]
    )
    (call,) = (await agent.call("add", ADD.arguments)).calls
    assert (call.outcome, "No." in call.text) == ("denied", True)


async def test_an_overflow_is_tried_again_if_a_hook_makes_room():
    def roomy(host):
        host.on_overflow(lambda turn, error: True)

    model = ScriptedModel(ContextOverflow("Too long."), "It fits.")
    assert (await Agent(model, plugins=[roomy]).run("Hi")).text == "It fits."


async def test_listeners_hear_the_log_the_stream_and_requests():
    logged, live, asked = [], [], []

    def listening(host):
        host.on_event(lambda session, event: logged.append((session, event)))
        host.on_stream(lambda session, event: live.append(event))
        host.on_approval(asked.append)
        host.before_step(lambda turn: turn.record(PluginEvent("steps", len(turn.progress.replies))))

    model, tools = ScriptedModel(["Adding.", ADD]), [tool(add, approval=True)]
    session = Agent(model, tools=tools, plugins=[listening], store="memory").session("s")
    result = await session.run("Hi")
    assert logged == [("s", event) for event in await session.events()]
    assert TextDelta("Adding.") in live
    assert asked == list(result.pending) != []
    assert (await session.state()).plugin_data == {"steps": 0}


@pytest.mark.parametrize(
    "hook", ["on_event", "on_stream", "on_approval", "on_audit", "on_flush", "on_dispose"]
)
async def test_a_listener_that_raises_breaks_neither_the_run_nor_the_others(hook, caplog):
    heard = []

    def listening(host):
        for listener in (lambda *_: 1 / 0, lambda *news: heard.append(news), lambda *_: 1 / 0):
            getattr(host, hook)(listener)

    model, tools = ScriptedModel(ADD, "3"), [tool(add, approval=True, read_only=True)]
    async with Agent(model, tools=tools, plugins=[listening], approver=lambda _: True) as agent:
        assert (await agent.run("Hi")).text == "3"
    assert heard
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("hook", ["prompt", "before_step", "around_request", "on_stop"])
async def test_a_hook_that_raises_fails_the_turn_and_keeps_the_session(hook):
    def broken(host):
        getattr(host, hook)(lambda *_: 1 / 0)

    agent = Agent(ScriptedModel("Fine.", "Fine."), plugins=[broken], store="memory")
    with pytest.raises(ZeroDivisionError):
        await agent.run("Hi", session="s")
    await agent.unload(broken)
    assert (await agent.run("Again", session="s")).text == "Fine."


async def test_a_start_that_fails_is_tried_again_and_one_that_works_runs_once():
    attempts = []

    def connecting(host):
        @host.on_start
        async def connect():
            attempts.append(1)
            await asyncio.sleep(0)
            if len(attempts) == 1:
                raise OSError("not yet")
            host.tool(add)

    agent = Agent(model := ScriptedModel("One.", "Two."), plugins=[connecting])
    with pytest.raises(OSError, match="not yet"):
        await agent.run("Hi")
    await asyncio.gather(agent.run("Hi"), agent.run("Hi"))
    assert len(attempts) == 2
    assert [len(request.tools) for request in model.requests] == [1, 1]
