"""Workers in this process, on the real Temporal server."""

import asyncio
from datetime import timedelta

import pytest
from temporalio.client import WorkflowExecutionStatus

from tests.support.server import Call
from tests.support.temporal import free_port, temporal  # noqa: F401
from tests.support.waiting import until
from treadle import Agent, ConfigError, LimitReached, Principal, Replied, StoreError, TurnEnded
from treadle.sessions.stores.memory import MemoryStore
from treadle.sessions.stores.sqlite import SqliteStore
from treadle.workers import Temporal, Worker
from treadle.workers.temporal import workflow_id
from treadle.workers.workflow import MAX_HISTORY

pytestmark = pytest.mark.needs("temporal")


@pytest.fixture
def dispatcher(temporal):  # noqa: F811
    return Temporal(temporal.address, patience=60)


@pytest.fixture
def sender(make_agent, dispatcher):
    return make_agent(dispatcher, tools=[])


@pytest.fixture
async def start_worker(make_agent, dispatcher, warehouse):
    """Gives a worker and the task that runs it."""
    workers = {}

    async def start(concurrency=100, **options):
        worker = Worker(make_agent(dispatcher, **options), concurrency=concurrency)
        workers[worker] = asyncio.create_task(worker.run())
        await until(worker.started.is_set)
        return worker, workers[worker]

    yield start
    warehouse.open.set()
    for worker in workers:
        worker.drain()
    await asyncio.gather(*(task for task in workers.values() if not task.cancelled()))


@pytest.fixture
async def workflow(dispatcher, name, sender):
    """The latest workflow of session `s`."""
    route = await dispatcher.route(name, sender.open_store)
    return (await dispatcher.connect()).get_workflow_handle(workflow_id(route, "s"))


async def endings(session):
    return [event.status for event in await session.events() if isinstance(event, TurnEnded)]


async def test_a_waiting_turn_holds_no_worker(server, sender, start_worker, workflow, warehouse):
    await start_worker(concurrency=1)
    server.script += [Call("refund", {"order": "secret-1"})]
    (request,) = (await sender.run("Refund the secret.", session="s")).pending
    assert (await sender.run("Hi.", session="other")).text == "Done."
    assert (await sender.session("s").approve(request.id)).status == "completed"
    assert warehouse.shipped == ["secret-1"]
    await workflow.result()
    history = (await workflow.fetch_history()).events
    assert not any(b"secret" in event.SerializeToString() for event in history)


async def test_a_message_outlasts_its_sender(make_agent, sender, dispatcher, start_worker):
    await sender.session("s").send("Hi.")
    await sender.aclose(grace=0)
    onlooker = make_agent(dispatcher)
    await start_worker()
    assert await until(lambda: endings(onlooker.session("s")), 90) == ["completed"]


async def test_no_wake_up_is_lost_as_a_workflow_ends(sender, start_worker):
    await start_worker()

    async def converse(id):
        for number in range(8):  # Each lands at another moment of the last one's ending.
            await asyncio.sleep(number / 100)
            await sender.run(f"{number}", session=id)
        return await endings(sender.session(id))

    async with asyncio.timeout(120):
        assert await asyncio.gather(*map(converse, "abcd")) == [["completed"] * 8] * 4


async def test_history_stays_bounded_during_a_long_call(
    server, sender, dispatcher, name, start_worker, workflow, warehouse
):
    await start_worker()
    server.script += [Call("ship", {"order": "1"})]
    warehouse.open.clear()
    running = asyncio.create_task(sender.run("Ship it.", session="s"))
    await warehouse.entered.wait()
    for _ in range(MAX_HISTORY // 20 + 5):
        await asyncio.gather(
            *(dispatcher.dispatch(name, "s", sender.open_store) for _ in range(20))
        )

    async def is_short():
        return (await workflow.describe()).history_length < MAX_HISTORY

    await until(is_short)
    await asyncio.sleep(3)  # The first activity's next heartbeat finds that it has been dropped.
    warehouse.open.set()
    assert (await running).calls[0].text == "did 1"
    assert (warehouse.shipped, await endings(sender.session("s"))) == (["1"], ["completed"])


@pytest.mark.parametrize("how", ["drain", "cancel"])
async def test_a_worker_stops_between_steps(server, sender, start_worker, warehouse, how):
    worker, task = await start_worker(instructions="First.")
    server.script += [Call("ship", {"order": "1"})]
    warehouse.open.clear()
    running = asyncio.create_task(sender.run("Ship it.", session="s"))
    await warehouse.entered.wait()
    worker.drain() if how == "drain" else task.cancel()
    assert not (await asyncio.wait([task], timeout=0.3))[0]
    assert await worker.problem() == "The worker is shutting down."
    warehouse.open.set()
    await asyncio.wait([task])
    assert (len(server.requests), await endings(sender.session("s"))) == (1, [])
    await start_worker(instructions="Second.")
    assert (await running).calls[0].text == "did 1"
    assert [request.system for request in server.requests] == ["First.", "Second."]


async def test_a_turn_that_always_fails_is_ended(sender, start_worker, workflow, tmp_path):
    class Failing(SqliteStore):
        async def append(self, session, events, **options):
            if any(isinstance(event, Replied) for event in events):
                raise StoreError("The secret reply does not fit.")
            return await super().append(session, events, **options)

    await start_worker(store=Failing(str(tmp_path / "sessions.db")))
    running = asyncio.create_task(sender.run("Hi.", session="s"))
    await until(lambda: sender.session("s").events())

    async def last_failure():
        pending = (await workflow.describe()).raw_description.pending_activities
        return pending and pending[0].last_failure.SerializeToString()

    await asyncio.sleep(1)
    failure = await until(last_failure)
    assert b"StoreError" in failure
    assert b"secret" not in failure
    with pytest.raises(LimitReached, match="again and again"):
        await running
    await workflow.result()
    assert (await workflow.describe()).status == WorkflowExecutionStatus.COMPLETED


async def test_work_goes_on_through_and_after_an_outage(
    server,
    temporal,  # noqa: F811
    make_agent,
    start_worker,
    warehouse,
):
    worker, _ = await start_worker()
    sender = make_agent(Temporal(temporal.address, patience=3))
    server.script += [Call("ship", {"order": "1"})]
    warehouse.open.clear()
    running = asyncio.create_task(sender.run("Ship it.", session="s"))
    await warehouse.entered.wait()
    temporal.stop()
    with pytest.raises(StoreError, match=r"Temporal at 127.0.0.1:\d+ has been out of reach.*saved"):
        await sender.session("late").send("Hi.", id="1")
    assert await worker.problem() == "Temporal is not available."
    warehouse.open.set()
    assert (await running).status == "completed"
    await asyncio.to_thread(temporal.start)
    assert await until(lambda: endings(sender.session("late")), 90) == ["completed"]
    assert await worker.problem() is None


async def test_an_absent_server_is_named_and_nothing_is_printed(make_agent, capfd):
    address = f"127.0.0.1:{free_port()}"
    agent = make_agent(Temporal(address, patience=0.3))
    for call in (Worker(agent).run, lambda: agent.session("s").send("Hi.")):
        with pytest.raises(StoreError, match=f"{address} has been out of reach"):
            await call()
    assert capfd.readouterr().out == ""


async def test_any_session_id_has_a_workflow_of_its_own(server, sender, start_worker):
    await start_worker()
    server.default = lambda seen: seen.last
    ids = ["a/b", "a%2Fb", "🧵" * 255 + "x", "🧵" * 255 + "y"]
    results = await asyncio.gather(*(sender.run(id, session=id) for id in ids))
    assert [result.text for result in results] == ids
    assert len({workflow_id("desk", id)[:255] for id in ids}) == len(ids)


async def test_two_stores_in_one_namespace_keep_their_work_apart(
    make_agent, dispatcher, start_worker, tmp_path, caplog
):
    (tmp_path / "link").symlink_to(tmp_path)
    for store in ("a.db", "b.db"):
        await start_worker(store=tmp_path / store, instructions=store)
    senders = [make_agent(dispatcher, store=tmp_path / "link" / it) for it in ("a.db", "b.db")]
    await asyncio.gather(*(it.run("Hi.", session=id) for it in senders for id in "stu"))
    assert "not in this worker's store" not in caplog.text
    assert [len(await it.sessions()) for it in senders] == [3, 3]


async def test_temporal_holds_the_timer_of_a_scheduled_message(
    sender, start_worker, workflow, monkeypatch
):
    monkeypatch.setattr(Agent, "keep_waking", lambda agent, **_: None)
    await start_worker()
    session = sender.session("s")
    far = await session.send("Much later.", at=timedelta(days=30))

    async def has_timer():
        events = (await workflow.fetch_history()).events
        return any(it.HasField("timer_started_event_attributes") for it in events)

    await until(has_timer)
    await session.send("Soon.", at=timedelta(seconds=1))
    assert await until(lambda: endings(session)) == ["completed"]
    assert list((await session.state()).scheduled) == [far]


async def test_work_that_was_dispatched_by_name_alone_is_done(
    make_agent, dispatcher, start_worker, monkeypatch
):
    class Wrapper:
        async def dispatch(self, agent, session):
            await dispatcher.dispatch(agent, session)

    monkeypatch.setattr(Agent, "keep_waking", lambda agent, **_: None)
    session = make_agent(Wrapper()).session("s")
    await session.send("Hi.")
    await start_worker()
    assert await until(lambda: endings(session)) == ["completed"]


async def test_a_message_that_was_never_handed_over_is_found(make_agent, start_worker):
    class Lossy:
        async def dispatch(self, agent, session):
            pass

    session = make_agent(Lossy()).session("s")
    await session.send("Hi.")
    await start_worker()
    assert await until(lambda: endings(session)) == ["completed"]


async def test_an_unknown_namespace_is_named(temporal, make_agent, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nowhere")
    agent = make_agent(Temporal(temporal.address))
    for call in (Worker(agent).run, lambda: agent.session("s").send("Hi.")):
        with pytest.raises(StoreError, match=r"refused.*nowhere.*TEMPORAL_NAMESPACE"):
            await call()


def test_one_dispatcher_serves_several_event_loops(dispatcher, name):
    for id in "ab":
        asyncio.run(dispatcher.dispatch(name, id))

    async def status(id):
        handle = (await dispatcher.connect()).get_workflow_handle(workflow_id(name, id))
        return (await handle.describe()).status

    assert {asyncio.run(status(id)) for id in "ab"} == {WorkflowExecutionStatus.RUNNING}


def test_a_misspelt_option_is_refused_at_once():
    with pytest.raises(ConfigError, match=r"namepsace.*namespace"):
        Temporal("localhost:7233", namepsace="production")


@pytest.mark.parametrize(
    "address", ["", "localhost", "localhost:99999", "grpc://localhost:1", "me:hunter2@localhost:1"]
)
def test_a_bad_address_is_refused_and_not_shown(address):
    with pytest.raises(ConfigError, match="HOST:PORT") as raised:
        Temporal(address)
    assert "hunter2" not in str(raised.value)


async def test_a_worker_that_could_do_no_work_is_refused(make_agent, dispatcher):
    for agent, remedy in [
        (make_agent(object()), "Temporal as its"),
        (make_agent(dispatcher, store=MemoryStore()), "PostgreSQL"),
        (make_agent(dispatcher).bind(Principal("ann")), "unbound"),
    ]:
        with pytest.raises(ConfigError, match=remedy):
            await Worker(agent).run()
