"""The one connection on which a store hears from other replicas."""

import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from treadle.concurrency.threads import Worker
from treadle.sessions.store import Channel
from treadle.sessions.stores.postgres.database import Database
from treadle.sessions.stores.postgres.messages import (
    Following,
    Holding,
    Message,
    Piece,
    decode_message,
    from_lines,
)
from treadle.sessions.stores.postgres.relay import ASK_SECONDS, Relay
from treadle.sessions.stores.threaded import POLL_SECONDS, Watched
from treadle.types.data import SessionId
from treadle.types.live import LiveEvent

CHECK_SECONDS = 1.0
"""How often heads are read anyway, for a writer that died between its commit and its notice."""


@dataclass
class _Copy:
    """What has arrived of another replica's latest segment."""

    channel: Channel
    ask_at: float = 0.0
    segment: tuple[int, int] = (0, 0)
    """Its epoch and anchor."""
    received: int = 0
    unread: bytearray = field(default_factory=bytearray)
    events: list[LiveEvent] = field(default_factory=list)

    def add(self, piece: Piece) -> None:
        """Take a piece only where it continues what is there. A lost one is asked for again."""
        channel, segment = self.channel, (piece.epoch, piece.anchor)
        if segment > self.segment:
            self.segment, self.received, self.unread, self.events = segment, 0, bytearray(), []
            channel.current = None
        if segment < self.segment:
            return
        if piece.start > self.received:
            self.ask_at = min(self.ask_at, time.monotonic() + 2 * POLL_SECONDS)
        elif text := piece.text[self.received - piece.start :]:
            if not self.received and channel.upcoming <= piece.anchor:
                self.events = channel.begin(piece.anchor)
            self.received += len(text)
            self.unread += text
            if b"\n" in text:
                *lines, self.unread = self.unread.split(b"\n")
                self.events += list(from_lines(lines))
            for wake in channel.followers:
                wake()

    def hide(self) -> None:
        """It is no longer kept up, so a later follower must not be shown it."""
        if self.channel.current is self.events:
            self.channel.current = None
            self.channel.segments.clear()


class Listener(Worker):
    def __init__(self, database: Database, relay: Relay, watched: Watched) -> None:
        self._database, self._relay, self._watched = database, relay, watched
        self._topics: dict[str, SessionId] = {}
        self._announced: dict[SessionId, int] = {}
        self._copies: dict[SessionId, _Copy] = {}
        self._check_at = 0.0

    def tick(self) -> None:
        try:
            if self._database.connection.pooled:  # Another client would get what it listened to.
                self._watched.poll(self._database.heads)
            else:
                self._exchange()
        except Exception:
            self.close()
            time.sleep(0.2)
            raise

    def _exchange(self) -> None:
        held, watched = self._relay.epochs(), self._watched.channels()
        if self._listen(held.keys() | watched.keys()) or time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + CHECK_SECONDS
            self._watched.poll(self._heads)
        self._follow({id: it for id, it in watched.items() if it.followers and id not in held})
        messages: list[tuple[SessionId, Message]] = [
            (session, Holding()) for session, _ in held.items() - self._announced.items()
        ]
        self._announced = held
        for session, copy in self._copies.items():
            if copy.ask_at <= time.monotonic():
                copy.ask_at = time.monotonic() + ASK_SECONDS
                messages.append((session, Following(*copy.segment, copy.received)))
        self._relay.send(self._database, messages)
        self._relay.ship(self._database, held)
        self._hear(POLL_SECONDS)

    def _listen(self, sessions: set[SessionId]) -> bool:
        """Listen to these sessions' topics alone, and say whether any is new."""
        old = [topic for topic, session in self._topics.items() if session not in sessions]
        new = {self._relay.topic(it): it for it in sessions.difference(self._topics.values())}
        if changes := [*(f"UNLISTEN {it}" for it in old), *(f"LISTEN {it}" for it in new)]:
            self._database.query(";".join(changes))
            self._topics = {topic: it for topic, it in self._topics.items() if it in sessions} | new
        return bool(new)

    def _follow(self, channels: dict[SessionId, Channel]) -> None:
        """Keep a copy for each of these, and for no other."""
        with self._relay.lock:
            for session, copy in list(self._copies.items()):
                if channels.get(session) is not copy.channel:
                    self._copies.pop(session).hide()
        self._copies |= {id: _Copy(channels[id]) for id in channels.keys() - self._copies.keys()}

    def _hear(self, seconds: float) -> None:
        for notice in self._database.connection.notifies(timeout=seconds):
            session = self._topics.get(notice.channel)
            if session and (channel := self._relay.channels.get(session)):
                with suppress(ValueError):  # From a newer Treadle.
                    self._take(session, channel, decode_message(notice.payload))

    def _take(self, session: SessionId, channel: Channel, message: Message) -> None:
        copy = self._copies.get(session)
        if isinstance(message, Following):
            self._relay.asked(session, channel, message)
        elif isinstance(message, Piece):
            is_news = message.anchor > channel.head
            with self._relay.lock:
                ours = self._relay.held.get(session)
                if copy and message.epoch and not ours:
                    copy.add(message)
            # A writer of this store's may not have heard of its own append yet.
            if is_news and not (ours and ours.epoch == message.epoch):
                channel.grew(message.anchor)
        elif copy:
            copy.ask_at = 0.0

    def _heads(self, sessions: Collection[SessionId]) -> dict[SessionId, int]:
        heads = self._database.heads(sessions)
        self._hear(0)  # Deltas that were sent before these appends come first.
        return heads

    def close(self) -> None:
        self._database.close()
        self._follow({})
        self._topics, self._announced = {}, {}
