"""One connection's work: the shared SQL under row locks, and claims as leases."""

import time
from collections.abc import Sequence
from typing import Any

import psycopg

from treadle.errors import StoreError
from treadle.sessions.store import Claim, superseded
from treadle.sessions.stores.codec import FORMAT
from treadle.sessions.stores.postgres.messages import Appended, payloads
from treadle.sessions.stores.postgres.relay import Relay
from treadle.sessions.stores.postgres.server import Server
from treadle.sessions.stores.sql import INFO, MIGRATIONS, Row, SqlBackend
from treadle.sessions.stores.threads import Job
from treadle.types.events import Event
from treadle.types.ids import SessionId, new_id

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


class Database(SqlBackend):
    migrations = {n: (*shared, *_OWN_MIGRATIONS.get(n, ())) for n, shared in MIGRATIONS.items()}  # noqa: RUF012
    joined = "convert_to(string_agg(event, chr(30) ORDER BY seq), 'UTF8')"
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
    def connection(self) -> psycopg.Connection[Row]:
        return (self._cursor or self._open()).connection

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._token = new_id()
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

    def _roll_back(self) -> None:
        try:
            if self._cursor and self.connection.info.transaction_status:
                self.query("ROLLBACK")
        except psycopg.Error:
            self.close()

    def _open(self) -> psycopg.Cursor[Row]:
        cursor = self._cursor = self._server.connect().cursor()
        try:
            if self.version() != FORMAT:
                self.query("BEGIN")
                self.query("SELECT pg_advisory_xact_lock(?)", (_MIGRATION_LOCK,))
                self.migrate()
                self.query("COMMIT")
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

    def _has_tables(self) -> bool:
        # Unlike to_regclass, whose cache may predate the lock, this sees what has just been made.
        sql = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = ANY(current_schemas(?))"
        return bool(self.query(sql, ("treadle_format", False)))

    def _lock_session(self, session: SessionId, claim: Claim | None, durable: bool) -> Row | None:
        self.query("BEGIN")
        # Renewing locks the claim's row, so a takeover comes wholly before this append or after.
        if claim and not self.query(
            f"UPDATE treadle_claims SET expires = {_EXPIRY} WHERE session = ? AND epoch = ? "
            "RETURNING 1",
            (self._lease, session, claim.epoch),
        ):
            raise superseded(session)
        sql = f"SELECT {INFO} FROM treadle_sessions WHERE id = ? FOR UPDATE"
        while not (rows := self.query(sql, (session,))):
            self.query(
                "INSERT INTO treadle_sessions (id) VALUES (?) ON CONFLICT DO NOTHING", (session,)
            )
        return rows[0]

    def append(
        self,
        session: SessionId,
        events: Sequence[Event],
        after: int,
        claim: Claim | None,
        exclusive: bool,
        durable: bool,
    ) -> list[Event]:
        if claim:  # Followers get the last of a reply's deltas before the reply.
            self._relay.ship(self, [session])
        news = super().append(session, events, after, claim, exclusive, durable)
        if not news:
            self.query("ROLLBACK")
            return news
        # Inside the transaction, NOTIFY would make all commits take turns at the disk.
        (payload,) = payloads(Appended(news[-1].seq, claim is not None))
        self.query(f"COMMIT; NOTIFY {self._relay.topic(session)}, '{payload}'")
        return news

    def delete(self, session: SessionId) -> None:
        self.query("BEGIN")
        super().delete(session)
        self.query("COMMIT")

    def _lock_key(self, key: str) -> float:
        self.query("BEGIN")
        sql = "SELECT pg_advisory_xact_lock(?), extract(epoch FROM clock_timestamp())::float8"
        now: float = self.query(sql, (int(key[:15], 16),))[0][1]
        return now

    def take(self, key: str, limit: int, seconds: float) -> float:
        wait = super().take(key, limit, seconds)
        self.query("COMMIT")
        return wait

    def claim(self, session: SessionId) -> Claim | None:
        self.query(
            "DELETE FROM treadle_claims WHERE session = ? "
            "AND (expires < clock_timestamp() OR token = ?)",
            (session, self._token),
        )
        rows = self.query(
            f"INSERT INTO treadle_claims (session, token, expires) VALUES (?, ?, {_EXPIRY}) "
            "ON CONFLICT DO NOTHING RETURNING epoch",
            (session, self._token, self._lease),
        )
        if not rows:
            return None
        claim = Claim(session, rows[0][0])
        self._relay.hold(claim)
        return claim

    def release(self, claim: Claim) -> None:
        sql = "DELETE FROM treadle_claims WHERE session = ? AND epoch = ?"
        self.query(sql, (claim.session, claim.epoch))

    def tick(self) -> None:
        """Renew the leases. A locked one is being renewed by an append, or being taken over."""
        held = self._relay.held.copy()
        try:
            self.query(
                f"UPDATE treadle_claims SET expires = {_EXPIRY} WHERE session IN (SELECT session "
                "FROM treadle_claims WHERE session = ANY(?) AND epoch = ANY(?) "
                "FOR UPDATE SKIP LOCKED)",
                (self._lease, list(held), list(held.values())),
            )
        except psycopg.Error:
            self.close()
            raise
