"""Logs in one SQLite file, which the processes of a machine can share."""

import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from threading import Lock
from typing import Any

from treadle.concurrency.threads import Job
from treadle.errors import StoreError
from treadle.sessions.store import Claim, SessionInfo
from treadle.sessions.stores import files
from treadle.sessions.stores.codec import FORMAT
from treadle.sessions.stores.sql import INFO, ONLY_GROWS, Row, SqlBackend, SqlStore, as_info
from treadle.sessions.stores.sqlite_commits import NO_ROOM, Commits, read_only
from treadle.sessions.stores.threaded import Append
from treadle.types.data import SessionId

_SETTINGS = """
    PRAGMA synchronous = NORMAL;
    PRAGMA fullfsync = ON;                -- On macOS, a plain flush stops at the drive's cache.
    PRAGMA secure_delete = ON;            -- What is deleted does not linger in free pages.
    PRAGMA journal_size_limit = 16777216; -- One huge append does not leave a huge journal.
"""
_GROW = [
    f"UPDATE treadle_sessions SET {due}seq = ?, updated_at = ? WHERE minute = ? AND {ONLY_GROWS}"
    for due in ("", "due = ?, ")
]
"""Naming `due` rewrites its index, so most appends leave it out."""
_text = partial(str, encoding="utf-8", errors="replace")
"""A bad byte in one session's title must not fail a listing."""
_creating = Lock()
"""Closing a file drops all of this process's SQLite locks on it, so none opens it meanwhile."""


class SqliteStore(SqlStore):
    claims_expire = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = file = os.path.abspath(path)
        real = os.path.realpath(file)
        self.files = tuple(real + end for end in ("", "-wal", "-shm", "-journal", "-locks"))
        claims = files.FileClaims(real + "-locks", self)
        super().__init__(partial(_Database, file, claims), 1, batch=256)

    def __repr__(self) -> str:
        return f"SqliteStore({self.path!r})"


class _Database(SqlBackend):
    """The writes of a batch share one transaction, and so one flush to the disk."""

    joined = "group_concat(event, char(30))"
    size = "length(CAST(event AS BLOB))"

    _job: Job | None = None
    """A poller has none, and must not keep a read-only connection."""
    _deletes = False
    """Whether the open transaction removes a session."""
    _only_reads = False
    """The disk was full, so the connection cannot write. It is closed after each job."""
    _locked_out: sqlite3.OperationalError | None = None

    def __init__(self, path: str, claims: files.FileClaims) -> None:
        self.name = path
        self._claims = claims
        self._db: sqlite3.Connection | None = None
        self._commits = Commits(path, os.path.join(claims.folder, "commit"))
        self._flushes = False
        """Whether the connection is set to flush at each commit."""
        self._durable = False
        """Whether the present batch needs that."""
        self._sharing: list[Job] = []
        """The jobs whose results stand or fall with the open transaction."""

    def run(self, jobs: Sequence[Job]) -> None:
        self._durable = any(job.durable for job in jobs)
        self._locked_out = None
        waiting = sorted(jobs, key=lambda job: job.writes)  # Reads see only what is committed.
        while waiting:
            self._job = job = waiting.pop(0)
            try:
                job.result, job.error = job.work(self), None
            except StoreError as error:  # These are raised before the job's first write.
                job.error = error
            except Exception as error:  # It may be one session's damage, so the rest try again.
                waiting[:0] = [undone for undone in self._sharing if undone is not job]
                self._fail([job], error)
            if self._only_reads:
                self.close()
        if self._sharing:
            try:
                self._commit()
            except (sqlite3.Error, OSError) as error:
                self._fail(self._sharing, error)

    def _begin(self) -> sqlite3.Connection:
        """Start the batch's transaction, or join it."""
        if self._locked_out:
            raise self._locked_out
        db = self._db or self._open()
        if not self._sharing:
            if self._flushes != self._durable:
                db.execute(f"PRAGMA synchronous = {'FULL' if self._durable else 'NORMAL'}")
                self._flushes = self._durable
            try:
                db.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                self._locked_out = error  # One wait is enough for the whole batch.
                raise
        if self._job and self._job not in self._sharing[-1:]:
            self._sharing.append(self._job)
        return db

    def _commit(self) -> None:
        assert self._db
        self._commits.commit(self._db, durable=self._durable, purge=self._deletes)
        self._sharing, self._deletes = [], False

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        for job in jobs:
            job.error = _worded(self.name, error)
            job.error.__cause__ = error
        if self._sharing:
            self._sharing = []
            self.close()  # Which rolls back, whatever state the failure left.

    def _open(self) -> sqlite3.Connection:
        with _creating, suppress(FileExistsError):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            os.close(files.open_private(os.path.realpath(self.name), flags))
            files.sync_folder(os.path.dirname(self.name))
        try:
            return self._connect()
        except sqlite3.OperationalError as error:
            if not self._job or self._job.writes or error.sqlite_errorcode not in NO_ROOM:
                raise
        self._commits.check(without_room=True)
        db = self._db = read_only(self.name, without_room=True)
        db.text_factory, self._only_reads = _text, True
        self.version()
        return db

    def _connect(self) -> sqlite3.Connection:
        self._commits.check()
        db = self._db = sqlite3.connect(self.name, timeout=files.LOCK_SECONDS, isolation_level=None)
        db.text_factory = _text
        try:
            current = self.version() == FORMAT
            self._use_wal(db)
            db.executescript(_SETTINGS)
            self._flushes = False
            if not current:
                db.execute("BEGIN IMMEDIATE")
                self.migrate()
                db.execute("COMMIT")
            self._commits.prepare(db)
        except BaseException:
            self.close()
            raise
        return db

    @staticmethod
    def _use_wal(db: sqlite3.Connection) -> None:
        """Of processes that switch at once, SQLite turns some away without waiting."""
        deadline = time.monotonic() + files.LOCK_SECONDS
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)

    def close(self) -> None:
        self._commits.close()
        self._only_reads = False
        if db := self._db:
            self._db = None
            db.close()

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        return (self._db or self._open()).execute(sql, values).fetchall()

    def _raw_row(self, sql: str, values: Sequence[Any]) -> Row:
        db = self._db or self._open()
        db.text_factory = bytes  # A cast would give UTF-16, in an app's database that has it.
        try:
            return self.query(sql, values)[0]
        finally:
            db.text_factory = _text

    def _grow(self, asked: Append, values: list[Any], due: list[Any], row: list[Any]) -> bool:
        db = self._begin()
        self._check_claim(asked)
        if grows := db.execute(_GROW[len(due)], due + row).rowcount:
            self._insert(values)
        return bool(grows)

    def delete(self, session: SessionId, head: int | None) -> bool:
        self._deletes = True
        return super().delete(session, head)

    def _has_tables(self) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_master WHERE name = 'treadle_format'"))

    def _check_claim(self, asked: Append) -> None:
        self._claims.check(asked)

    def _lock_session(self, session: SessionId) -> SessionInfo:
        rows = self.query(f"SELECT {INFO} FROM treadle_sessions WHERE id = ?", (session,))
        return as_info(rows[0]) if rows else SessionInfo(id=session)

    def _lock_key(self, key: str) -> float:
        return time.time()

    def claim(self, session: SessionId) -> Claim | None:
        if not self._db:
            self._open()  # Nothing is made beside a file that is refused.
        return self._claims.claim(session)

    def release(self, claim: Claim) -> None:
        self._claims.release(claim)


def _worded(path: str, error: Exception) -> StoreError:
    if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CORRUPT:
        return StoreError(
            f"A part of {path} is damaged: {error}. Sessions in its other parts go on. "
            "Restore a backup, or rebuild the file with the sqlite3 program's .recover command."
        )
    return files.file_error(path, error)
