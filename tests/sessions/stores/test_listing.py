"""Pages of sessions, single events, and what each costs in a store that has grown."""

import sqlite3
from functools import partial

import pytest

from tests.support.stores import kinds, notes
from treadle import NOT_DONE, Agent, ConfigError, Principal, ScriptedModel, tool
from treadle.sessions.store import Selection
from treadle.types import ToolCall
from treadle.types import events as log

ALL = ("memory", "sqlite", "jsonl", "postgres")


def begin(store, id, agent="desk", owner=None, at=0.0):
    return store.append(id, [log.SessionStarted(agent, owner, at=at)], after=0)


@kinds(*ALL)
@pytest.mark.parametrize("size", [1, 4])
async def test_pages_give_each_session_once_also_where_times_tie(store, size):
    for n in range(24):
        owner, agent = "ann" if n % 3 else "bo", "desk" if n % 4 else "other"
        await begin(store, f"mcp-{n}" if n == 7 else f"s_{n}", agent, owner, at=n // 9 * 45.1)
    agent, seen, cursor = Agent(ScriptedModel(), name="desk", store=store), [], None
    ann = agent.bind(Principal("ann"))
    while page := await ann.sessions(limit=size, after=cursor):
        assert len(page) <= size
        seen, cursor = seen + page, page[-1].cursor
    assert seen == await ann.sessions()
    assert sorted(int(it.id[2:]) for it in seen) == [1, 2, 5, 10, 11, 13, 14, 17, 19, 22, 23]
    assert [it.updated_at for it in seen] == sorted((it.updated_at for it in seen), reverse=True)
    assert len(await ann.sessions(mcp=True)) == 12
    assert await ann.sessions(limit=0) == []


@pytest.mark.parametrize("cursor", ["s1", "nan_s", "1.5_", "1.5_\0", "_"])
async def test_a_made_up_cursor_is_refused(cursor):
    with pytest.raises(ConfigError, match="cursor"):
        await Agent(ScriptedModel(), store="memory").sessions(after=cursor)


@kinds(*ALL)
async def test_each_event_is_found_alone(store):
    events = await store.append("s", notes(*("x" * (n**3 % 5000) for n in range(40))), after=0)
    assert [await store.event("s", seq) for seq in range(42)] == [None, *events, None]
    assert await store.event("absent", 1) is None


@tool
def wire(cents: int) -> str:
    raise TimeoutError


@kinds("sqlite", "postgres")
async def test_unsettled_reads_only_the_logs_that_may_have_such_a_call(store):
    agent = Agent(ScriptedModel("Fine."), name="desk", tools=[wire], store=store)
    await agent.run("Hi", session="calm")
    for id in ("open", "settled"):
        await agent.session(id).call("wire", {"cents": 5})
    _, second = await agent.unsettled()
    await agent.session("settled").resolve(second.call_id, NOT_DONE)
    await agent.session("open").fork(id="fork")
    await agent.wake()  # Until then, a resolution leaves its session due.
    crashed = [
        log.SessionStarted("desk"),
        log.InputQueued(call=ToolCall("", "wire", {"cents": 6}), id="in"),
        log.TurnStarted("in"),
        log.InputTaken("in", id="taken"),
        log.CallStarted("call_taken", "wire", {"cents": 6}),
    ]
    await store.append("crashed", crashed, after=0)
    assert {it.session for it in await agent.unsettled()} == {"open", "fork", "crashed"}
    listed = await store.select(Selection(agent="desk", unsettled=True))
    assert {it.id for it in listed} == {"open", "fork", "crashed"}


@kinds("sqlite")
async def test_sqlite_does_no_more_work_to_list_with_many_more_sessions(store, monkeypatch):
    steps, real = [0], sqlite3.connect

    def count():
        steps[0] += 1

    def counted(*args, **options):
        db = real(*args, **options)
        db.set_progress_handler(count, 1)
        return db

    monkeypatch.setattr(sqlite3, "connect", counted)
    agent = Agent(ScriptedModel(), name="desk", store=store)
    ann = agent.bind(Principal("ann"))

    async def steps_of(listing):
        steps[0] = 0  # The store's own background queries count too, so take the least of a few.
        await listing()
        return steps[0]

    async def work(start, stop):
        for n in range(start, stop):
            await begin(store, f"s{n}", ("desk", "other")[n % 2], ("ann", "bo")[n % 4 // 2], n * 60)
        done = []
        for who in (agent, ann):
            page = partial(who.sessions, limit=3)
            for listing in (page, partial(page, after="1000_s"), who.pending, who.unsettled):
                done.append(min([await steps_of(listing) for _ in range(3)]))
        return done

    few, many = await work(0, 30), await work(30, 600)
    assert all(0 < after <= before * 1.2 for before, after in zip(few, many, strict=True)), many
