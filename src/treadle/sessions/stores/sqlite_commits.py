"""Commits that SQLite cannot lose unnoticed.

SQLite takes a damaged or missing write-ahead log for one that ends early, and says nothing. So
the time of each durable commit is kept twice: in the database, and then in a receipt beside it.
"""

import os
import sqlite3
import struct
import time
from contextlib import closing, suppress
from pathlib import Path

from filelock import unlock_descriptor

from treadle.errors import StoreError
from treadle.sessions.stores import files

_TABLE = "CREATE TABLE IF NOT EXISTS treadle_flushed (id INTEGER PRIMARY KEY, at INTEGER NOT NULL)"
# The row always changes, since SQLite flushes only a commit that wrote, and never goes back.
_NOTE = (
    "INSERT INTO treadle_flushed VALUES (1, ?) "
    "ON CONFLICT (id) DO UPDATE SET at = max(at + 1, excluded.at)"
)
_RECEIPT = struct.Struct("<5q")
"""The commit's time, the version of the schema, and the `_stamp` of the main file."""
NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_SHMOPEN)


def read_only(database: str, *, without_room: bool) -> sqlite3.Connection:
    """With no room for the index of the write-ahead log, SQLite builds it in memory."""
    uri = f"{Path(database).as_uri()}?mode=ro&readonly_shm={without_room:d}"
    return sqlite3.connect(uri, uri=True, timeout=files.LOCK_SECONDS)


def _empty_log(db: sqlite3.Connection) -> None:
    """It gives up on another program's long read, since all commits are waiting."""
    db.execute("PRAGMA busy_timeout = 200")
    with suppress(sqlite3.Error):
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    db.execute(f"PRAGMA busy_timeout = {files.LOCK_SECONDS * 1000:.0f}")


class Commits:
    """One connection's commits. The receipt's file is also a lock, at which commits take turns.

    Before SQLite 3.51.3, a commit can be lost if it meets the checkpoint that ends another.
    """

    def __init__(self, database: str, receipt: str) -> None:
        self._database = database
        self._receipt = receipt
        self._fd: int | None = None
        self._schema = 0

    def prepare(self, db: sqlite3.Connection) -> None:
        db.execute(_TABLE)
        (self._schema,) = db.execute("PRAGMA schema_version").fetchone()

    def commit(self, db: sqlite3.Connection, *, durable: bool, purge: bool) -> None:
        """With `purge`, what has been deleted leaves the write-ahead log too."""
        if durable:
            db.execute(_NOTE, (now := time.time_ns(),))
        if self._fd is None:
            self._fd = files.open_private(self._receipt, os.O_RDWR | os.O_CREAT)
        files.lock(self._fd, self._receipt, files.LOCK_SECONDS)
        try:
            db.execute("COMMIT")
            if purge:
                _empty_log(db)
            if durable:  # After the flush, so that no crash leaves a receipt ahead of its commit.
                with suppress(OSError):
                    os.lseek(self._fd, 0, os.SEEK_SET)
                    os.write(self._fd, _RECEIPT.pack(now, self._schema, *self._stamp()))
        finally:
            unlock_descriptor(self._fd)

    def check(self, *, without_room: bool = False) -> None:
        """Refuse a database that has lost commits. Call this before connecting to it."""
        try:
            fd, _ = files.open_locked(self._receipt, os.O_RDONLY, files.LOCK_SECONDS)
        except FileNotFoundError:
            return
        try:
            receipt = os.read(fd, _RECEIPT.size)
        finally:
            files.close_locked(fd)
        at, schema, *stamp = _RECEIPT.unpack(receipt.ljust(_RECEIPT.size, b"\0"))
        if stamp != self._stamp():  # The log has been moved into it, or it is a copy or a backup.
            return
        # A connection that may write would, as it closes, delete what is left of the log.
        with closing(read_only(self._database, without_room=without_room)) as db:
            db.execute("BEGIN")
            if db.execute("PRAGMA schema_version").fetchone()[0] > schema:  # As `.restore` does.
                return
            kept = 0
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'treadle_flushed'").fetchall():
                (kept,) = db.execute("SELECT coalesce(max(at), 0) FROM treadle_flushed").fetchone()
        if kept < at and stamp == self._stamp():
            since = f"after {time.ctime(kept / 1e9)} and " if kept else ""
            raise StoreError(
                f"{self._database} has lost what was written {since}up to {time.ctime(at / 1e9)}, "
                "because its -wal file was damaged or deleted. A call from that time could run "
                "again, so the store is refused, and left as it is. Put the -wal file back, or "
                f"restore a backup. To go on without those events, delete {self._receipt}."
            )

    def _stamp(self) -> list[int]:
        """Differs once the main file is written to or replaced, also by an equal one."""
        stat = os.stat(self._database)
        return [stat.st_ino % 2**63, stat.st_mtime_ns, stat.st_ctime_ns]

    def close(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            os.close(fd)
