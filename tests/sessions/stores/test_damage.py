"""One damaged log costs only its own session, and lost events are noticed."""

import asyncio
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from tests.support.stores import kinds, notes, output, process, values
from treadle import StoreError, delete_session, open_store
from treadle.sessions.stores import files


def sql(where, statement):
    if where.startswith("postgres"):
        connection = psycopg.connect(where, autocommit=True)
    else:
        connection = sqlite3.connect(where, isolation_level=None)
    with closing(connection):
        connection.execute(statement)


async def listed(store):
    return sorted(info.id for info in await store.sessions())


async def three_sessions(store):
    for session in ("ann", "bob", "cy"):
        await store.append(session, notes(1, 2, 3), after=0)


@kinds("sqlite", "postgres")
@pytest.mark.parametrize(
    ("harm", "event"),
    [
        ("UPDATE treadle_events SET event = '[' WHERE session = 'bob' AND seq = 2", 2),
        ("UPDATE treadle_events SET event = '' WHERE session = 'bob'", 1),
        ("DELETE FROM treadle_events WHERE session = 'bob' AND seq = 2", 2),
        ("DELETE FROM treadle_events WHERE session = 'bob' AND seq = 3", 3),
        ("DELETE FROM treadle_events WHERE session = 'bob'", 1),
        ("DELETE FROM treadle_sessions WHERE id = 'bob'", 1),
    ],
)
async def test_damaged_rows_are_named_and_cost_only_their_session(store, where, harm, event):
    await three_sessions(store)
    sql(where, harm)
    with pytest.raises(StoreError, match=f"Event {event} of session 'bob' in .* is damaged"):
        await store.read("bob")
    appends = (store.append(session, notes(4), after=0) for session in ("ann", "bob", "cy"))
    ann, bob, cy = await asyncio.gather(*appends, return_exceptions=True)
    assert isinstance(bob, StoreError)
    assert values(ann) == values(cy) == values(await store.read("ann")) == [1, 2, 3, 4]
    assert {"ann", "cy"} <= set(await listed(store))
    await delete_session(store, "bob")
    assert values(await store.append("bob", notes("anew"), after=0)) == ["anew"]


@kinds("sqlite")
async def test_a_bad_byte_in_one_title_spares_the_listing(store, where):
    await three_sessions(store)
    sql(where, "UPDATE treadle_sessions SET title = CAST(x'41ff' AS TEXT) WHERE id = 'bob'")
    assert await listed(store) == ["ann", "bob", "cy"]


@kinds("sqlite")
async def test_a_damaged_page_spares_the_writes_that_share_its_transaction(store, where):
    await store.append("bob", notes(*["of bob " * 50] * 100), after=0)
    await store.append("ann", notes(*["of ann " * 50] * 100), after=0)
    await store.aclose()
    data = bytearray(Path(where).read_bytes())
    page = data.index(b'"seq":50,') // 4096 * 4096
    assert b"of ann" not in data[page : page + 4096]
    data[page : page + 4096] = bytes(4096)
    Path(where).write_bytes(data)
    appends = (store.append(session, notes(1), after=0) for session in ("ann", "bob", "cy"))
    ann, bob, cy = await asyncio.gather(*appends, return_exceptions=True)
    assert "log.db is damaged" in str(bob)
    assert (ann, cy) == (await store.read("ann"), await store.read("cy"))
    assert (len(ann), len(cy)) == (101, 1)


@kinds("jsonl")
async def test_a_file_that_cannot_be_opened_is_named_and_spares_the_listing(
    store, where, monkeypatch, caplog
):
    await three_sessions(store)
    monkeypatch.setattr(files, "LOCK_SECONDS", 0.01)
    fd, _ = files.open_locked(f"{where}bob.jsonl", os.O_RDONLY, 0)
    assert await listed(store) == ["ann", "cy"]
    assert "bob.jsonl" in caplog.text
    files.close_locked(fd)
    assert await listed(store) == ["ann", "bob", "cy"]


def pay_and_die(where):
    body = """
        for n in range(5):
            await store.append("paid", notes(n), after=n, durable=True)
        print(os.path.getsize(where + "-wal"))
        await store.append("paid", notes("not durable"), after=5)
        os._exit(0)
    """
    with process(where, body) as child:
        return int(output(child))


def flip_a_byte(wal, at):
    data = bytearray(wal.read_bytes())
    data[at] ^= 1
    wal.write_bytes(data)


@kinds("sqlite")
@pytest.mark.parametrize("new", [True, False], ids=["new store", "old store"])
@pytest.mark.parametrize(
    "harm",
    [
        lambda wal, flushed: wal.unlink(),
        lambda wal, flushed: os.truncate(wal, flushed - 1),
        lambda wal, flushed: flip_a_byte(wal, 17),
        lambda wal, flushed: flip_a_byte(wal, flushed - 20_000),
    ],
    ids=["deleted", "cut", "header", "middle"],
)
async def test_a_lost_write_ahead_log_is_refused_until_someone_decides(store, where, harm, new):
    if not new:
        await three_sessions(store)
        await store.aclose()
    flushed, wal = pay_and_die(where), Path(f"{where}-wal")
    whole = wal.read_bytes()
    harm(wal, flushed)
    damaged = wal.read_bytes() if wal.exists() else b""
    for call in (store.read("paid"), store.claim("paid"), open_store(where).sessions()):
        with pytest.raises(StoreError, match=r"log\.db has lost what was written") as caught:
            await call
    assert wal.read_bytes() == damaged
    if new:
        os.unlink(str(caught.value).rpartition("delete ")[2].removesuffix("."))
        assert len(await store.read("paid")) < 5
    else:
        wal.write_bytes(whole)
        assert len(await store.read("paid")) == 6


@kinds("sqlite")
@pytest.mark.parametrize("receipt", [None, b"", bytes(40)], ids=["kept", "empty", "zeros"])
async def test_a_power_cut_that_takes_only_what_was_not_flushed_is_no_loss(store, where, receipt):
    os.truncate(f"{where}-wal", pay_and_die(where) + 100)
    if receipt is not None:
        Path(f"{where}-locks/commit").write_bytes(receipt)
    assert values(await store.read("paid")) == [0, 1, 2, 3, 4]


@kinds("sqlite")
@pytest.mark.parametrize("restore", [shutil.copyfile, shutil.copy2, os.replace])
async def test_a_backup_that_is_put_back_is_no_loss(store, where, tmp_path, restore):
    await three_sessions(store)
    await store.aclose()
    shutil.copy2(where, backup := tmp_path / "backup.db")
    pay_and_die(where)
    os.unlink(f"{where}-wal")
    restore(backup, where)
    assert await listed(store) == ["ann", "bob", "cy"]


@kinds("sqlite")
async def test_a_backup_that_sqlite_restores_into_a_store_in_use_is_no_loss(store, other, where):
    await three_sessions(store)
    with closing(sqlite3.connect(where)) as db, closing(sqlite3.connect(":memory:")) as backup:
        db.backup(backup)
        await store.append("later", notes(1), after=0, durable=True)
        backup.backup(db)
    assert await listed(other) == ["ann", "bob", "cy"]


@kinds("sqlite")
async def test_a_folder_that_was_copied_in_use_is_no_loss(store, where, tmp_path):
    await store.append("ann", notes(1), after=0, durable=True)
    copy = shutil.copytree(Path(where).parent, tmp_path / "copy")
    await store.append("bob", notes(1), after=0, durable=True)
    shutil.copy2(f"{where}-locks/commit", copy / "log.db-locks")
    assert await listed(open_store(copy / "log.db")) == ["ann"]
