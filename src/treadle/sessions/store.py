"""Where logs are kept: the interface that every store implements."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from heapq import nlargest
from math import inf, isfinite, nextafter
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from treadle.errors import ConfigError, SessionBusy, StoreError
from treadle.sessions.state import SessionState
from treadle.types import events as log
from treadle.types.data import Data, SessionId, encodable
from treadle.types.events import Event
from treadle.types.live import LiveEvent

MAX_ID = 512
MAKE_DUE = frozenset(
    {
        log.InputQueued,
        log.InputResent,
        log.TurnStarted,
        log.TurnResumed,
        log.ApprovalDecided,
        log.CancelAsked,
        log.CallResolved,
        log.Signalled,
    }
)
"""After one of these events, a writer may have something to do at once."""
SET_DUE = (log.TurnPaused, log.TurnEnded, log.DueNoted)


class Segment(NamedTuple):
    """The live events between two appends of the writer."""

    anchor: int
    """The number of the last logged event before them."""
    events: list[LiveEvent]


class Checkpoint(NamedTuple):
    """What a log added up to at some event."""

    state: SessionState
    size: int
    lacks_data: bool


class Channel:
    """Watchers are woken, and then fetch what they lack, so a slow one holds nothing up.

    Any thread may call these methods, and a watcher is called on that thread.
    """

    __slots__ = ("__weakref__", "current", "followers", "head", "segments", "watchers")

    def __init__(self) -> None:
        self.head = 0
        """The last number that the log is known to have."""
        self.segments: deque[Segment] = deque(maxlen=8)
        self.current: list[LiveEvent] | None = None
        """The events of the last segment, until the writer appends again."""
        self.watchers: tuple[Callable[[], None], ...] = ()
        self.followers: tuple[Callable[[], None], ...] = ()
        """Those watchers that want live events too."""

    @property
    def upcoming(self) -> int:
        """No segment that is still open, or yet to come, has a lower anchor than this."""
        segments = tuple(self.segments)
        return segments[-1].anchor + (self.current is None) if segments else 0

    def grew(self, head: int) -> None:
        """The log now reaches this number."""
        if head > self.head:
            self.head = head
        for wake in self.watchers:
            wake()

    def begin(self, anchor: int) -> list[LiveEvent]:
        """Start a segment. Whoever appends to its events then wakes the `followers`."""
        events: list[LiveEvent] = []
        self.current = events
        if anchor > self.head:
            self.head = anchor
        self.segments.append(Segment(anchor, events))
        return events

    @contextmanager
    def watch(self, wake: Callable[[], None], *, live: bool = False) -> Iterator[None]:
        self.watchers += (wake,)
        if live:
            self.followers += (wake,)
        try:
            yield
        finally:
            self.watchers = tuple(other for other in self.watchers if other is not wake)
            self.followers = tuple(other for other in self.followers if other is not wake)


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
    """The start of its first message that no check blocked, or the tool of its first call."""
    created_at: float = 0.0
    updated_at: float = 0.0
    seq: int = 0
    waiting: bool = False
    """Its open turn has asked for a decision, so it may have pending requests."""
    due: float | None = None
    """When a writer may next have something to do. It is never too late, and 0 while one works."""

    @property
    def cursor(self) -> str:
        """Pass it as `after` to `Agent.sessions`, for the rows that follow this one."""
        return f"{self.updated_at!r}_{self.id}"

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
            elif type(event) is log.InputQueued and not info.title and event.blocked is None:
                text = event.message.text if event.message else event.call and event.call.name
                words = (text or "")[:400].replace("\0", "").split()
                info = replace(info, title=" ".join(words)[:80])
            elif type(event) is log.ApprovalAsked and event.request.asks_someone:
                info = replace(info, waiting=True)
            elif isinstance(event, log.TurnEnded | log.TurnPaused):
                info = replace(info, waiting=event.asks_someone)
        if not events:
            return info
        due = due_after(self.due, events)
        return replace(info, seq=events[-1].seq, updated_at=events[-1].at, due=due)


def due_after(due: float | None, events: Sequence[Event]) -> float | None:
    for event in events:
        if type(event) in MAKE_DUE:
            due = 0.0
        elif type(event) is log.InputScheduled:
            due = event.due if due is None else min(due, event.due)
        elif isinstance(event, SET_DUE):
            if event.seq == event.seen + 1:
                due = event.due
            elif type(event) is log.TurnEnded and not event.seen:  # Format 1 has no due times.
                due = None
    return due


def place_of(cursor: str) -> tuple[float, str]:
    time, _, id = cursor.partition("_")
    with suppress(ValueError, StoreError):
        check_id(id)
        if isfinite(at := float(time)):
            return at, id
    raise ConfigError(f"{cursor!r:.80} is not the `cursor` of a listed session.")


class Selection(Data, frozen=True):
    """Which rows of the index to list. The first five are the arguments of `Store.sessions`."""

    owner: str | None = None
    parent: SessionId | None = None
    waiting: bool = False
    before: float | None = None
    limit: int | None = None
    agent: str | None = None
    after: tuple[float, str] | None = None
    """The `updated_at` and `id` of the last row of the page before."""
    not_prefixed: str | None = None
    """Leaves out the ids that begin so."""
    unsettled: bool = False
    """Lets a store leave out the sessions that it knows to have no `due` and no unsettled call."""

    def of(self, index: Iterable[SessionInfo]) -> list[SessionInfo]:
        """The rows that are asked for, last updated first."""
        rows = [
            info
            for info in index
            if info.parent == self.parent
            and self.owner in (None, info.owner)
            and (info.waiting or not self.waiting)
            and (self.before is None or info.updated_at < self.before)
            and self.agent in (None, info.agent)
            and (self.after is None or (info.updated_at, info.id) < self.after)
            and not (self.not_prefixed and info.id.startswith(self.not_prefixed))
        ]
        limit = len(rows) if self.limit is None else self.limit
        return nlargest(limit, rows, attrgetter("updated_at", "id"))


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

    async def select(self, wanted: Selection) -> list[SessionInfo]:
        """A listing with more tests than `sessions` has. An index can do better."""
        before = nextafter(wanted.after[0], inf) if wanted.after else wanted.before
        most = wanted.limit and max(wanted.limit + 1, 0)
        listing = partial(self.sessions, owner=wanted.owner, parent=wanted.parent, before=before)
        while True:
            found = await listing(waiting=wanted.waiting, limit=most)
            rows = wanted.of(found)
            # A page is full once no row that is still unread can tie with its last.
            full = rows and len(rows) == wanted.limit and found[-1].updated_at < rows[-1].updated_at
            if full or not most or len(found) < most:
                return rows
            most *= 4

    async def event(self, session: SessionId, seq: int) -> Event | None:
        """The event with this number. A store that can fetch it alone can do better."""
        return next(iter(await self.read(session, seq - 1)), None) if seq > 0 else None

    async def skim(self, session: SessionId, after: int = 0) -> tuple[list[Event], list[Event]]:
        """As `read`, but with no bytes of large attachments, and those events that may lack any."""
        return await self.read(session, after), []

    async def read_from_checkpoint(
        self, session: SessionId
    ) -> tuple[Checkpoint | None, list[Event], list[Event]]:
        """Its checkpoint, if the store keeps one, and the `skim` of what follows that."""
        return None, *await self.skim(session)

    async def save_checkpoint(self, session: SessionId) -> None:  # noqa: B027
        """Bring a session's checkpoint up to date, if the store keeps one."""

    async def attachment(self, session: SessionId, digest: str) -> bytes:
        """The bytes of an attachment that `skim` has left out."""
        raise missing(session, digest)

    async def due(self, by: float) -> list[SessionInfo]:
        """The sessions with no parent that are `due` by a time. An index can do better."""
        return [info for info in await self.sessions() if info.due is not None and info.due <= by]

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


def check_id(session: str) -> None:
    """Refuse the ids that some store could not keep, so that all stores take the same ones."""
    if not 0 < len(session) <= MAX_ID or "\0" in session or encodable(session) != session:
        raise StoreError(
            f"{session[:40]!r} cannot be a session's id. "
            f"Use 1 to {MAX_ID} characters of valid Unicode, without NUL."
        )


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


def missing(session: SessionId, digest: str) -> StoreError:
    return StoreError(
        f"Session {session!r} lacks its attachment {digest!r:.70}. Restore it from a backup. "
        "To copy one from another session, take it from `events()`, which has its bytes."
    )


def deleted(session: SessionId) -> StoreError:
    return StoreError(f"Session {session!r} was deleted while it was in use. Send it again.")
