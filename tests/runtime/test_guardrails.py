import asyncio
from dataclasses import dataclass
from datetime import timedelta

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
    Principal,
    Reply,
    ScriptedModel,
    Text,
    ToolError,
    Usage,
    export_session,
    tool,
)
from treadle.plugins import AskUser, CodeMode, Memory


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
    assert b"hunter2" not in await export_session(session.store, "s")


@pytest.mark.parametrize("way", ["run", "send", "steer", "schedule", "answer", "member"])
async def test_what_a_check_masks_is_never_stored(make_agent, server, tmp_path, way):
    checks = {"check_input": [lambda text: text.replace("5500-0042", "[card]")]}
    if way == "member":
        checks = {"handoffs": [make_agent(name="billing", **checks)]}
    first = {"answer": Call("ask_user", {"question": "?"}), "member": Call("transfer_to_billing")}
    agent = make_agent(plugins=[AskUser()], store=f"{tmp_path}/logs/", **checks)
    session, said = agent.session("s"), "Use 5500-0042"
    if way in first:
        server.script.append(first[way])
        waiting = await session.run("Go")
    if way == "answer":
        await session.answer(waiting.pending[0].id, said)
    elif way == "schedule":
        await session.send(said, at=timedelta())
        await agent.wake()
    else:
        for _ in range(2):  # A resend is still known for what it is.
            await getattr(session, "run" if way == "member" else way)(said, id="m")
    await session.wait()
    assert repr(server.requests[-1].body).count("Use [card]") == 1
    assert [it.title for it in await agent.sessions()] == ["Go" if way in first else "Use [card]"]
    stored = b"".join(it.read_bytes() for it in (tmp_path / "logs").rglob("*") if it.is_file())
    assert b"[card]" in stored and b"5500-0042" not in stored


async def test_a_message_whose_check_fails_is_not_accepted(make_agent):
    session = make_agent(check_input=[lambda text: 1 / 0]).session("s")
    with pytest.raises(ZeroDivisionError):
        await session.send("It is hunter2")
    assert await session.events() == []


async def test_max_seconds_bounds_a_check_that_hangs(make_agent):
    async def hangs(text):
        await asyncio.Event().wait()

    with pytest.raises(LimitReached, match="checks"):
        await make_agent(check_input=[hangs]).run("Hi", max_seconds=0.01)


async def test_a_run_raises_the_very_error_of_its_check(make_agent):
    class OffTopic(Blocked):
        pass

    def check(text):
        raise OffTopic

    with pytest.raises(OffTopic):
        await make_agent(check_input=[check]).run("Hi")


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


async def test_a_blocked_message_gives_no_title_and_logs_no_error(make_agent, caplog):
    agent = make_agent(check_input=[no_secrets])
    await agent.session("s").send("It is hunter2")
    with pytest.raises(Blocked):
        await agent.session("s").wait()
    await agent.run("Where is my parcel?", session="s")
    assert ([it.title for it in await agent.sessions()], caplog.text) == (
        ["Where is my parcel?"],
        "",
    )


def guarding(way, error):
    def check(result):
        raise error

    async def hook(call, run):
        check(await run())

    if way == "check":
        return {"check_result": [check]}
    return {"plugins": [lambda host: host.around_call(hook)]}


@pytest.mark.parametrize("way", ["check", "hook"])
@pytest.mark.parametrize("error", [Blocked("No."), ToolError("Too private."), KeyError("bug")])
async def test_a_withheld_result_is_of_a_call_that_ran(make_agent, server, bank, way, error):
    refund, tools = Call("refund", {"order": "7"}), [bank.refund(once_per=["order"])]
    agent = make_agent(refund, tools=tools, **guarding(way, error))
    if isinstance(error, Blocked):
        with pytest.raises(Blocked) as blocked:
            await agent.run("Go", session="s")
        result = blocked.value.result
        assert len(server.requests) == 1
    else:
        result = await agent.run("Go", session="s")
    broke = way == "hook" and isinstance(error, KeyError)  # As a commit around the tool might.
    assert result.calls[0].outcome == ("unknown" if broke else "ok")
    assert len(await agent.unsettled()) == broke
    assert ("Too private." in result.calls[0].text) == isinstance(error, ToolError)
    assert b"refunded" not in await export_session(agent.open_store, "s")
    server.script.append(refund)
    assert ((await agent.run("Again", session="s")).status, bank.refunds) == ("waiting", ["7"])


async def test_a_hook_may_block_a_call_before_it_runs(make_agent, bank):
    async def hook(call, run):
        raise Blocked("No.")

    plugins = [lambda host: host.around_call(hook)]
    agent = make_agent(Call("refund", {"order": "7"}), tools=[bank.refund()], plugins=plugins)
    with pytest.raises(Blocked):
        await agent.run("Go", session="s")
    assert (bank.refunds, await agent.unsettled()) == ([], [])


async def test_a_check_may_replace_a_result_and_a_tools_own_blocked_is_a_failure(make_agent, bank):
    @tool(read_only=True)
    def nested():
        raise Blocked("An inner agent's.")

    calls = [Call("refund", {"order": "7"}), Call("nested")]
    masks = [lambda result, call: f"{call.tool.name}: {result.replace('7', '*')}"]
    result = await make_agent(calls, tools=[bank.refund(), nested], check_result=masks).run("Go")
    assert (result.calls[0].text, result.calls[1].outcome) == ("refund: refunded *", "error")


async def test_a_script_cannot_go_on_past_a_blocked_result(make_agent, bank):
    code = "for id in 'ab':\n  try:\n    await refund(order=id)\n  except Exception:\n    pass"
    options = {"tools": [bank.refund()], "plugins": [CodeMode()], **guarding("check", Blocked())}
    with pytest.raises(Blocked):
        await make_agent(Call("run_code", {"code": code}), **options).run("Go", session="s")
    assert bank.refunds == ["a"]


class SlowCheck:
    """Holds each message that begins with "Slow" until `go` is set."""

    def __init__(self):
        self.entered, self.go = asyncio.Event(), asyncio.Event()

    async def check(self, text):
        if text.startswith("Slow"):
            self.entered.set()
            await self.go.wait()


@pytest.mark.parametrize("id", [None, "m"])
@pytest.mark.parametrize("way", ["run", "send", "steer"])
async def test_a_cancel_reaches_a_message_that_is_being_checked(make_agent, server, way, id):
    slow = SlowCheck()
    agent = make_agent(check_input=[slow.check])
    sending = asyncio.create_task(getattr(agent.session("s"), way)("Slow refund", id="m"))
    await slow.entered.wait()
    await agent.session("s").cancel(id)
    slow.go.set()
    await sending
    assert ((await agent.session("s").wait()).status, server.requests) == ("cancelled", [])
    assert (await agent.run("Hello", session="s")).status == "completed"


@pytest.mark.parametrize(
    ("way", "id", "ends", "requests"),
    [
        ("send", None, ["cancelled", "completed"], 2),
        ("steer", None, ["cancelled", "cancelled"], 1),
        ("steer", "m", ["completed", "cancelled"], 2),
    ],
)
async def test_a_cancel_behind_a_running_turn(make_agent, server, bank, way, id, ends, requests):
    slow = SlowCheck()
    options = {"tools": [bank.refund()], "check_input": [slow.check]}
    session = make_agent(Call("refund", {"order": "1"}), **options).session("s")
    bank.open.clear()
    await session.send("Go")
    await bank.entered.wait()
    sending = asyncio.create_task(getattr(session, way)("Slow thought", id="m"))
    await slow.entered.wait()
    await session.cancel(id)
    slow.go.set()
    await sending
    bank.open.set()
    await session.wait()
    assert [it.ended.status for it in (await session.state()).turns] == ends
    assert len(server.requests) == requests


async def test_a_quick_check_does_not_overtake_a_slow_one(make_agent):
    slow = SlowCheck()
    session = make_agent(check_input=[slow.check]).session("s")
    first = asyncio.create_task(session.send("Slow: book room 4", id="a"))
    await slow.entered.wait()
    second = asyncio.create_task(session.send("No, room 5", id="b"))
    await asyncio.wait([second], timeout=0.1)
    slow.go.set()
    await asyncio.gather(first, second)
    assert list((await session.state()).inputs) == ["a", "b"]


async def test_an_agent_as_a_check_runs_no_prompt_hook_before_the_session_begins():
    judge = Agent(ScriptedModel('{"value": true}'), name="judge", output=bool)
    agent = Agent(ScriptedModel("Hi."), plugins=[Memory()], check_input=[judge], store="memory")
    ann = Principal("ann", ["tools:*"])
    assert (await agent.run("Hello", session="s", principal=ann)).text == "Hi."
