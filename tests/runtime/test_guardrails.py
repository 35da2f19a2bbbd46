import asyncio
from dataclasses import dataclass

import pytest

from tests.support.server import Call
from treadle import (
    Agent,
    Blocked,
    ConfigError,
    Context,
    Image,
    LimitReached,
    Message,
    Pricing,
    Reply,
    ScriptedModel,
    Text,
    ToolError,
    Usage,
    tool,
)
from treadle.plugins import AskUser


def no_secrets(text):
    if "hunter2" in text:
        raise Blocked("That looks like a password.")


@pytest.mark.parametrize("way", ["run", "send", "steer", "answer"])
async def test_blocked_input_reaches_no_model_now_or_later(make_agent, server, bank, way):
    first = {
        "steer": [Call("refund", {"order": "1"})],
        "answer": [Call("ask_user", {"question": "?"})],
    }
    options = {"tools": [bank.refund()], "plugins": [AskUser()], "check_input": [no_secrets]}
    session = make_agent(*first.get(way, ()), **options).session("s")
    bank.open.clear()
    if way in first:
        await session.send("Go")
        await (bank.entered.wait() if way == "steer" else session.wait())
    with pytest.raises(Blocked, match="password"):
        await getattr(session, "run" if way == "answer" else way)("It is hunter2")
        bank.open.set()
        await session.wait()
    with pytest.raises(Blocked):
        await session.resume()
    assert (await session.run("Sorry")).text == "Done."
    assert "hunter2" not in repr([it.body for it in server.requests])


async def test_a_replacement_is_what_history_keeps(make_agent, server):
    async def mask(text, context: Context):
        return text.replace("4111", context.deps)

    def count(message: Message):
        seen.append(len(message.parts))

    seen, image = [], Image(b"\x89PNG\r\n\x1a\n")
    agent = make_agent(check_input=[mask, count], deps="****")
    await agent.run(["Card 4111", image], session="s")
    await make_agent().run("And?", session="s")
    assert (server.requests[-1].user_texts, seen) == (["Card ****", "And?"], [2])


@pytest.mark.parametrize("side", ["check_input", "check_output"])
async def test_a_check_that_returns_a_boolean_lets_nothing_through(make_agent, side):
    with pytest.raises(ConfigError, match="raise Blocked"):
        await make_agent(**{side: [lambda text: False]}).run("Hi")


async def test_output_that_has_not_passed_reaches_nobody(make_agent, server, bank):
    def check(text):
        if "rude" in text:
            raise ToolError("Be polite.")
        no_secrets(text)
        return text.upper()

    script = (
        ["First hunter2", Call("refund", {"order": "1"})],
        "rude words",
        "fine",
        "It is hunter2",
    )
    session, heard = (
        make_agent(*script, tools=[bank.refund()], check_output=[check]).session("s"),
        [],
    )
    async with session.stream("Go") as run:
        heard += [event async for event in run]
    with pytest.raises(Blocked) as blocked:
        await session.run("Again")
    assert (run.result.text, len(run.result.charges), len(blocked.value.result.charges)) == (
        "FINE",
        3,
        1,
    )
    assert "Be polite" in server.requests[2].last
    for view in (heard, await session.events(), blocked.value.result.text):
        assert not any(word in repr(view) for word in ("hunter2", "rude words", "'fine"))


async def test_an_answer_in_pieces_is_checked_whole():
    pieces = [Reply((Text("It is hun"),), finish_reason="length"), "ter2"]
    session = Agent(ScriptedModel(*pieces), check_output=[no_secrets]).session()
    with pytest.raises(Blocked):
        await session.run("Go")
    assert "hun" not in repr(await session.events())


@dataclass
class Quote:
    cents: int


async def test_a_check_gets_and_replaces_the_typed_output(make_agent):
    def cap(quote):
        return Quote(min(quote.cents, 100))

    agent = make_agent("not JSON", '{"cents": 500}', output=Quote, check_output=[cap])
    assert (await agent.run("Go")).output == Quote(100)


async def test_a_model_that_never_passes_is_stopped(make_agent):
    def never(text):
        raise ToolError("No.")

    with pytest.raises(LimitReached, match="checks"):
        await make_agent(check_output=[never]).run("Go")


def dollar(text):
    return Reply((Text(text),), Usage(1_000_000, 0), pricing=Pricing(1, 1))


async def test_a_check_may_be_an_agent_whose_cost_counts():
    guard = Agent(ScriptedModel(dollar("true"), dollar("false")), name="guard", output=bool)
    agent = Agent(ScriptedModel(dollar("Hi.")), check_input=[guard])
    assert (await agent.run("Hello")).cost == 2
    with pytest.raises(Blocked, match="guard") as blocked:
        await agent.run("Hello")
    assert blocked.value.result.cost == 1


async def test_a_tool_can_end_the_turn_with_its_typed_value(make_agent, server):
    @tool(ends_turn=True)
    async def quote(cents: int) -> Quote:
        await asyncio.sleep(0)
        if cents < 0:
            raise ToolError("Too low.")
        return Quote(cents)

    agent = make_agent(Call("quote", {"cents": -1}), Call("quote", {"cents": 5}), tools=[quote])
    result = await agent.run("Go", session="s")
    assert (result.output, len(server.requests)) == (Quote(5), 2)
    assert (await make_agent(tools=[quote]).session("s").wait()).output == Quote(5)
    assert (await agent.run("Thanks", session="s")).output == "Done."
