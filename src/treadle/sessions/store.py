"""Where logs are kept: the interface that every store implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from heapq import nlargest
from operator import attrgetter
from weakref import WeakValueDictionary

from msgspec.structs import replace

from treadle.errors import SessionBusy, StoreError
from treadle.sessions.channel import Channel
from treadle.types import events as log
from treadle.types.data import Data
from treadle.types.events import Event
from treadle.types.ids import SessionId


class Claim(Data, frozen=True):
    """The right to run a session's turns."""

    session: SessionId
    epoch: int
    """Tells this claim from those that came before it."""


class SessionInfo(Data, frozen=True, kw_only=True):
    """A row of the store's index."""

    id: SessionId
    agent: str = ""
    owner: str | None = None
    parent: SessionId | None = None
    title: str = ""
    """The start of its first message, or the tool of its first call."""
    created_at: float = 0.0
    updated_at: float = 0.0
    seq: int = 0
    waiting: bool = False
    """Its open turn has asked for a decision, so it may have pending requests."""

    def after(self, events: Sequence[Event]) -> "SessionInfo":
        """The row once these numbered events are appended."""
        info = self
        for event in events:
            if type(event) is log.SessionStarted:
                info = replace(
                    info,
                    agent=event.agent,
                    owner=event.owner,
                    parent=event.parent,
                    created_at=event.at,
                )
            elif type(event) is log.InputQueued and not info.title:
                text = event.message.text if event.message else event.call and event.call.name
                words = (text or "")[:400].replace("\0", "").split()
                info = replace(info, title=" ".join(words)[:80])
            elif type(event) is log.ApprovalAsked:
                info = replace(info, waiting=True)
            elif type(event) is log.TurnEnded and info.waiting:
                info = replace(info, waiting=False)
        return replace(info, seq=events[-1].seq, updated_at=events[-1].at) if events else info


class Selection(Data, frozen=True):
    """The arguments of `Store.sessions`."""

    owner: str | None
    parent: SessionId | None
    waiting: bool
    before: float | None
    limit: int | None

    def of(self, index: Iterable[SessionInfo]) -> list[SessionInfo]:
        """The rows that are asked for, last updated first."""
        rows = [
            info
            for info in index
            if info.parent == self.parent
            and self.owner in (None, info.owner)
            and (info.waiting or not self.waiting)
            and (self.before is None or info.updated_at < self.before)
        ]
        limit = len(rows) if self.limit is None else self.limit
        return nlargest(limit, rows, attrgetter("updated_at"))


class Store(ABC):
    """Append-only logs, one a session.

    A store may be used from several event loops and threads. It keeps disk and network waits
    off the loop, and reports every failure as a `StoreError`.
    """

    files: tuple[str, ...] = ()
    """The real paths of the files and folders that it keeps, which tools must not reach."""

    claims_expire = True
    """A writer can lose its claim and live on, so a call that it started may still be running."""

    def __init__(self) -> None:
        self.channels: WeakValueDictionary[SessionId, Channel] = WeakValueDictionary()

    def channel(self, session: SessionId) -> Channel:
        """Watch a session, for as long as the channel is referenced.

        A store that other processes can write to calls `Channel.grew` within 100 ms of their
        appends, on each of its `channels` that has watchers.
        """
        return self.channels.get(session) or self.channels.setdefault(session, Channel())

    @abstractmethod
    async def read(self, session: SessionId, after: int = 0) -> list[Event]:
        """The events whose number is above `after`. An unknown session has none."""

    @abstractmethod
    async def append(
        self,
        session: SessionId,
        events: Sequence[Event],
        *,
        after: int,
        claim: Claim | None = None,
        exclusive: bool = False,
        durable: bool = False,
    ) -> list[Event]:
        """Number and write all of `events` or none, and return all that follows `after`.

        `after` is the last number that the caller has seen; `numbered` decides what to write.
        With a `claim` that is no longer held, it raises `superseded`; on a log shorter than
        `after`, `deleted`. If `durable`, it returns only once the log would outlast a power cut.
        If cancelled, it raises only once the write has landed or failed.
        """

    @abstractmethod
    async def claim(self, session: SessionId) -> Claim | None:
        """Try once for the claim. If cancelled, it leaves none held."""

    @abstractmethod
    async def release(self, claim: Claim) -> None:
        """Give a claim up, even if cancelled. It never raises a `StoreError`."""

    @abstractmethod
    async def sessions(
        self,
        *,
        owner: str | None = None,
        parent: SessionId | None = None,
        waiting: bool = False,
        before: float | None = None,
        limit: int | None = None,
    ) -> list[SessionInfo]:
        """The index, last updated first.

        It lists the children of `parent` or, by default, sessions that have none; and of those,
        only an `owner`'s, only the `waiting`, or only those last updated `before` a time.
        """

    async def children(self, parent: SessionId) -> list[SessionId]:
        """The sessions of its sub-agents. A store whose listing is slow can do better."""
        return [child.id for child in await self.sessions(parent=parent)]

    @abstractmethod
    async def delete(self, session: SessionId, head: int | None = None) -> bool:
        """Remove a log for good, unless it has grown past `head`, and say whether it is gone.

        The caller holds its claim, which does not keep senders out.
        """

    @abstractmethod
    async def take(self, key: str, limit: int, seconds: float) -> float:
        """Count one use of `key`, unless it has had `limit` uses in the last `seconds`.

        Returns 0 if it was counted, or else the seconds until it would be.
        """

    async def aclose(self) -> None:  # noqa: B027
        """Flush, and free files, threads and connections. Further use opens them again."""


def numbered(
    events: Sequence[Event], unseen: Sequence[Event], after: int, exclusive: bool
) -> list[Event]:
    """What an append writes, given the events past `after` that it read under its lock."""
    seq, new = after, []
    if unseen:
        if exclusive or (events and any(event.id == events[0].id for event in unseen)):
            return []  # The precondition failed, or this is a retry of an append that landed.
        seq += len(unseen)
    for event in events:  # Cheaper than a comprehension, for the usual one or two.
        seq += 1
        new.append(replace(event, seq=seq))
    return new


def superseded(session: SessionId) -> SessionBusy:
    return SessionBusy(f"Another writer has taken session {session!r} over, so this one stops.")


def deleted(session: SessionId) -> StoreError:
    return StoreError(f"Session {session!r} was deleted while it was in use. Send it again.")
