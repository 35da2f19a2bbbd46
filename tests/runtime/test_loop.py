import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import pytest

from tests.support.server import PROTOCOLS, Answer, Call, Fail, Server, Think
from treadle import (
    Agent,
    CallFinished,
    CallStarted,
    ConfigError,
    Context,
    File,
    Image,
    LimitReached,
    Message,
    ModelError,
    Pricing,
    Principal,
    Prompt,
    ReasoningDelta,
    Retrying,
    Settings,
    System,
    TextDelta,
    TreadleError,
    past_request,
    tool,
)
from treadle.plugins import Todos

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)


def add(a: int, b: int) -> int:
    return a + b


def endless_sums():
    numbers = count()
    return lambda seen: Call("add", {"a": next(numbers), "b": 1})


@every_protocol
async def test_a_tool_loop_streams_reasoning_calls_and_text(make_agent, server, protocol):
    script = [Think("Adding."), Call("add", {"a": 1, "b": 2})], "It is three."
    agent = make_agent(*script, protocol=protocol, tools=[add], instructions="Be exact.")
    async with agent.stream("1 + 2?") as run:
        events = [event async for event in run]
    shown = (ReasoningDelta, CallStarted, CallFinished, TextDelta)
    assert tuple(dict.fromkeys(type(e) for e in events if isinstance(e, shown))) == shown
    assert "".join(e.text for e in events if isinstance(e, TextDelta)) == "It is three."
    assert (run.result.status, run.result.output) == ("completed", "It is three.")
    assert [[call.text for call in step.calls] for step in run.result.steps] == [["3"], []]
    assert run.result.usage.output_tokens == 20
    assert (server.requests[1].system, server.requests[1].results) == ("Be exact.", ["3"])


async def test_only_what_the_user_set_is_sent(make_agent, server):
    await make_agent().run("Hi")
    assert server.requests[0].body.keys() == {"model", "messages", "stream", "stream_options"}
    assert server.requests[0].body["messages"] == [{"role": "user", "content": "Hi"}]


async def test_a_session_remembers_and_a_bare_run_does_not(make_agent, server):
    agent = make_agent()
    await agent.run("one", session="s")
    await agent.run("alone")
    await make_agent().run("two", session="s")
    scratch = agent.session()
    await scratch.run("a")
    await scratch.run("b")
    heard = [request.user_texts for request in server.requests]
    assert heard == [["one"], ["alone"], ["one", "two"], ["a"], ["a", "b"]]
    assert [info.id for info in await agent.sessions()] == ["s"]


async def test_a_named_session_needs_a_store(make_agent):
    with pytest.raises(ConfigError, match="store="):
        await make_agent(store=None).run("Hi", session="s")


async def test_a_forced_tool_is_forced_once_and_then_the_model_answers(make_agent, server):
    agent = make_agent(Call("add", {"a": 1, "b": 1}), tools=[add])
    assert (await agent.run("Go", force_tool="add", session="s")).text == "Done."
    await agent.run("Again", session="s")
    assert [request.forced_tool for request in server.requests] == ["add", None, None]
    with pytest.raises(ConfigError, match="Did you mean 'add'"):
        await agent.run("Go", force_tool="ad")


async def test_settings_of_a_run_override_the_agents_and_the_models(make_agent, server):
    model = server.model(temperature=0.1, top_p=0.1, seed=1)
    agent = make_agent(model=model, settings=Settings(top_p=0.2, seed=2))
    await agent.run("Hi", settings=Settings(seed=3))
    assert [server.requests[0].body[key] for key in ("temperature", "top_p", "seed")] == [
        0.1,
        0.2,
        3,
    ]
    with pytest.raises(ConfigError, match="max_steps"):
        await agent.run("Hi", max_step=3)


async def test_instructions_can_depend_on_the_run(make_agent, server):
    def instructions(context: Context):
        example = Message("user", "Ping"), Message("assistant", "Pong")
        return Prompt(System(f"{context.principal.id} is in {context.deps}."), add, *example)

    agent = make_agent(Call("add", {"a": 2, "b": 2}), instructions=instructions)
    await agent.run("Hi", principal=Principal("ann", ["tools:*"]), deps="Oslo")
    seen = server.requests[1]
    assert (seen.system, seen.user_texts, seen.results) == (
        "ann is in Oslo.",
        ["Ping", "Hi"],
        ["4"],
    )


@pytest.mark.parametrize(
    ("limit", "steps"),
    [({}, 100), ({"max_steps": 3}, 3), ({"max_total_tokens": 1}, 1), ({"max_cost": 25.0}, 3)],
)
async def test_a_limit_raises_with_the_work_so_far(make_agent, server, limit, steps):
    server.default = endless_sums()
    agent = make_agent(model=server.model(pricing=Pricing(0, 1e6)), tools=[add])
    with pytest.raises(LimitReached, match=next(iter(limit), "max_steps")) as raised:
        await agent.run("Go", session="s", **limit)
    result = raised.value.result
    assert (len(result.steps), len(result.calls), result.cost) == (steps, steps, 10.0 * steps)
    server.default = "Stopped."
    assert (await agent.run("Stop", session="s")).text == "Stopped."


async def test_the_time_limit_breaks_into_a_reply(make_agent):
    agent = make_agent(Answer("Half a", fault="hang"), max_seconds=1)
    with pytest.raises(LimitReached, match="max_seconds") as raised:
        await agent.run("Go", session="s")
    assert raised.value.result.text == "Half a"


async def test_an_unknown_price_is_none_and_cannot_be_limited(make_agent, server):
    assert (await make_agent().run("Hi")).cost is None
    with pytest.raises(ConfigError, match="no known price"):
        await make_agent(max_cost=1).run("Hi")
    assert len(server.requests) == 1


async def test_a_retried_request_repeats_no_tool_and_runs_no_broken_reply(make_agent, bank):
    first, second = Call("refund", {"order": "1"}), Call("refund", {"order": "2"})
    script = first, Fail(429), Answer(["Now", second], fault="drop")
    async with make_agent(*script, tools=[bank.refund()]).stream("Go") as run:
        retries = [event async for event in run if isinstance(event, Retrying)]
    assert (len(retries), bank.refunds, run.result.text) == (2, ["1"], "Done.")


async def test_resume_carries_a_failed_turn_on(make_agent, server, bank):
    agent = make_agent(Call("refund", {"order": "1"}), Fail(400, "No."), tools=[bank.refund()])
    with pytest.raises(ModelError, match="No") as raised:
        await agent.run("Go", session="s")
    assert [call.outcome for call in raised.value.result.calls] == ["ok"]
    with pytest.raises(ModelError, match="No"):
        await make_agent().session("s").wait()
    assert (await agent.session("s").resume()).text == "Done."
    assert (bank.refunds, server.requests[-1].user_texts) == (["1"], ["Go"])


@every_protocol
async def test_an_answer_cut_by_the_token_cap_is_continued(make_agent, protocol):
    agent = make_agent(Answer("One, ", "length"), Answer("two, ", "length"), "3", protocol=protocol)
    assert (await agent.run("Count")).text == "One, two, 3"


async def test_an_answer_that_is_always_cut_never_passes_for_complete(make_agent, server):
    server.default = Answer("la ", "length")
    with pytest.raises(LimitReached, match="max_continuations") as raised:
        await make_agent(max_continuations=2).run("Sing")
    assert raised.value.result.text == "la la la "


@pytest.mark.parametrize("protocol", ["anthropic", "gemini"])
async def test_a_paused_reply_is_resumed_with_no_new_message(make_agent, server, protocol):
    agent = make_agent(Answer("Searching. ", "pause"), "Found.", protocol=protocol)
    result = await agent.run("Look")
    assert (result.text, result.usage.output_tokens) == ("Searching. Found.", 20)
    assert server.requests[1].user_texts == ["Look"]


async def test_continue_when_replaces_the_test_for_a_pause(make_agent):
    agent = make_agent("One...", "two.", continue_when=lambda reply: reply.text.endswith("..."))
    assert (await agent.run("Count")).text == "One...two."


@every_protocol
async def test_an_empty_reply_is_asked_again_and_then_an_error(make_agent, protocol):
    agent = make_agent("", "Here.", "", Think("Hm."), " ", protocol=protocol)
    assert (await agent.run("Hi", session="s")).text == "Here."
    with pytest.raises(ModelError, match="empty"):
        await agent.run("Hi", session="s")
    assert (await agent.run("Hi", session="s")).text == "Done."


@every_protocol
async def test_a_silent_refusal_is_an_error(make_agent, protocol):
    agent = make_agent(Answer("", "refusal"), protocol=protocol)
    with pytest.raises(ModelError, match="refused"):
        await agent.run("Hi", session="s")
    assert (await agent.run("Hi", session="s")).text == "Done."


async def test_a_refusal_in_words_is_marked(make_agent):
    result = await make_agent(Answer("I cannot.", "refusal")).run("Hi")
    assert (result.text, result.finish_reason) == ("I cannot.", "refusal")


@dataclass
class Total:
    value: int
    exact: bool


@every_protocol
async def test_typed_output_beside_tools_is_corrected(make_agent, server, protocol):
    script = Call("add", {"a": 1, "b": 2}), '{"value": 3}', '```json\n{"value":3,"exact":true}\n```'
    result = await make_agent(*script, protocol=protocol, tools=[add], output=Total).run("Sum")
    assert result.output == Total(3, True)
    assert "exact" in server.requests[-1].last


async def test_typed_output_of_any_type_is_asked_for_a_bounded_number_of_times(make_agent, server):
    agent = make_agent('{"value": [1, "2"]}', output=list[int])
    assert (await agent.run("List")).output == [1, 2]
    with pytest.raises(LimitReached, match="output type"):
        await agent.run("List")
    assert len(server.requests) == 1 + 4


@every_protocol
async def test_a_refused_image_becomes_a_note(make_agent, server, protocol):
    server.images = False
    agent = make_agent(protocol=protocol)
    await agent.run(["What is it?", Image(b"\x89PNG", name="cat.png")], session="s")
    await agent.run("And now?", session="s")
    assert "cat.png" in " ".join(server.requests[-1].user_texts)
    assert len(server.refused) == 1


@every_protocol
async def test_a_text_file_reaches_the_model_as_text(make_agent, server, protocol):
    table = File("\ufeffå,b\r\n".encode(), "text/csv", name="t.csv")
    tools = [tool(lambda: table, name="export")]
    await make_agent(Call("export"), protocol=protocol, tools=tools).run(["Read it.", table])
    seen = server.requests[-1]
    assert seen.media == 0
    assert all("t.csv" in text and "]\nå,b" in text for text in (seen.user_texts[-1], seen.last))


async def test_signed_reasoning_survives_new_instructions_and_another_provider(make_agent, server):
    thinking = [Think("Hm."), Call("add", {"a": 1, "b": 2})]
    turns = [("anthropic", "A"), ("anthropic", "A"), ("anthropic", "B"), ("gemini", "B")]
    for protocol, instructions in turns:
        agent = make_agent(thinking, protocol=protocol, tools=[add], instructions=instructions)
        await agent.run("Sum", session="s")
    assert [request.signatures for request in server.requests[:6]] == [0, 1, 1, 2, 0, 1]


@every_protocol
async def test_every_past_request_is_rebuilt_exactly(make_agent, server, protocol):
    model = server.model(protocol, max_tokens=500)
    script = [Think("Hm."), Call("add", {"a": 1, "b": 2})], "3"
    await make_agent(*script, model=model, tools=[add]).run("Sum", session="s", force_tool="add")
    agent = make_agent(protocol=protocol, instructions="New.", tools=[add], strategy="xml")
    await agent.run("More", session="s")
    events = await agent.session("s").events()
    rebuilt = [
        model.prepare(request) for model, request in map(past_request, [events] * 3, (1, 2, 3))
    ]
    assert [prepared.body for prepared in rebuilt] == [seen.body for seen in server.requests]


async def test_one_agent_serves_many_runs_at_once(make_agent, server):
    server.default = lambda seen: seen.last.upper()
    agent = make_agent()
    results = await asyncio.gather(*(agent.run(f"n{n}", session=f"s{n}") for n in range(50)))
    assert [result.text for result in results] == [f"N{n}" for n in range(50)]


async def test_run_sync_works_twice_from_threads_and_inside_a_loop():
    with Server(default=lambda seen: seen.last) as server:
        agent = Agent(server.model(), store="memory")
        assert [agent.run_sync(text, session="s").text for text in "ab"] == ["a", "b"]
        with ThreadPoolExecutor(4) as pool:
            assert [result.text for result in pool.map(agent.run_sync, "cdef")] == [*"cdef"]
        await agent.run("g", session="s")
        assert server.requests[-1].user_texts == ["a", "b", "g"]
        await agent.aclose()


def test_run_sync_works_inside_a_tool_of_run_sync():
    async def ask() -> str:
        return inner.run_sync(threading.current_thread().name).text

    with Server(Call("ask"), "Inner.", lambda seen: seen.last) as server:
        inner = Agent(server.model())
        assert Agent(server.model(), tools=[ask]).run_sync("Go").text == "Inner."


async def test_a_closed_agent_says_so_and_can_be_opened_again(make_agent, server):
    agent = make_agent(tools=[add], plugins=[Todos()])
    for _ in range(2):
        async with agent:
            await agent.run("Hi", session="s")
        with pytest.raises(ConfigError, match="closed"):
            await agent.run("Hi")
    assert [seen.tools for seen in server.requests] == [["add", "write_todos"]] * 2


async def test_resume_after_a_limit_counts_anew(make_agent):
    session = make_agent(Call("add", {"a": 1, "b": 1}), tools=[add], max_steps=1).session("s")
    with pytest.raises(LimitReached):
        await session.run("Go")
    assert (await session.resume()).text == "Done."


@every_protocol
async def test_resume_goes_on_with_an_answer_that_broke_off(make_agent, server, protocol):
    script = Answer("One, ", "length"), Answer("two, ", fault="drop"), "three."
    session = make_agent(*script, model=server.model(protocol, max_retries=0)).session("s")
    with pytest.raises(ModelError):
        await session.run("Count")
    assert (await session.resume()).text == "One, two, three."
    assert server.requests[-1].turns[-1][0] == "user"


async def test_a_hook_that_hides_an_error_still_ends_the_turn(make_agent):
    async def quietly(turn, run):
        with suppress(ModelError):
            await run()

    agent = make_agent(Fail(400), plugins=[lambda host: host.around_turn(quietly)])
    with pytest.raises(TreadleError, match="around_turn"):
        await agent.run("Go", session="s")
    assert (await agent.run("Again", session="s")).text == "Done."


async def test_settings_are_checked_when_they_are_given(make_agent):
    agent = make_agent(max_total_tokens=1e6, busy_timeout=0)
    await agent.run("Hi", session="s", settings=Settings(max_tokens=1e3))
    for bad in ({"max_steps": "many"}, {"approval_ttl": None}, {"tools": add}, {"scopes": "x"}):
        with pytest.raises(ConfigError, match=next(iter(bad))):
            make_agent(**bad)
    with pytest.raises(ConfigError, match="fixed"):
        agent.instructions = "New."
