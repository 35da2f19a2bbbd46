import asyncio
import signal
import time
import traceback

import psycopg
import pytest

from tests.support.postgres import PASSWORD
from tests.support.stores import heard, kinds, notes, output, process, tell, values
from tests.support.waiting import until
from treadle.errors import ConfigError, SessionBusy, StoreError
from treadle.sessions.stores import open_store
from treadle.sessions.stores.postgres import PostgresStore, database, server

pytestmark = kinds("postgres")


def sql(where, statement):
    with psycopg.connect(where, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


def printed(error):
    return "".join(traceback.format_exception(error))


async def test_a_lease_is_renewed_while_the_loop_is_blocked(where, other):
    store = PostgresStore(where, lease=2)
    claim = await store.claim("s")
    time.sleep(2.5)
    assert await other.claim("s") is None
    await store.release(claim)


async def test_turns_pin_no_connections(where):
    store = PostgresStore(where, connections=2)
    claims = await asyncio.gather(*(store.claim(f"s{n}") for n in range(50)))
    await asyncio.gather(*(store.append(c.session, notes(1), after=0, claim=c) for c in claims))
    ours = "application_name = current_setting('application_name') AND pid <> pg_backend_pid()"
    assert sql(where, f"SELECT count(*) FROM pg_stat_activity WHERE {ours}")[0][0] <= 4
    await asyncio.gather(*map(store.release, claims))
    assert sql(where, "SELECT * FROM treadle_claims") == []


@pytest.mark.parametrize("inside", [False, True], ids=["between appends", "inside an append"])
async def test_a_frozen_writer_is_taken_over_and_can_then_append_nothing(store, where, inside):
    body = f"""
        import signal
        from treadle.errors import SessionBusy
        from treadle.sessions.stores import postgres, sql

        def freeze(*_):
            print("freezing")
            os.kill(os.getpid(), signal.SIGSTOP)
            input()

        writer = postgres.PostgresStore(where, lease=0.5)
        claim = await writer.claim("s")
        await writer.append("s", notes("first"), after=0, claim=claim)
        if {inside}:
            sql.SqlBackend._index = freeze  # Its rows are written, and its locks held.
        else:
            freeze()
        try:
            await writer.append("s", notes("stale"), after=0, claim=claim)
        except SessionBusy:
            print("superseded")
        await writer.release(claim)
    """
    with process(where, body) as child:
        assert heard(child) == "freezing"
        claim = await until(lambda: store.claim("s"))
        await store.append("s", notes("second"), after=1, claim=claim)
        child.send_signal(signal.SIGCONT)
        tell(child)
        assert output(child) == "superseded"
    await store.append("s", notes("third"), after=2, claim=claim)
    assert values(await store.read("s")) == ["first", "second", "third"]
    await store.release(claim)


async def test_an_answer_that_is_lost_after_the_commit_does_no_harm(store, monkeypatch):
    query = database.Database.query
    lose = {"COMMIT; NOTIFY", "INSERT INTO treadle_claims", "WITH held"}

    def lossy(self, statement, values=()):
        rows = query(self, statement, values)
        if lost := next(filter(statement.startswith, lose), None):
            lose.remove(lost)
            raise psycopg.OperationalError("the connection was lost")
        return rows

    monkeypatch.setattr(database.Database, "query", lossy)
    claim = await store.claim("s")
    news = await store.append("s", notes("once"), after=0, claim=claim, exclusive=True)
    news += await store.append("s", notes("more"), after=1, claim=claim, exclusive=True)
    assert not lose
    assert values(news) == values(await store.read("s")) == ["once", "more"]
    await store.release(claim)


async def test_a_crash_of_the_server_is_ridden_out_by_writers_and_watchers(store, other, postgres):
    claim, channel = await store.claim("s"), other.channel("s")
    with channel.watch(lambda: None):
        await store.append("s", notes("before"), after=0, claim=claim)
        await until(lambda: channel.head == 1)
        postgres.stop(crash=True)
        waiting = asyncio.ensure_future(store.append("s", notes("during"), after=1, claim=claim))
        await asyncio.sleep(0.2)
        assert not waiting.done()
        await asyncio.to_thread(postgres.start)
        await waiting
        await until(lambda: channel.head == 2)
    assert values(await other.read("s")) == ["before", "during"]
    await store.release(claim)


async def test_a_long_outage_is_a_clear_error_and_work_goes_on_after_it(where, other, postgres):
    store = PostgresStore(where, patience=0.3, lease=1)
    claim = await store.claim("s")
    postgres.stop()
    appends = (store.append("s", notes(n), after=0, claim=claim) for n in range(300))
    for error in await asyncio.gather(*appends, return_exceptions=True):
        assert isinstance(error, StoreError)
        assert f"127.0.0.1:{postgres.port}/postgres has been out of reach" in str(error)
        assert PASSWORD not in printed(error)
    await store.release(claim)
    postgres.start()
    assert await store.read("s") == []
    await other.release(await until(lambda: other.claim("s")))
    with pytest.raises(SessionBusy):
        await store.append("s", notes(1), after=0, claim=claim)


async def test_a_request_that_is_never_answered_is_a_bounded_wait(where, monkeypatch):
    store = PostgresStore(where, patience=0.5)
    await store.append("s", notes("a"), after=0)
    with psycopg.connect(where) as blocker, monkeypatch.context() as patch:
        patch.setattr(server, "ANSWER_SECONDS", 0.2)
        blocker.execute("SELECT * FROM treadle_sessions FOR UPDATE")
        stuck = asyncio.ensure_future(store.append("s", notes("b"), after=1))
        while not stuck.done():  # Answers to others must not keep its hope alive.
            await asyncio.gather(store.read("s"), asyncio.sleep(0.02), return_exceptions=True)
    with pytest.raises(StoreError, match="out of reach"):
        await stuck
    assert values(await store.read("s")) == ["a"]


async def test_a_wrong_password_is_named_and_not_printed(where):
    store = PostgresStore(where.replace(PASSWORD, "s3cret"), patience=0.1)
    with pytest.raises(StoreError, match="password authentication failed") as caught:
        await store.read("s")
    assert "s3cret" not in printed(caught.value) + repr(store)


@pytest.mark.parametrize("password", ["s3c@ret", "s3c/ret", "12/s3cret", "s3c%ret", "s3c ret/?x"])
def test_a_url_that_would_be_misread_is_refused_and_not_printed(kind, password):
    with pytest.raises(ConfigError, match="%40") as caught:
        open_store(f"postgresql://ann:{password}@127.0.0.1/desk")
    assert "s3c" not in printed(caught.value)
    assert caught.value.__context__ is None


async def test_a_newer_format_is_refused_untouched(store, other, where):
    await store.append("s", notes("a"), after=0)
    sql(where, "INSERT INTO treadle_format VALUES (99)")
    with pytest.raises(StoreError, match=r"format 99.*Upgrade"):
        await other.append("s", notes("b"), after=1)
    assert sql(where, "SELECT count(*) FROM treadle_events") == [(1,)]


async def test_uses_that_no_longer_count_are_removed(store, where):
    for n in range(20):
        await store.take(f"key{n}", 1, 0.001)
    await asyncio.sleep(0.01)
    await store.take("last", 1, 60)
    assert sql(where, "SELECT count(*) FROM treadle_uses") == [(1,)]
