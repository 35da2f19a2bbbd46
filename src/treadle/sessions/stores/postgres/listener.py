"""The one connection on which a store hears from other replicas."""

import time
from collections.abc import Collection

from treadle.concurrency.threads import Worker
from treadle.sessions.stores.postgres.database import Database
from treadle.sessions.stores.postgres.messages import Assembler, Holding
from treadle.sessions.stores.postgres.relay import Relay
from treadle.sessions.stores.threaded import POLL_SECONDS, Poller
from treadle.types.data import SessionId

CHECK_SECONDS = 1.0
"""How often heads are read anyway, for a writer that died between its commit and its notice."""


class Listener(Worker):
    def __init__(self, database: Database, relay: Relay) -> None:
        self._database = database
        self._relay = relay
        self._poller = Poller(self, relay.watched)
        self._start_over()

    def _start_over(self) -> None:
        self._topics: dict[SessionId, str] = {}
        self._sessions: dict[str, SessionId] = {}
        self._announced: dict[SessionId, int] = {}
        self._assembler = Assembler()
        self._check_at = 0.0

    def tick(self) -> None:
        try:
            self._tick()
        except Exception:
            self.close()
            time.sleep(0.2)
            raise

    def _tick(self) -> None:
        if self._database.connection.pooled:  # Another client would get what it listened to.
            self._poller.tick()
            return time.sleep(POLL_SECONDS)
        relay, held = self._relay, self._relay.held.copy()
        fresh = not self._topics
        joined = self._listen(held.keys() | relay.watched.channels().keys())
        if joined or time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + CHECK_SECONDS
            self._poller.tick()
        claimed = [session for session, _ in held.items() - self._announced.items()]
        self._announced = held
        relay.send(self._database, [*relay.asks(now=fresh), *((s, Holding()) for s in claimed)])
        relay.ship(self._database)
        self._hear(POLL_SECONDS)

    def _listen(self, sessions: set[SessionId]) -> bool:
        """Listen to these sessions' topics alone, and say whether any is new."""
        connection = self._database.connection  # Opening it also reads the topics' secret.
        new = {session: self._relay.topic(session) for session in sessions - self._topics.keys()}
        changes = [f"UNLISTEN {self._topics.pop(old)}" for old in self._topics.keys() - sessions]
        if changes := changes + [f"LISTEN {topic}" for topic in new.values()]:
            connection.execute(";".join(changes), prepare=False)
            self._topics |= new
            self._sessions = {topic: session for session, topic in self._topics.items()}
        self._relay.listening = bool(self._topics)
        return bool(new)

    def _hear(self, seconds: float) -> None:
        for notice in self._database.connection.notifies(timeout=seconds):
            message = self._assembler.add(notice.payload)
            if message and (session := self._sessions.get(notice.channel)):
                self._relay.hear(session, message)

    def heads(self, sessions: Collection[SessionId]) -> dict[SessionId, int]:
        heads = self._database.heads(sessions)
        self._hear(0)  # Deltas that were sent before these appends come first.
        return heads

    def close(self) -> None:
        self._database.close()
        self._relay.listening = False
        self._start_over()
