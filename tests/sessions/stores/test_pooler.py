"""PostgreSQL behind a real PgBouncer."""

import asyncio
from contextlib import ExitStack

import psycopg
import pytest

from tests.support.stores import notes
from tests.support.waiting import until
from treadle import Agent, ScriptedModel
from treadle.errors import SessionBusy
from treadle.sessions.stores.postgres import PostgresStore
from treadle.types import TextDelta

pytestmark = pytest.mark.needs("initdb", "pgbouncer")

LEFT_BEHIND = """
    SELECT name FROM pg_settings WHERE source = 'session' AND name <> 'application_name'
    UNION ALL SELECT pg_listening_channels() UNION ALL SELECT name FROM pg_prepared_statements
    UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
"""


@pytest.fixture
def url(postgres):
    with postgres.pooler(size=3) as url:
        yield url


async def test_runs_work_and_leave_nothing_on_the_server_s_connections(url):
    stores = [PostgresStore(url), PostgresStore(url)]
    agents = [Agent(ScriptedModel(*["Yes."] * 30), store=store) for store in stores]
    with stores[0].channel("s0").watch(lambda: None, live=True):
        for agent in agents:
            results = await asyncio.gather(*(agent.run("Hi", session=f"s{n}") for n in range(30)))
            assert {result.text for result in results} == {"Yes."}
        assert await stores[0].take("key", 1, 60) == 0 < await stores[1].take("key", 1, 60)
        assert len((await agents[0].session("s7").state()).turns) == 2
        with ExitStack() as stack:  # Three open transactions have all three connections.
            clients = [stack.enter_context(psycopg.connect(url)) for _ in range(3)]
            assert [client.execute(LEFT_BEHIND).fetchall() for client in clients] == [[]] * 3
    for each in (*agents, *stores):
        await each.aclose()


async def test_watchers_hear_of_appends_and_a_lease_is_renewed(url):
    store, other = PostgresStore(url, lease=2), PostgresStore(url)
    claim, channel = await store.claim("s"), other.channel("s")
    with channel.watch(lambda: None):
        for after in range(3):
            await store.append("s", notes(after), after=after, claim=claim)
            await until(lambda after=after: channel.head == after + 1)
    await asyncio.sleep(2.2)
    assert await other.claim("s") is None
    await store.release(claim)
    taken = await other.claim("s")
    with pytest.raises(SessionBusy):
        await store.append("s", notes("stale"), after=3, claim=claim)
    await other.release(taken)
    await store.aclose()
    await other.aclose()


async def test_each_write_has_the_store_s_settings_whatever_the_server_s_are(url, postgres):
    name = url.rpartition("/")[2]
    direct = PostgresStore(postgres.url(name))
    await direct.read("s")
    await direct.aclose()
    with psycopg.connect(postgres.url(name), autocommit=True) as admin:
        admin.execute(f"""
            ALTER DATABASE {name} SET synchronous_commit = off;
            ALTER DATABASE {name} SET default_transaction_isolation = serializable;
            ALTER TABLE treadle_events ADD settings TEXT DEFAULT concat_ws(' ',
                current_setting('synchronous_commit'), current_setting('transaction_isolation'),
                current_setting('idle_in_transaction_session_timeout'));
            SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE datname = '{name}' AND pid <> pg_backend_pid()""")
        store = PostgresStore(url)
        for after in range(2):
            await store.append("s", notes(after), after=after)
        await store.aclose()
        found = admin.execute("SELECT settings FROM treadle_events").fetchall()
    assert found == [("on read committed 3s",)] * 2


async def test_it_listens_through_a_pooler_that_is_said_to_be_in_session_mode(postgres):
    with postgres.pooler("session", size=10) as url:
        store, other = PostgresStore(url, pooled=False), PostgresStore(url, pooled=False)
        claim, ours, theirs = await store.claim("s"), store.channel("s"), other.channel("s")
        ours.begin(0).append(TextDelta("Hi"))
        with theirs.watch(lambda: None, live=True):
            await until(lambda: theirs.current == [TextDelta("Hi")])
        await store.release(claim)
        await store.aclose()
        await other.aclose()
