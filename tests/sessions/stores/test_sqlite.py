import asyncio
import sqlite3
from contextlib import closing

import pytest
from filelock import lock_descriptor

from tests.support.stores import kinds, notes, values
from treadle.errors import StoreError
from treadle.sessions.stores import files, open_store

pytestmark = kinds("sqlite")


def connect(where):
    return closing(sqlite3.connect(where, isolation_level=None))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def statements(monkeypatch):
    run, real = [], sqlite3.connect

    def traced(*args, **options):
        db = real(*args, **options)
        db.set_trace_callback(run.append)
        return db

    monkeypatch.setattr(sqlite3, "connect", traced)
    return run


async def test_a_newer_format_is_refused_untouched(store, where, tmp_path):
    await store.append("s", notes(1), after=0)
    await store.aclose()
    with connect(where) as db:
        db.executescript("INSERT INTO treadle_format VALUES (99); PRAGMA journal_mode = DELETE")
    before = contents(tmp_path)
    for call in (store.read("s"), store.claim("s"), store.append("s", notes(2), after=1)):
        with pytest.raises(StoreError, match=r"format 99.*Upgrade"):
            await call
    assert contents(tmp_path) == before


async def test_a_file_that_is_no_database_is_refused_untouched(kind, tmp_path):
    (path := tmp_path / "notes.db").write_text("My notes\n" * 100)
    with pytest.raises(StoreError, match=r"notes\.db: file is not a database"):
        await open_store(path).append("s", notes(1), after=0)
    assert contents(tmp_path) == {path: b"My notes\n" * 100}


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16"])
async def test_it_can_live_in_an_app_s_own_database(kind, tmp_path, encoding):
    with connect(path := tmp_path / "app.db") as db:
        db.execute(f"PRAGMA encoding = '{encoding}'")
        db.executescript("CREATE TABLE sessions (x); PRAGMA user_version = 40")
        await open_store(path).append("s", notes("a"), after=0)
        assert values(await open_store(path).read("s")) == ["a"]
        assert db.execute("PRAGMA user_version").fetchall() == [(40,)]
        sql = "SELECT json_extract(event, '$.data') FROM treadle_events"
        assert db.execute(sql).fetchall() == [("a",)]


async def test_a_deleted_session_leaves_no_text_in_the_file(store, tmp_path):
    await store.append("s", notes("a secret " * 5000), after=0)
    await store.aclose()
    await store.delete("s")
    await store.aclose()
    assert not [data for data in contents(tmp_path).values() if data and b"a secret" in data]


async def test_a_link_to_the_file_shares_its_claims(store, where, tmp_path):
    assert await store.claim("s")
    (tmp_path / "link.db").symlink_to(where)
    assert await open_store(tmp_path / "link.db").claim("s") is None


async def test_durable_appends_that_wait_together_share_one_flush(statements, store, where):
    await store.read("s")
    with connect(where) as db:
        db.execute("BEGIN IMMEDIATE")
        statements.clear()
        appends = (store.append(f"s{n}", notes(n), after=0, durable=True) for n in range(100))
        waiting = asyncio.gather(*appends)
        await asyncio.sleep(0.01)
    await waiting
    assert statements[0] == "PRAGMA synchronous = FULL"
    assert statements.count("COMMIT") <= 2


async def test_a_write_lock_that_is_never_let_go_is_a_bounded_wait(store, where, monkeypatch):
    monkeypatch.setattr(files, "LOCK_SECONDS", 0.05)
    await store.append("s", notes("a"), after=0)
    with connect(where) as db:
        db.execute("BEGIN IMMEDIATE")
        calls = (store.append("s", notes("b"), after=1), store.read("s"))
        refused, read = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(refused, StoreError) and "locked" in str(refused)
    assert values(read) == ["a"]
    assert values(await store.append("s", notes("c"), after=0)) == ["a", "c"]


async def test_uses_that_no_longer_count_are_removed(store, where):
    for n in range(20):
        await store.take(f"key{n}", 1, 0.001)
    await asyncio.sleep(0.01)
    await store.take("last", 1, 60)
    with connect(where) as db:
        assert db.execute("SELECT count(*) FROM treadle_uses").fetchall() == [(1,)]


async def test_a_log_larger_than_sqlite_s_largest_value_is_read(store, monkeypatch):
    real = sqlite3.connect

    def limited(*args, **options):
        db = real(*args, **options)
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1_000_000)  # In place of 1 GB.
        return db

    monkeypatch.setattr(sqlite3, "connect", limited)
    data = ["x" * 400_000, "small"] * 5
    await store.append("s", notes(*data), after=0)
    assert values(await store.read("s")) == data


async def test_a_commit_never_meets_another_s_checkpoint(store, where, monkeypatch):
    monkeypatch.setattr(files, "LOCK_SECONDS", 0.05)
    await store.append("s", notes("a"), after=0)
    with open(f"{where}-locks/commit") as turnstile:
        assert lock_descriptor(turnstile.fileno(), blocking=False)
        with pytest.raises(StoreError, match="kept it locked"):
            await store.append("s", notes("b"), after=1)
    assert values(await store.append("s", notes("c"), after=0)) == ["a", "c"]
