"""One connection's work: the shared SQL under row locks, and claims as leases."""

import time
from collections.abc import Sequence
from typing import Any, cast

import msgspec
import psycopg

from treadle.concurrency.threads import Job
from treadle.errors import StoreError
from treadle.sessions.store import Claim, SessionInfo, superseded
from treadle.sessions.stores.codec import FORMAT
from treadle.sessions.stores.postgres.messages import Piece
from treadle.sessions.stores.postgres.relay import Relay
from treadle.sessions.stores.postgres.server import BEGIN_POOLED, Connection, Server
from treadle.sessions.stores.sql import INFO, MIGRATIONS, ONLY_GROWS, Row, SqlBackend, as_info
from treadle.sessions.stores.threaded import Append
from treadle.types.data import SessionId, next_id
from treadle.types.events import Event

LEASE_SECONDS = 10.0

_OWN_MIGRATIONS = {
    1: (
        """CREATE TABLE treadle_claims (
            session TEXT PRIMARY KEY, epoch BIGINT GENERATED ALWAYS AS IDENTITY,
            token TEXT NOT NULL, expires TIMESTAMPTZ NOT NULL)""",
        # Any role may LISTEN, so topics are named by what only those who may read can know.
        "CREATE TABLE treadle_secret AS SELECT gen_random_uuid()::text AS secret",
    )
}
_MIGRATION_LOCK = 0x74726561646C65
_EXPIRY = "clock_timestamp() + make_interval(secs => ?)"
# Renewing locks the claim's row, so a takeover comes wholly before an append or after.
_RENEW = (
    f"UPDATE treadle_claims SET expires = {_EXPIRY} WHERE session = ? AND epoch = ? RETURNING 1"
)
# It commits by itself, so it waits for no other writer: it must not land after its caller gave up.
_GROW = f"""WITH held AS ({{held}}), grown AS (
    UPDATE treadle_sessions SET {{due}}seq = ?, updated_at = ?, minute = ? WHERE id = (
        SELECT id FROM treadle_sessions WHERE {ONLY_GROWS} AND EXISTS (SELECT FROM held)
        FOR NO KEY UPDATE SKIP LOCKED)
    RETURNING 1)
    INSERT INTO treadle_events SELECT new.* FROM grown, (VALUES {{marks}}) new"""


class Database(SqlBackend):
    migrations = {n: (*shared, *_OWN_MIGRATIONS.get(n, ())) for n, shared in MIGRATIONS.items()}  # noqa: RUF012
    joined = "convert_to(string_agg(event, chr(30) ORDER BY seq), 'UTF8')"
    size = "octet_length(event)"
    sweep = """DELETE FROM treadle_uses WHERE (key, n) IN (
        SELECT key, n FROM treadle_uses WHERE expires <= ? LIMIT 100 FOR UPDATE SKIP LOCKED)"""

    def __init__(self, server: Server, relay: Relay, lease: float) -> None:
        self.name = server.name
        self._server = server
        self._relay = relay
        self._lease = lease
        self._cursor: psycopg.Cursor[Row] | None = None
        self._token = ""
        """Names the present job, so that its second try knows the work of its first."""

    @property
    def connection(self) -> Connection:
        return cast(Connection, (self._cursor or self._open()).connection)

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._token = next_id()
            try:
                job.result = self._persist(job)
            except StoreError as error:
                job.error = error

    def _persist(self, job: Job) -> Any:
        pause = 0.0  # The first failure is often only a connection that went stale.
        first = time.monotonic()
        while True:
            self._server.check(job.queued_at, first if pause else None)
            began = time.monotonic()
            try:
                result = job.work(self)
            except psycopg.Error as error:
                self.close()
                self._server.failed(error, began)
            except BaseException:
                self._roll_back()
                raise
            else:
                self._server.answered()
                return result
            time.sleep(pause)
            pause = min(pause * 2 + 0.02, 0.5)

    def _in_transaction(self) -> bool:
        return bool(self._cursor and self.connection.pgconn.transaction_status)

    def _roll_back(self) -> None:
        try:
            if self._in_transaction():
                self.query("ROLLBACK")
        except psycopg.Error:
            self.close()

    def _open(self) -> psycopg.Cursor[Row]:
        cursor = self._cursor = self._server.connect().cursor()
        try:
            if self.version() != FORMAT:
                self._begin()
                self.query("SELECT pg_advisory_xact_lock(?)", (_MIGRATION_LOCK,))
                self.connection.migrating = True
                self.migrate()
                self.query("COMMIT")
                self.connection.migrating = False
            self._relay.secret = self.query("SELECT secret FROM treadle_secret")[0][0]
        except BaseException:
            self.close()
            raise
        return cursor

    def close(self) -> None:
        if cursor := self._cursor:
            self._cursor = None
            cursor.connection.close()

    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        cursor = self._cursor or self._open()
        if values:
            cursor.execute(sql.replace("?", "%s"), values, binary=True)
        else:
            cursor.execute(sql, prepare=False)
        return [] if cursor.rownumber is None else cursor.fetchall()

    def _write(self, sql: str, values: Sequence[Any]) -> list[Row]:
        """A statement that commits by itself. Behind a pooler, only a transaction has settings."""
        if not self.connection.pooled:
            return self.query(sql, values)
        self._begin()
        rows = self.query(sql, values)
        self.connection.execute("COMMIT")  # On another cursor, which leaves the count of rows.
        return rows

    def _grow(self, asked: Append, values: list[Any], due: list[Any], row: list[Any]) -> bool:
        marks = ", ".join(["(?, ?, ?)"] * (len(values) // 3))
        claim = [self._lease, asked.session, asked.claim.epoch] if asked.claim else []
        held, values = _RENEW if claim else "SELECT", claim + due + row + values
        self._write(_GROW.format(held=held, due="due = ?, " * len(due), marks=marks), values)
        return bool(self._cursor and self._cursor.rowcount)

    def _has_tables(self) -> bool:
        # Unlike to_regclass, whose cache may predate the lock, this sees what has just been made.
        sql = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = ANY(current_schemas(?))"
        return bool(self.query(sql, ("treadle_format", False)))

    def _begin(self) -> None:
        self.query(BEGIN_POOLED if self.connection.pooled else "BEGIN")

    def _check_claim(self, asked: Append) -> None:
        if asked.claim and not self.query(_RENEW, (self._lease, asked.session, asked.claim.epoch)):
            raise superseded(asked.session)

    def _lock_session(self, session: SessionId) -> SessionInfo:
        sql = "INSERT INTO treadle_sessions (id) VALUES (?) ON CONFLICT (id) DO UPDATE"
        return as_info(self.query(f"{sql} SET id = excluded.id RETURNING {INFO}", (session,))[0])

    def append(self, asked: Append) -> list[Event]:
        if asked.claim:  # Followers get the last of a reply's deltas before the reply.
            self._relay.ship(self, [asked.session])
        news = super().append(asked)
        if not news:
            self.query("ROLLBACK")
            return news
        # Inside the transaction, NOTIFY would make all commits take turns at the disk.
        payload = msgspec.json.encode(Piece(asked.claim.epoch if asked.claim else 0, news[-1].seq))
        commit = "COMMIT; " if self._in_transaction() else ""
        self.query(f"{commit}NOTIFY {self._relay.topic(asked.session)}, '{payload.decode()}'")
        return news

    def delete(self, session: SessionId, head: int | None) -> bool:
        gone = super().delete(session, head)
        self.query("COMMIT")
        return gone

    def _lock_key(self, key: str) -> float:
        sql = "SELECT pg_advisory_xact_lock(?), extract(epoch FROM clock_timestamp())::float8"
        now: float = self.query(sql, (int(key[:15], 16),))[0][1]
        return now

    def take(self, key: str, limit: int, seconds: float) -> float:
        wait = super().take(key, limit, seconds)
        self.query("COMMIT")
        return wait

    def claim(self, session: SessionId) -> Claim | None:
        take = (
            f"INSERT INTO treadle_claims (session, token, expires) VALUES (?, ?, {_EXPIRY}) "
            "ON CONFLICT DO NOTHING RETURNING epoch"
        )
        free = (
            "DELETE FROM treadle_claims WHERE session = ? "
            "AND (expires < clock_timestamp() OR token = ?) RETURNING 1"
        )
        while not (rows := self._write(take, (session, self._token, self._lease))):
            if not self._write(free, (session, self._token)):
                return None
        claim = Claim(session, rows[0][0])
        self._relay.hold(claim)
        return claim

    def release(self, claim: Claim) -> None:
        sql = "DELETE FROM treadle_claims WHERE session = ? AND epoch = ?"
        self._write(sql, (claim.session, claim.epoch))

    def renew(self) -> None:
        """Renew the leases. A locked one is being renewed by an append, or being taken over."""
        if not (held := self._relay.epochs()):
            return
        try:
            self._write(
                f"UPDATE treadle_claims SET expires = {_EXPIRY} WHERE session IN (SELECT session "
                "FROM treadle_claims WHERE session = ANY(?) AND epoch = ANY(?) "
                "FOR UPDATE SKIP LOCKED)",
                (self._lease, list(held), list(held.values())),
            )
        except psycopg.Error:
            self.close()
            raise
