"""A database of format 1 gets its due times."""

import sqlite3
from contextlib import closing
from pathlib import Path

from tests.support.stores import kinds
from treadle.sessions.stores.codec import encode
from treadle.sessions.stores.sql import MIGRATIONS
from treadle.types import events as log


@kinds("sqlite", "postgres")
async def test_the_migration_makes_each_unfinished_session_due(kind, where, store):
    ended = [log.TurnStarted("i", seq=1), log.TurnEnded("completed", seq=2)]
    logs = {
        "done": ended,
        "crashed": ended[:1],
        "waiting": [ended[0], log.TurnPaused(("r",), seq=2)],
        "queued": [*ended, log.InputQueued(seq=3)],
        "child": ended[:1],
    }
    if kind == "postgres":
        import psycopg

        from treadle.sessions.stores.postgres.database import Database

        database, mark, tables = psycopg.connect(where), "%s", Database.migrations[1]
    else:
        Path(where).parent.mkdir(parents=True)
        database, mark, tables = sqlite3.connect(where), "?", MIGRATIONS[1]
    with closing(database):
        for statement in (*tables, "INSERT INTO treadle_format VALUES (1)"):
            database.execute(statement)
        values = f"VALUES ({mark}, {mark}, {mark})"
        for id, events in logs.items():
            row = (id, len(events), "done" if id == "child" else None)
            database.execute(f"INSERT INTO treadle_sessions (id, seq, parent) {values}", row)
            for event in events:
                row = (id, event.seq, encode(event).decode())
                database.execute(f"INSERT INTO treadle_events {values}", row)
        database.commit()
    assert {info.id for info in await store.due(1)} == {"crashed", "waiting", "queued"}
    assert await store.read("queued") == logs["queued"]
