"""What senders and workers rely on in `Session`, with a dispatcher that only takes notes."""

import asyncio

import pytest

from tests.support.server import Call, Fail
from treadle import (
    Agent,
    CallStarted,
    ConfigError,
    Context,
    LimitReached,
    ModelError,
    Principal,
    Replied,
    SessionBusy,
    StoreError,
    TurnEnded,
    tool,
)
from treadle.runtime import Hopeless, Retries


class Notes:
    def __init__(self):
        self.sessions = asyncio.Queue()
        self.down = False

    async def dispatch(self, agent, session):
        if self.down:
            raise StoreError("The dispatcher is down.")
        self.sessions.put_nowait(session)

    async def serve(self, worker, call):
        """The result of a sender's call, once `worker` has done what the call dispatched."""
        sending = asyncio.ensure_future(call)
        assert await worker.session(await self.sessions.get()).work(lambda: False)
        return await sending


@pytest.fixture
def notes():
    return Notes()


@pytest.fixture
def sender(make_agent, notes):
    """It has no tools, so it could not have run a call itself."""
    return make_agent(notes, tools=[]).session("s")


@pytest.fixture
def worker(make_agent, notes):
    return make_agent(notes)


async def test_a_run_gets_the_workers_result(server, notes, sender, worker, warehouse):
    server.script += [Call("ship", {"order": "1"}), "Shipped."]
    result = await notes.serve(worker, sender.run("Ship it."))
    assert (result.text, result.calls[0].text, warehouse.shipped) == ("Shipped.", "did 1", ["1"])


async def test_a_stream_shows_only_its_own_turn(server, notes, sender, worker):
    server.script += ["First.", "Second."]
    await sender.send("One.")
    await notes.sessions.get()

    async def stream():
        async with sender.stream("Two.") as run:
            return [event.reply.text async for event in run if isinstance(event, Replied)]

    assert await notes.serve(worker, stream()) == ["Second."]


async def test_approvals_come_one_at_a_time(server, notes, sender, worker, warehouse):
    server.script += [[Call("refund", {"order": "1"}), Call("refund", {"order": "2"})]]
    first, second = (await notes.serve(worker, sender.run("Refund both."))).pending
    result = await notes.serve(worker, sender.approve(first.id))
    assert (result.status, [it.id for it in result.pending]) == ("waiting", [second.id])
    result = await notes.serve(worker, sender.reject(second.id))
    assert (result.status, warehouse.shipped) == ("completed", ["1"])


async def test_a_failure_reaches_the_sender_who_can_resume(server, notes, sender, worker):
    server.script += [Fail(400, "No such model.")]
    with pytest.raises(ModelError, match="No such model"):
        await notes.serve(worker, sender.run("Hi."))
    assert (await notes.serve(worker, sender.resume())).text == "Done."


async def test_a_cancel_reaches_a_running_call(server, notes, sender, worker, warehouse):
    server.script += [Call("ship", {"order": "1"})]
    warehouse.open.clear()
    running = asyncio.create_task(notes.serve(worker, sender.run("Ship it.")))
    await warehouse.entered.wait()
    await sender.cancel()
    result = await running
    assert (result.status, result.calls[0].outcome) == ("cancelled", "unknown")


async def test_a_run_whose_caller_has_gone_is_not_run(server, notes, sender, worker):
    running = asyncio.create_task(sender.run("Hi."))
    await notes.sessions.get()
    running.cancel()
    await asyncio.wait([running])
    assert (await notes.serve(worker, sender.wait())).status == "cancelled"
    assert server.requests == []


async def test_a_turn_that_yields_stays_open_for_the_next_worker(server, sender, worker, warehouse):
    server.script += [Call("ship", {"order": "1"})]
    await sender.send("Ship it.")
    assert not await worker.session("s").work(warehouse.entered.is_set)
    assert not any(isinstance(event, TurnEnded) for event in await sender.events())
    assert await worker.session("s").work(lambda: False)
    assert (server.requests[-1].results, warehouse.shipped) == (["did 1"], ["1"])


async def test_a_worker_that_yields_stops_waiting_for_the_claim(sender, worker):
    await sender.send("Hi.")
    claim = await sender.store.claim("s")
    with pytest.raises(SessionBusy):
        await worker.session("s").work(lambda: True)
    await sender.store.release(claim)


@pytest.mark.parametrize(("id", "texts"), [("1", ["One."]), ("2", ["One.", "Two."])])
async def test_what_was_never_dispatched_runs_with_the_next_send(
    server, notes, sender, worker, id, texts
):
    notes.down = True
    with pytest.raises(StoreError):
        await sender.send("One.", id="1")
    notes.down = False
    await notes.serve(worker, sender.run(texts[-1], id=id))
    assert server.requests[-1].user_texts == texts
    assert len(server.requests) == len(texts)


async def test_a_run_with_no_worker_ends_and_keeps_its_message(make_agent, notes, worker):
    session = make_agent(notes, busy_timeout=0.1).session("s")
    with pytest.raises(SessionBusy, match="treadle worker"):
        await session.run("Hi.")
    assert (await notes.serve(worker, session.wait())).text == "Done."


async def test_a_run_outwaits_a_slow_worker(server, make_agent, notes, worker, warehouse):
    server.script += [Call("ship", {"order": "1"})]
    warehouse.open.clear()
    session = make_agent(notes, busy_timeout=0.1).session("s")
    await session.send("Ship it.", id="1")
    working = asyncio.create_task(worker.session("s").work())
    await warehouse.entered.wait()
    running = asyncio.create_task(session.run("Ship it.", id="1"))
    assert not (await asyncio.wait([running], timeout=0.5))[0]
    warehouse.open.set()
    assert await working
    assert (await running).status == "completed"


async def test_a_worker_acts_for_the_senders_principal(server, make_agent, notes):
    def whoami(context: Context) -> str:
        return context.principal.id

    server.script += [Call("whoami")]
    sender, worker = make_agent(notes, tools=[whoami]), make_agent(notes, tools=[whoami])
    run = sender.run("Who?", session="s", principal=Principal("ann", ["tools:*"]))
    assert (await notes.serve(worker, run)).calls[0].text == "ann"


async def test_a_sub_agent_runs_in_its_parents_worker(server, make_agent, notes, sender, warehouse):
    clerk = Agent(server.model(), name="clerk", tools=warehouse.tools(), dispatcher=notes)
    worker = make_agent(notes, tools=[clerk])
    server.script += [Call("clerk", {"task": "Refund 1."}), Call("refund", {"order": "1"})]
    (request,) = (await notes.serve(worker, sender.run("Refund it."))).pending
    assert (await notes.serve(worker, sender.approve(request.id))).status == "completed"
    assert (warehouse.shipped, notes.sessions.empty()) == (["1"], True)


async def test_a_run_with_no_session_stays_here(make_agent, notes):
    assert (await make_agent(notes, tools=[]).run("Hi.")).text == "Done."
    assert notes.sessions.empty()


async def test_what_a_worker_could_not_see_is_refused(server, make_agent, notes, sender):
    agent = make_agent(notes)
    for call in (
        lambda: sender.run("Hi.", deps="tenant"),
        lambda: sender.run("Hi.", model=server.model()),
        lambda: agent.session("s", deps="tenant").send("Hi."),
    ):
        with pytest.raises(ConfigError, match="Workers cannot see"):
            await call()
    assert await sender.events() == []
    with pytest.raises(ConfigError, match="memory"):
        make_agent(notes, store="memory")


class Death(BaseException):
    """Stands for the end of the process: nothing in the runtime handles it."""


async def retry(retries, session):
    """Try as Temporal would. Returns the number of deaths."""
    deaths = 0
    for _ in range(30):
        try:
            if await retries.work(session, "dispatch"):
                return deaths
        except Death:
            deaths += 1
    raise AssertionError("It is still being tried.")


async def test_a_turn_that_kills_its_workers_is_ended(server, make_agent, notes, sender):
    async def deadly() -> str:
        raise Death

    server.script += [Call("deadly")]
    worker = make_agent(notes, tools=[tool(deadly, read_only=True)])
    running = asyncio.create_task(sender.run("Look."))
    await notes.sessions.get()
    await sender.send("And then?")
    assert await retry(Retries(lambda: False), worker.session("s")) == 6
    with pytest.raises(LimitReached, match="again and again"):
        await running
    assert (await sender.wait()).text == "Done."


async def test_a_turn_that_gets_on_between_deaths_is_not_ended(server, make_agent, notes, sender):
    async def ship(order: int) -> str:
        raise Death

    server.script += [Call("ship", {"order": order}) for order in range(10)]
    await sender.send("Ship them.")
    worker = make_agent(notes, tools=[ship])
    assert await retry(Retries(lambda: False), worker.session("s")) == 10
    assert (await sender.wait()).status == "completed"
    assert sum(isinstance(event, CallStarted) for event in await sender.events()) == 10


async def test_suspects_are_tried_one_at_a_time(server, make_agent, notes):
    deadly, inside, most = True, set(), 0

    async def instructions(context):
        nonlocal most
        if deadly:
            raise Death
        inside.add(context.session)
        most = max(most, len(inside))
        await asyncio.sleep(0.05)
        inside.remove(context.session)
        return "Be brief."

    agent, retries = make_agent(notes, instructions=instructions), Retries(lambda: False)
    sessions = [agent.session(id) for id in "abc"]
    for session in sessions * 2:
        await session.send("Hi.", id="1")
        with pytest.raises(Death):
            await retries.work(session, session.id)
    deadly = False
    await asyncio.gather(*(retries.work(session, session.id) for session in sessions))
    assert most == 1
    assert [(await session.wait()).text for session in sessions] == ["Done."] * 3


async def test_a_damaged_log_is_not_tried_for_ever(make_agent, notes, tmp_path):
    await make_agent(notes, store=f"{tmp_path}/logs/").session("s").send("Hi.")
    log = tmp_path / "logs/s.jsonl"
    log.write_text(log.read_text().replace("SessionStarted", "Nonsense"))
    session = make_agent(notes, store=f"{tmp_path}/logs/").session("s")
    retries = Retries(lambda: False)
    for _ in range(5):
        with pytest.raises(StoreError):
            await retries.work(session, "dispatch")
    with pytest.raises(Hopeless):
        await retries.work(session, "dispatch")
