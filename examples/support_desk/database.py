"""Users, tickets, replies and refunds, in SQLite."""

import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from pathlib import Path

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS users (id TEXT PRIMARY KEY, is_manager INTEGER, token_hash TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS tickets (
    id INTEGER PRIMARY KEY, owner TEXT, subject TEXT, paid_cents INTEGER, card TEXT
);
CREATE TABLE IF NOT EXISTS replies (ticket INTEGER, author TEXT, text TEXT);
CREATE TABLE IF NOT EXISTS refunds (
    id INTEGER PRIMARY KEY, ticket INTEGER, cents INTEGER, reason TEXT, key TEXT UNIQUE
);
INSERT OR IGNORE INTO users (id, is_manager) VALUES
    ('alice', 0), ('bob', 0), ('manager', 1), ('owner', 1);
INSERT OR IGNORE INTO tickets VALUES
    (1, 'alice', 'The kettle arrived broken', 4900, '4242 4242 4242 4242'),
    (2, 'alice', 'Where is my teapot?', 2500, '4242 4242 4242 4242'),
    (3, 'bob', 'I was charged twice', 1800, '5555 5555 5555 4444');
"""


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self) -> None:
        with closing(sqlite3.connect(self.path)) as connection:
            connection.executescript(SCHEMA)

    @contextmanager
    def transaction(self, *, writing: bool = False) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
            connection.row_factory = sqlite3.Row
            connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield connection

    def issue_tokens(self) -> dict[str, str]:
        """A new token for each user. Only its hash is kept."""
        with self.transaction(writing=True) as db:
            users = db.execute("SELECT id FROM users").fetchall()
            tokens = {user["id"]: secrets.token_urlsafe(24) for user in users}
            for id, token in tokens.items():
                db.execute("UPDATE users SET token_hash = ? WHERE id = ?", (_hash(token), id))
        return tokens

    def user(self, *, id: str = "", token: str = "") -> sqlite3.Row | None:
        with self.transaction() as db:
            query = "SELECT id, is_manager FROM users WHERE id = ? OR token_hash = ?"
            return db.execute(query, (id, _hash(token))).fetchone()


def _hash(token: str) -> str:
    return sha256(token.encode()).hexdigest()
