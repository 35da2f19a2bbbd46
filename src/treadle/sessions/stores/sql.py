"""The tables and statements that SQLite and PostgreSQL share."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

from treadle.errors import StoreError
from treadle.sessions.store import Selection, SessionInfo, due_after, missing
from treadle.sessions.stores.codec import DETACHED, FORMAT, check_format, decode, digest, encode
from treadle.sessions.stores.threaded import Append, Backend, ThreadedStore
from treadle.types import events as log
from treadle.types.data import SessionId
from treadle.types.events import Event

MIGRATIONS: dict[int, tuple[str, ...]] = {
    1: (
        "CREATE TABLE treadle_format (version INTEGER PRIMARY KEY)",
        """CREATE TABLE treadle_sessions (
            id TEXT PRIMARY KEY, agent TEXT NOT NULL DEFAULT '', owner TEXT, parent TEXT,
            title TEXT NOT NULL DEFAULT '', created_at DOUBLE PRECISION NOT NULL DEFAULT 0,
            updated_at DOUBLE PRECISION NOT NULL DEFAULT 0, seq BIGINT NOT NULL DEFAULT 0,
            waiting BOOLEAN NOT NULL DEFAULT FALSE, minute BIGINT NOT NULL DEFAULT 0)""",
        # By the minute, not by `updated_at`, so that most appends rewrite no index.
        "CREATE INDEX treadle_recent ON treadle_sessions (minute) WHERE parent IS NULL",
        "CREATE INDEX treadle_owned ON treadle_sessions (owner, minute) WHERE owner IS NOT NULL",
        "CREATE INDEX treadle_children ON treadle_sessions (parent) WHERE parent IS NOT NULL",
        "CREATE INDEX treadle_waiting ON treadle_sessions (minute) WHERE waiting",
        """CREATE TABLE treadle_events (
            session TEXT NOT NULL, seq BIGINT NOT NULL, event TEXT NOT NULL,
            PRIMARY KEY (session, seq))""",
        """CREATE TABLE treadle_uses (
            key TEXT NOT NULL, n BIGINT NOT NULL, expires DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (key, n))""",
        "CREATE INDEX treadle_expiry ON treadle_uses (expires)",
    ),
    2: (
        "ALTER TABLE treadle_sessions ADD COLUMN due DOUBLE PRECISION",
        """UPDATE treadle_sessions SET due = 0 WHERE parent IS NULL AND NOT EXISTS (
            SELECT 1 FROM treadle_events last WHERE session = id AND last.seq = treadle_sessions.seq
            AND substr(event, 1, 19) = '{"type":"TurnEnded"')""",
        "CREATE INDEX treadle_due ON treadle_sessions (due) WHERE due IS NOT NULL",
        "CREATE INDEX treadle_by_agent ON treadle_sessions (agent, minute) WHERE parent IS NULL",
        """CREATE INDEX treadle_by_user ON treadle_sessions (agent, owner, minute)
            WHERE parent IS NULL AND owner IS NOT NULL""",
        "DROP INDEX treadle_waiting",
        "CREATE INDEX treadle_waiting ON treadle_sessions (agent, owner) WHERE waiting",
        """CREATE TABLE treadle_unknown (
            session TEXT NOT NULL, call_id TEXT NOT NULL, PRIMARY KEY (session, call_id))""",
        """INSERT INTO treadle_unknown SELECT DISTINCT session, '' FROM treadle_events
            WHERE event LIKE '%"outcome":"unknown"%' OR event LIKE '%"UnknownInherited"%'""",
        "CREATE TABLE treadle_attachments (digest TEXT PRIMARY KEY, data BYTEA NOT NULL)",
        """CREATE TABLE treadle_attached (
            session TEXT NOT NULL, digest TEXT NOT NULL, PRIMARY KEY (session, digest))""",
        "CREATE INDEX treadle_sharing ON treadle_attached (digest)",
    ),
}
"""The statements that reach each `FORMAT` from the one before."""

_COLUMNS = SessionInfo.__struct_fields__
INFO = ", ".join(_COLUMNS)
_SAVE_INFO = (
    f"INSERT INTO treadle_sessions ({INFO}, minute) VALUES ({'?, ' * len(_COLUMNS)}?) "
    "ON CONFLICT (id) DO UPDATE SET "
    + ", ".join(f"{column} = excluded.{column}" for column in (*_COLUMNS[1:], "minute"))
)
ONLY_GROWS = "id = ? AND seq = ? AND (NOT waiting OR ?) AND (title <> '' OR ?)"
"""Finds a session whose row the next events will change in only its number and times."""
_UNUSUAL = frozenset(
    {
        log.SessionStarted,
        log.InputScheduled,
        log.ApprovalAsked,
        log.CallResolved,
        log.UnknownInherited,
    }
)
_AS_IT_IS = -1
"""Usual events leave the due time alone, or set it to one value whatever it was."""
_OPEN_OUTCOMES = ("unknown", "interrupted")
_UNSETTLED = """id IN (SELECT session FROM treadle_unknown
    UNION ALL SELECT id FROM treadle_sessions WHERE due IS NOT NULL)"""
"""A call that a crash has cut short is in an open turn, and each of those has a `due`."""
_ATTACHED = "FROM treadle_attached WHERE session = ?"
_PAGE = 500
_LARGE = 100_000
"""An event of this many bytes is fetched alone, since a value cannot hold more than 1 GB."""
_AT_ONCE = 300
"""Rows a statement, which keeps within any SQLite's limit on parameters."""

Row = tuple[Any, ...]


class SqlBackend(Backend):
    """Statements take `?` parameters. The subclass commits what `_begin` starts."""

    name: str
    """Says which database it is, and holds no secret."""
    joined: str
    """Joins the `event` column as UTF-8, with U+001E between, which JSON text never holds."""
    size: str
    """The bytes in an `event`."""
    migrations: dict[int, tuple[str, ...]] = MIGRATIONS
    sweep = "DELETE FROM treadle_uses WHERE expires <= ?"

    @abstractmethod
    def query(self, sql: str, values: Sequence[Any] = ()) -> list[Row]: ...

    @abstractmethod
    def _grow(self, asked: Append, values: list[Any], due: list[Any], row: list[Any]) -> bool:
        """Check the claim, and write the `event_values` and any `due`, if `ONLY_GROWS` finds a row.

        `row` has the new `seq`, `updated_at` and `minute`, and then the values of that test.
        """

    @abstractmethod
    def _has_tables(self) -> bool: ...

    @abstractmethod
    def _begin(self) -> object:
        """Start a transaction."""

    @abstractmethod
    def _check_claim(self, asked: Append) -> None:
        """Raise `superseded`, or else keep the claim from changing hands until the commit."""

    @abstractmethod
    def _lock_session(self, session: SessionId) -> SessionInfo:
        """Keep other writers out, and return the session's row."""

    @abstractmethod
    def _lock_key(self, key: str) -> float:
        """Keep others from counting uses of a key, and return the time that all go by."""

    def _raw_row(self, sql: str, values: Sequence[Any]) -> Row:
        """The one row of a query, with `joined` as bytes."""
        return self.query(sql, values)[0]

    def _line(self, session: SessionId, seq: int) -> bytes | None:
        sql = f"SELECT {self.joined} FROM treadle_events WHERE session = ? AND seq = ?"
        return self._raw_row(sql, (session, seq))[0] or None

    def _lines(self, session: SessionId, after: int) -> Iterator[bytes]:
        # A page is one value: each row would give up the GIL, which a busy loop is slow to return.
        rows = "FROM treadle_events WHERE session = ? AND seq > ?"
        small = f"CASE WHEN {self.size} < {_LARGE} THEN event ELSE '-' END AS event"
        sql = (
            f"SELECT {self.joined}, coalesce((SELECT seq FROM treadle_sessions WHERE id = ?), 0) "
            f"FROM (SELECT seq, {small} {rows} ORDER BY seq LIMIT {_PAGE}) page"
        )
        while True:
            page, head = self._raw_row(sql, (session, session, after))
            for line in (lines := page.split(b"\x1e") if page else []):
                after += 1
                if line == b"-":
                    line = self._line(session, after) or line
                yield line
            if len(lines) < _PAGE:
                break
        if after < head or (lines and after > head):
            cause = f"treadle_sessions counts {head} events, and treadle_events does not"
            raise self._damage(session, min(after, head) + 1, cause)

    def version(self) -> int:
        """The format that the database is in, or 0 if it is new. A newer one is refused."""
        if not self._has_tables():
            return 0
        found: int = self.query("SELECT max(version) FROM treadle_format")[0][0]
        check_format(found, self.name)
        return found

    def migrate(self) -> None:
        """Bring the tables up to date. The caller keeps others out meanwhile."""
        for version in range(self.version() + 1, FORMAT + 1):
            for statement in self.migrations[version]:
                self.query(statement)
            self.query("INSERT INTO treadle_format VALUES (?)", (version,))

    def skim(self, session: SessionId, after: int) -> tuple[list[Event], list[Event]]:
        events, lacking = [], []
        for seq, line in enumerate(self._lines(session, after), after + 1):
            events.append(event := self._decoded(session, seq, line))
            if DETACHED in line:
                lacking.append(event)
        return events, lacking

    def event(self, session: SessionId, seq: int) -> Event | None:
        line = self._line(session, seq)
        self._load(session, [event := self._decoded(session, seq, line) if line else None])
        return event

    def _decoded(self, session: SessionId, seq: int, line: bytes) -> Event:
        try:
            event = decode(line)
        except StoreError as error:
            raise self._damage(session, seq, error) from error
        if event.seq != seq:
            raise self._damage(session, seq, f"event {event.seq} stands in its place")
        return event

    def _attachment(self, session: SessionId, digest: str) -> bytes | None:
        sql = f"SELECT data FROM treadle_attachments WHERE digest = (SELECT digest {_ATTACHED}"
        rows = self.query(f"{sql} AND digest = ?)", (session, digest))
        return rows[0][0] if rows else None

    def _attach(self, session: SessionId, attachments: dict[str, bytes]) -> None:
        """Sessions share equal bytes, but only one that brings them gets to name them."""
        own = f"SELECT 1 {_ATTACHED} AND digest = ?"
        new = [key for key in attachments if not self.query(own, (session, key))]
        if lacking := [key for key in new if not attachments[key]]:
            raise missing(session, lacking[0])
        self._lock_attachments(new)
        for key in new:
            if not self.query("SELECT 1 FROM treadle_attachments WHERE digest = ?", (key,)):
                self.query("INSERT INTO treadle_attachments VALUES (?, ?)", (key, attachments[key]))
            self.query("INSERT INTO treadle_attached VALUES (?, ?)", (session, key))

    def _lock_attachments(self, keys: list[str]) -> None:
        """One lock covers many, since a server has only so many."""
        for start in sorted({key[:2] for key in keys}):
            self._lock_key(digest(start))

    def _damage(self, session: SessionId, seq: int, cause: object) -> StoreError:
        return StoreError(
            f"Event {seq} of session {session!r} in {self.name} is damaged: {cause}. "
            "Repair its row, or delete the session."
        )

    def append(self, asked: Append) -> list[Event]:
        kinds = set(map(type, asked.events))
        usual = 0 < len(asked.events) <= _AT_ONCE and kinds.isdisjoint(_UNUSUAL)
        for event in asked.events if log.CallFinished in kinds else ():
            if type(event) is log.CallFinished and event.outcome in _OPEN_OUTCOMES:
                usual = False
        attachments: dict[str, bytes] = {}
        new = asked.numbered(asked.after, ())
        values = event_values(asked.session, new, attachments)
        if usual and asked.after and not attachments:
            due = due_after(_AS_IT_IS, new)
            stays_waiting = log.TurnEnded not in kinds and log.TurnPaused not in kinds
            where = (asked.session, asked.after, stays_waiting, log.InputQueued not in kinds)
            row = [new[-1].seq, new[-1].at, minute(new[-1].at), *where]
            if self._grow(asked, values, [] if due == _AS_IT_IS else [due], row):
                return new
        self._begin()
        self._check_claim(asked)
        old = self._lock_session(asked.session)
        unseen = self.read(asked.session, asked.after) if old.seq > asked.after else []
        if new := asked.numbered(old.seq, unseen):
            self._attach(asked.session, attachments)
            self._insert(event_values(asked.session, new, {}) if unseen else values)
            self._index(old.after(new))
            for event in new:
                self._index_outcome(asked.session, event)
        return unseen + new

    def _index_outcome(self, session: SessionId, event: Event) -> None:
        """Note each call that may be unsettled. The log says which of them really are."""
        note = "INSERT INTO treadle_unknown VALUES (?, ?) ON CONFLICT DO NOTHING"
        if type(event) is log.CallResolved:
            sql = "DELETE FROM treadle_unknown WHERE session = ? AND call_id = ?"
            self.query(sql, (session, event.call_id))
        elif type(event) is log.CallFinished and event.outcome in _OPEN_OUTCOMES:
            if event.guard != "unlisted":
                self.query(note, (session, event.call_id))
        elif type(event) is log.UnknownInherited and event.guard not in ("unlisted", "finished"):
            self.query(note, (session, event.started.call_id))

    def _insert(self, values: list[Any]) -> None:
        for start in range(0, len(values), 3 * _AT_ONCE):
            some = values[start : start + 3 * _AT_ONCE]
            marks = ", ".join(["(?, ?, ?)"] * (len(some) // 3))
            self.query(f"INSERT INTO treadle_events VALUES {marks}", some)

    def _index(self, info: SessionInfo) -> None:
        row = [getattr(info, column) for column in _COLUMNS]
        self.query(_SAVE_INFO, [*row, minute(info.updated_at)])

    def heads(self, sessions: Collection[SessionId]) -> dict[SessionId, int]:
        heads, ids = dict.fromkeys(sessions, 0), list(sessions)
        for start in range(0, len(ids), _AT_ONCE):
            some = ids[start : start + _AT_ONCE]
            marks = ", ".join("?" * len(some))
            sql = f"SELECT id, seq FROM treadle_sessions WHERE id IN ({marks})"
            heads.update(self.query(sql, some))
        return heads

    def sessions(self, wanted: Selection) -> list[SessionInfo]:
        until, prefix = wanted.after[0] if wanted.after else wanted.before, wanted.not_prefixed
        # `coalesce` keeps the planner off the indexes of all sessions, where few are wanted.
        few = wanted.waiting or wanted.unsettled
        tests: dict[str, Sequence[Any] | None] = {
            "coalesce(parent, '') = ''" if few else "parent IS NULL": None if wanted.parent else (),
            "parent = ?": [wanted.parent],
            "coalesce(owner, NULL) = ?" if wanted.unsettled else "owner = ?": [wanted.owner],
            "agent = ?": [wanted.agent],
            "updated_at < ?": [wanted.before],
            "(updated_at, id) < (?, ?)": wanted.after,
            "minute <= ?": None if until is None else [minute(min(max(until, 0), 1e15))],
            f"substr(id, 1, {len(prefix or '')}) <> ?": [prefix],
            "waiting": () if wanted.waiting else None,
            _UNSETTLED: () if wanted.unsettled else None,
        }
        given = {test: it for test, it in tests.items() if it is not None and None not in it}
        limit = 2**62 if wanted.limit is None else max(wanted.limit, 0)
        rows = self.query(
            f"SELECT {INFO} FROM treadle_sessions WHERE seq > 0 AND {' AND '.join(given)} "
            f"ORDER BY {'' if few else 'minute DESC, '}updated_at DESC, id DESC LIMIT ?",
            [*chain.from_iterable(given.values()), limit],
        )
        return [as_info(row) for row in rows]

    def due(self, by: float) -> list[SessionInfo]:
        sql = f"SELECT {INFO} FROM treadle_sessions WHERE due <= ? AND parent IS NULL ORDER BY due"
        return [as_info(row) for row in self.query(sql, (min(by, 1e300),))]

    def delete(self, session: SessionId, head: int | None) -> bool:
        self._begin()
        seq = self._lock_session(session).seq
        if head is not None and seq > head:
            return False
        self.query("DELETE FROM treadle_sessions WHERE id = ?", (session,))
        keys = [key for (key,) in self.query(f"SELECT digest {_ATTACHED}", (session,))]
        self._lock_attachments(keys)
        for table in ("events", "unknown", "attached"):
            self.query(f"DELETE FROM treadle_{table} WHERE session = ?", (session,))
        unused = "NOT EXISTS (SELECT 1 FROM treadle_attached WHERE digest = ?)"
        for key in keys:
            self.query(f"DELETE FROM treadle_attachments WHERE digest = ? AND {unused}", (key, key))
        return True

    def take(self, key: str, limit: int, seconds: float) -> float:
        """Uses are numbered, so the one that decides is found without counting."""
        self._begin()
        now = self._lock_key(key)
        self.query(self.sweep, (now,))
        ((last,),) = self.query("SELECT coalesce(max(n), 0) FROM treadle_uses WHERE key = ?", [key])
        sql = "SELECT expires FROM treadle_uses WHERE key = ? AND n = ? AND expires > ?"
        if deciding := self.query(sql, (key, last + 1 - limit, now)):
            return float(deciding[0][0] - now)
        self.query("INSERT INTO treadle_uses VALUES (?, ?, ?)", (key, last + 1, now + seconds))
        return 0.0


def event_values(session: SessionId, events: list[Event], found: dict[str, bytes]) -> list[Any]:
    """Encode them all before the first write, so that a bad one spoils no shared transaction."""
    return [value for it in events for value in (session, it.seq, encode(it, found).decode())]


def minute(at: float) -> int:
    return int(at // 60)


def as_info(row: Row) -> SessionInfo:
    fields = dict(zip(_COLUMNS, row, strict=True))
    fields["waiting"] = bool(fields["waiting"])
    return SessionInfo(**fields)


class SqlStore(ThreadedStore[SqlBackend]):
    async def due(self, by: float) -> list[SessionInfo]:
        return await self._run(lambda backend: backend.due(by))

    async def take(self, key: str, limit: int, seconds: float) -> float:
        if limit < 1:
            return seconds
        return await self._run(lambda b: b.take(digest(key), limit, seconds), writes=True)
