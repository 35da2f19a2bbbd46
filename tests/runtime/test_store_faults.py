"""A store that fails, or a task that is cancelled, at every append of a turn."""

import asyncio
from contextlib import suppress
from itertools import count

import pytest

from tests.support.server import Call
from treadle import (
    Agent,
    CallFinished,
    CallStarted,
    CancelAsked,
    ModelAdapter,
    StoreError,
    ToolCall,
    ToolResult,
    TurnStarted,
    tool,
)
from treadle.sessions.stores.memory import MemoryStore

REFUND = Call("refund", {"order": "1"})
DELEGATE = Call("clerk", {"task": "Refund it"})


class Faulty(MemoryStore):
    """`fault(events)` is asked before each append: "fail", "fail after writing", or nothing."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    async def append(self, session, events, **options):
        await asyncio.sleep(0)
        fault = self.fault(events)
        written = None if fault == "fail" else await super().append(session, events, **options)
        if fault:
            raise StoreError("The disk hiccuped.")
        return written


class Persistent(ModelAdapter):
    """Makes its calls, and makes again those that did not succeed, a few times."""

    def __init__(self, *names):
        self.names = names

    async def stream(self, request):
        parts = [part for message in request.messages for part in message.parts]
        results = [part for part in parts if isinstance(part, ToolResult)]
        done = {result.name for result in results if not result.is_error}
        left = [name for name in self.names if name not in done and len(results) < 4]
        for piece in [ToolCall("", name, {"task": "t"}) for name in left] or ["Done."]:
            yield piece


def three_deep(store, effects):
    async def ship(task: str) -> None:
        effects.append("ship")

    @tool(approval=True)
    async def refund(task: str) -> None:
        effects.append("refund")

    clerk = Agent(Persistent("ship", "refund"), name="clerk", tools=[ship, refund])
    manager = Agent(Persistent("clerk"), name="manager", tools=[clerk])
    return Agent(Persistent("manager"), tools=[manager], store=store, busy_timeout=5).session("s")


async def carry_through(session, first):
    await first
    while pending := await session.pending():
        await session.decide(pending[0].id, "identical" not in pending[0].reason)
        await session.resume()


async def break_at(moment, fault, then):
    """Return whether the turn had that many appends."""
    appends, effects, over = count(1), [], False

    def at_the_moment(events):
        number = next(appends)
        if over or number < moment or (number > moment and fault != "crash"):
            return None
        if fault == "cancel":
            task.cancel()
            return None
        return "fail" if fault == "crash" else fault

    store = Faulty(at_the_moment)
    session = three_deep(store, effects)
    task = asyncio.create_task(carry_through(session, session.run("Go")))
    with suppress(StoreError, asyncio.CancelledError):
        await task
    over, reached = True, next(appends) > moment
    session = three_deep(store, effects)
    await carry_through(session, session.resume() if then == "resume" else session.run("Well?"))
    assert (await session.state()).turn is None, moment
    assert len(effects) == len(set(effects)), moment
    return reached


@pytest.mark.parametrize("then", ["resume", "message"])
@pytest.mark.parametrize("fault", ["crash", "fail", "fail after writing", "cancel"])
async def test_nothing_repeats_or_sticks_wherever_the_fault_comes(fault, then):
    moment = 1
    while await break_at(moment, fault, then):
        moment += 1
    assert moment > 30


def failing_once(kind):
    left = [kind]
    return Faulty(lambda events: type(events[0]) in left and left.pop() and "fail")


@pytest.mark.parametrize("kind", [TurnStarted, CallFinished])
async def test_a_background_turn_goes_on_after_a_passing_fault(make_agent, bank, kind):
    session = make_agent(REFUND, tools=[bank.refund()], store=failing_once(kind)).session("s")
    await session.send("Go")
    assert ((await session.wait()).text, bank.refunds) == ("Done.", ["1"])


@pytest.mark.parametrize("then", ["resume", "message", "fork"])
async def test_a_crashed_sub_agents_call_is_guarded_even_if_it_cannot_start(make_agent, bank, then):
    def office(*script, plugins=()):
        clerk = make_agent(name="clerk", tools=[bank.refund()], plugins=plugins)
        return make_agent(*script, tools=[clerk], store=store).session("s")

    store, starts = failing_once(CallFinished), iter([0, 1])
    with pytest.raises(StoreError):
        await office(DELEGATE, REFUND).run("Go")
    flaky = [] if then == "fork" else [lambda host: host.on_start(lambda: 1 / next(starts))]
    session = office(Call("clerk", {"task": "In other words"}), REFUND, plugins=flaky)
    session = await session.fork() if then == "fork" else session
    result = await (session.resume() if then == "resume" else session.run("Well?"))
    assert (result.status, bank.refunds) == ("waiting", ["1"])


@pytest.mark.parametrize(
    ("facts", "options", "shared"),
    [
        ({}, {}, True),
        ({"approval": lambda: False}, {}, False),
        ({"once_per": ["task"]}, {}, False),
        ({}, {"policies": [lambda *call: True]}, False),
    ],
)
async def test_a_reply_shares_an_append_with_its_start_unless_a_check_may_wait(
    facts, options, shared
):
    appends = []

    async def ship(task: str) -> None:
        assert "CallStarted" in appends[-1]

    store = Faulty(lambda events: appends.append([type(it).__name__ for it in events]))
    agent = Agent(Persistent("ship"), tools=[tool(ship, **facts)], store=store, **options)
    assert [call.outcome for call in (await agent.run("Go", session="s")).calls] == ["ok"]
    assert (["Replied", "CallStarted"] in appends) == shared


async def test_a_cancel_that_comes_with_the_shared_append_keeps_the_body_from_running():
    effects = []

    class Cancelling(MemoryStore):
        async def append(self, session, events, **options):
            if type(events[-1]) is CallStarted:
                await super().append(session, [CancelAsked()], after=options["after"])
            return await super().append(session, events, **options)

    async def ship(task: str) -> None:
        effects.append(task)

    agent = Agent(Persistent("ship"), tools=[ship], store=Cancelling())
    result = await agent.run("Go", session="s")
    assert (result.status, result.calls[0].outcome, effects) == ("cancelled", "not_run", [])
    assert await agent.unsettled() == []
