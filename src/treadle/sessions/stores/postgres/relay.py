"""The claims that a store holds, and the live events that it sends for them.

Each session has a topic. Appends are announced on it. A replica with followers says so now and
then, with how much it has; the holder of the claim sends the rest.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from threading import Lock

import msgspec

from treadle.sessions.store import Channel, Claim
from treadle.sessions.stores.codec import digest
from treadle.sessions.stores.postgres.messages import (
    PIECE_BYTES,
    Following,
    Message,
    Piece,
    as_lines,
)
from treadle.sessions.stores.sql import SqlBackend
from treadle.types.data import SessionId

ASK_SECONDS = 3.0
"""How often a replica says that it still follows. The holder stops after three times that."""


@dataclass
class _Outbox:
    """A claim's latest segment as lines, which never change once they are there."""

    epoch: int
    followed_until: float = 0.0
    anchor: int = -1
    text: bytearray = field(default_factory=bytearray)
    encoded: int = 0
    """How many events are in `text`."""
    sent: int = 0

    def move_to(self, anchor: int) -> None:
        if anchor > self.anchor:
            self.anchor, self.text, self.encoded, self.sent = anchor, bytearray(), 0, 0

    def pieces(self, channel: Channel) -> Iterator[Piece]:
        for anchor, events in tuple(channel.segments):
            self.move_to(anchor)
            if anchor == self.anchor:
                self.text += as_lines(new := events[self.encoded :])
                for at in range(self.sent, len(self.text), PIECE_BYTES):
                    yield Piece(self.epoch, anchor, at, bytes(self.text[at : at + PIECE_BYTES]))
                self.encoded, self.sent = self.encoded + len(new), len(self.text)


class Relay:
    """What a store's threads know together. It outlives their connections."""

    def __init__(self) -> None:
        self.channels: Mapping[SessionId, Channel] = {}
        self.secret = ""
        self.forked()

    def forked(self) -> None:
        self.held: dict[SessionId, _Outbox] = {}
        self.lock = Lock()
        """Keeps `held` as it is."""
        self._shipping = Lock()
        """Held until pieces are sent, which keeps them in order."""

    def topic(self, session: SessionId) -> str:
        return f"treadle_{digest(self.secret + session)}"

    def epochs(self) -> dict[SessionId, int]:
        return {session: outbox.epoch for session, outbox in self.held.copy().items()}

    def hold(self, claim: Claim) -> None:
        with self.lock:
            self.held[claim.session] = _Outbox(claim.epoch)
            if channel := self.channels.get(claim.session):
                channel.current = None  # That was the last holder's.

    def let_go(self, claim: Claim) -> bool:
        """Stop renewing and shipping for a claim, and say whether it was this store's."""
        with self.lock:
            outbox = self.held.get(claim.session)
            return bool(outbox and outbox.epoch == claim.epoch and self.held.pop(claim.session))

    def asked(self, session: SessionId, channel: Channel, ask: Following) -> None:
        """Go back to where a follower has got to, if that segment is still open."""
        if not (outbox := self.held.get(session)):
            return
        with self._shipping:
            if outbox.followed_until < time.monotonic():
                outbox.move_to(channel.upcoming)
            outbox.followed_until = time.monotonic() + 3 * ASK_SECONDS
            theirs, ours = (ask.epoch, ask.anchor), (outbox.epoch, outbox.anchor)
            if theirs <= ours and outbox.anchor == channel.upcoming:
                outbox.sent = min(outbox.sent, ask.received if theirs == ours else 0)

    def ship(self, database: SqlBackend, sessions: Iterable[SessionId]) -> None:
        """Send what is new in those of these sessions that another replica follows."""
        now = time.monotonic()
        held = ((session, self.held.get(session)) for session in sessions)
        if not (due := [(id, box) for id, box in held if box and box.followed_until > now]):
            return
        with self._shipping:
            messages: list[tuple[SessionId, Message]] = []
            for session, outbox in due:
                if channel := self.channels.get(session):
                    messages += [(session, piece) for piece in outbox.pieces(channel)]
            self.send(database, messages)

    def send(self, database: SqlBackend, messages: list[tuple[SessionId, Message]]) -> None:
        if messages:
            database.query(
                "SELECT pg_notify(topic, text) FROM unnest(?::text[], ?::text[]) n (topic, text)",
                [
                    [self.topic(session) for session, _ in messages],
                    [msgspec.json.encode(message).decode() for _, message in messages],
                ],
            )
