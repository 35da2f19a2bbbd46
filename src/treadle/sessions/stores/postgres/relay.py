"""Makes a session's channel look the same on every replica.

Each session has a topic. Appends are announced on it. A replica with followers says so now and
then, with how much it has; the holder of the claim ships the rest. A piece is taken only where it
continues what is there, so a lost one is asked for again and never leaves a gap.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from threading import Lock
from weakref import WeakKeyDictionary

from treadle.sessions.store import Channel, Claim
from treadle.sessions.stores.codec import digest
from treadle.sessions.stores.postgres.messages import (
    Appended,
    Following,
    Holding,
    Message,
    Piece,
    packed,
    payloads,
    unpacked,
)
from treadle.sessions.stores.sql import SqlBackend
from treadle.sessions.stores.threaded import POLL_SECONDS, Watched
from treadle.types.data import SessionId
from treadle.types.live import LiveEvent

ASK_SECONDS = 3.0
"""How often a replica says that it still follows. The holder forgets it after three times that."""


@dataclass
class _Outbox:
    """How far the holder of a claim has shipped."""

    epoch: int
    anchor: int
    sent: int = 0
    until: float = 0.0
    asked: set[Following] = field(default_factory=set)

    def pieces(self, channel: Channel) -> Iterator[Piece]:
        asked, self.asked = self.asked, set()
        for anchor, events in tuple(channel.segments):
            if anchor < self.anchor:
                continue
            if anchor > self.anchor:
                self.anchor, self.sent = anchor, 0
            end = len(events)
            starts = {self.sent} - {end}
            if events is channel.current:  # A piece starts wherever some follower has got to.
                starts |= {min(ask.received, end) if ask.anchor == anchor else 0 for ask in asked}
            for start, stop in pairwise([*sorted(starts), end]):
                yield Piece(self.epoch, anchor, start, stop, packed(events[start:stop]))
            self.sent = end


@dataclass
class _Copy:
    """What has arrived of another replica's latest segment."""

    epoch: int = 0
    anchor: int = -1
    received: int = 0
    events: list[LiveEvent] = field(default_factory=list)
    closed: int = 0
    """The holder has appended up to here, which ends the segments before."""
    ask_at: float = 0.0

    def add(self, piece: Piece, channel: Channel) -> None:
        if piece.anchor > self.anchor and piece.anchor >= self.closed:
            self.epoch, self.anchor, self.received, self.events = piece.epoch, piece.anchor, 0, []
        if (piece.epoch, piece.anchor) != (self.epoch, self.anchor):
            return
        if piece.start > self.received:
            self.ask_at = min(self.ask_at, time.monotonic() + 2 * POLL_SECONDS)
        if piece.start != self.received:
            return
        last = channel.segments[-1] if channel.segments else None
        if not last or last.events is not self.events:
            if self.anchor < self.closed or (last and last.anchor >= self.anchor):
                return
            earlier, self.events = self.events, channel.begin(self.anchor)
            self.events += earlier
        self.events += list(unpacked(piece.events))
        self.received = piece.stop
        for wake in channel.followers:
            wake()


class Relay:
    """What a store's threads know together. It outlives their connections."""

    def __init__(self, watched: Watched) -> None:
        self.watched = watched
        self.channels: Mapping[SessionId, Channel] = {}
        self.secret = ""
        self.held: dict[SessionId, int] = {}
        """The epoch of each claim that this store holds."""
        self.listening = False
        self._outboxes: dict[SessionId, _Outbox] = {}
        self._copies: WeakKeyDictionary[Channel, _Copy] = WeakKeyDictionary()
        self._followed: dict[Channel, SessionId] = {}
        self._state = Lock()
        self._shipping = Lock()
        """Held until pieces are sent, which keeps them in order."""

    def busy(self) -> bool:
        return bool(self.held or self.listening or self.watched.any())

    def topic(self, session: SessionId) -> str:
        return f"treadle_{digest(self.secret + session)}"

    def hold(self, claim: Claim) -> None:
        with self._state:
            self.held[claim.session] = claim.epoch
            if channel := self.channels.get(claim.session):
                channel.current = None  # That was the last holder's.

    def let_go(self, claim: Claim) -> bool:
        """Stop renewing and shipping for a claim, and say whether it was this store's."""
        with self._state:
            if ours := self.held.get(claim.session) == claim.epoch:
                del self.held[claim.session]
                self._outboxes.pop(claim.session, None)
        return ours

    def forget(self) -> None:
        """Start afresh in a forked child."""
        self._state, self._shipping = Lock(), Lock()
        for known in (self.held, self._outboxes, self._followed):
            known.clear()

    def hear(self, session: SessionId, message: Message) -> None:
        if not (channel := self.channels.get(session)):
            return
        with self._state:
            epoch = self.held.get(session)
            if epoch is None and channel in self._followed:
                self._hear_holder(channel, message)
            elif epoch is not None and isinstance(message, Following):
                self._hear_follower(session, epoch, channel, message)
        if isinstance(message, Appended) and message.head > channel.head:
            own = message.by_holder and epoch is not None  # Its writer may not have heard yet.
            if not own:
                channel.grew(message.head)

    def _hear_holder(self, channel: Channel, message: Message) -> None:
        copy = self._copies[channel]
        if isinstance(message, Piece):
            copy.add(message, channel)
        elif isinstance(message, Holding):
            copy.ask_at = 0.0
        elif isinstance(message, Appended) and message.by_holder:
            if message.head < copy.closed:  # It was deleted, and begun anew.
                copy.anchor = -1
            copy.closed = message.head
            if copy.anchor < copy.closed:
                channel.current = None

    def _hear_follower(
        self, session: SessionId, epoch: int, channel: Channel, message: Following
    ) -> None:
        outbox = self._outboxes.get(session)
        if not outbox or outbox.epoch != epoch:
            segments = tuple(channel.segments)
            anchor = segments[-1].anchor + (channel.current is None) if segments else 0
            outbox = self._outboxes[session] = _Outbox(epoch, anchor)
        outbox.until = time.monotonic() + 3 * ASK_SECONDS
        outbox.asked.add(message)

    def asks(self, *, now: bool) -> list[tuple[SessionId, Message]]:
        """What this replica's followers have to say. Copies that none follows are hidden."""
        clock, asks = time.monotonic(), list[tuple[SessionId, Message]]()
        with self._state:
            followed = {
                channel: session
                for session, channel in self.watched.channels().items()
                if channel.followers and session not in self.held
            }
            for channel in self._followed.keys() - followed.keys():
                if self._followed[channel] in self.held:
                    continue
                segments = tuple(channel.segments)
                if segments and segments[-1].events is self._copies[channel].events:
                    channel.segments.clear()
                    channel.current = None
            for channel, session in followed.items():
                copy = self._copies.get(channel) or self._copies.setdefault(channel, _Copy())
                if now or copy.ask_at <= clock or channel not in self._followed:
                    copy.ask_at = clock + ASK_SECONDS
                    asks.append((session, Following(copy.anchor, copy.received)))
            self._followed = followed
        return asks

    def ship(self, database: SqlBackend, sessions: Iterable[SessionId] | None = None) -> None:
        """Send what is new in those sessions that another replica follows."""
        due = self._outboxes.copy() if sessions is None else sessions
        if not (due := [session for session in due if session in self._outboxes]):
            return
        with self._shipping:
            messages: list[tuple[SessionId, Message]] = []
            with self._state:
                for session in due:
                    outbox, channel = self._outboxes.get(session), self.channels.get(session)
                    if outbox and channel and outbox.until > time.monotonic():
                        messages += [(session, piece) for piece in outbox.pieces(channel)]
                    else:
                        self._outboxes.pop(session, None)
            self.send(database, messages)

    def send(self, database: SqlBackend, messages: list[tuple[SessionId, Message]]) -> None:
        notices = [(self.topic(to), text) for to, message in messages for text in payloads(message)]
        if notices:
            database.query(
                "SELECT pg_notify(topic, text) FROM unnest(?::text[], ?::text[]) n (topic, text)",
                [list(column) for column in zip(*notices, strict=True)],
            )
