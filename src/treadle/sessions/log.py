"""One session's log, with its state kept up to date."""

from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec import msgpack
from msgspec.structs import replace

from treadle.concurrency.callbacks import tell
from treadle.errors import StoreError, logger
from treadle.sessions.attachments import media_within, put_data
from treadle.sessions.fold import fold
from treadle.sessions.state import SessionState, TurnState
from treadle.sessions.store import Claim, Store
from treadle.types.data import SessionId
from treadle.types.events import Event

CHECKPOINT_EVENTS = 500
"""A checkpoint is renewed once this many events follow it, at the least."""
KEPT_TURNS = 16
"""A checkpoint holds these last turns, and all of history."""
_EVENTS_A_MESSAGE = 5
"""A message in a checkpoint costs about as much as reading this many events."""


class Listeners(Protocol):
    on_event: tuple[Callable[..., None], ...]
    """Each hears the session's id and every event that this `Log` appends, once it is committed."""


class Log:
    """The state holds committed events only, in the log's order. Use it from one event loop."""

    def __init__(
        self, store: Store, id: SessionId, hooks: Listeners | None = None, *, skim: bool = False
    ) -> None:
        """If it may `skim`, what was logged before its first read is loaded only when needed."""
        self.store = store
        self.id = id
        self.state = SessionState()
        self.channel = store.channel(id)
        self.listener: Callable[[Event], None] | None = None
        """Hears each event that is folded, whoever appended it."""
        self.lacks_data = False
        """Whether attachments in the state may need `load`."""
        self._skims = skim
        self._hooks = hooks
        self._own: set[str] = set()
        self._checkpointed = self._opened_at = 0
        self._size = 0
        self._unweighed: list[Event] = []

    def weigh(self) -> int:
        """About how many bytes its events hold. They are counted here, off the path of a step."""
        events, self._unweighed = self._unweighed, []
        for event in events:  # One at a time, so that no copy of them all is made.
            try:
                self._size += len(msgpack.encode(event))
            except (TypeError, ValueError, OverflowError):  # It is not plain data.
                self._size += len(repr(event))
        return self._size

    async def refresh(self) -> SessionState:
        known, last_id = self.state.seq, self.state.last_id
        if self._skims and not known:
            found, events, lacking = await self.store.read_from_checkpoint(self.id)
            if found and found.state.seq > self.state.seq:
                if self.state.seq:  # Another task got here first, and this state may be in use.
                    return await self.refresh()
                self.state, self._size, self.lacks_data = found
            self._checkpointed = found.state.seq if found else 0
            self._opened_at = events[-1].seq if events else 0
            self.lacks_data |= bool(lacking)
        else:
            events = await self.store.read(self.id, max(known - 1, 0))
        if known and (not events or events[0].id != last_id):  # Deleted, and maybe begun anew.
            self.state, self._size, self._unweighed = SessionState(), 0, []
            return await self.refresh()
        self._take(events)
        return self.state

    async def checkpoint(self, *, closing: bool = False) -> None:
        """Save what was slow to open or, if `closing`, what would be. No step pays for that."""
        seq = self.state.seq if closing else self._opened_at
        unsaved, state = seq - self._checkpointed, self.state
        if unsaved < CHECKPOINT_EVENTS or len(state.turns) <= KEPT_TURNS:
            return
        # One that holds more than it spares, as in a session that is never compacted, is a loss.
        kept = state.seq - state.turns[-KEPT_TURNS].seq + _EVENTS_A_MESSAGE * len(state.history)
        if unsaved > kept:
            self._checkpointed = self.state.seq
            try:
                await self.store.save_checkpoint(self.id)
            except Exception as error:  # It is only a cache.
                logger.warning("Session %r has no new checkpoint: %r", self.id, error)

    async def load(self, *values: object) -> None:
        """Give the attachments within these their bytes. What a turn has left out stays so."""
        needed = [replace(it, left_out=()) if type(it) is TurnState else it for it in values]
        for media in list(media_within(needed)) if self.lacks_data else ():
            if media.stored:
                put_data(media, await self.store.attachment(self.id, media.stored[0]))
                self._size += media.size

    async def append(
        self,
        events: Sequence[Event],
        *,
        claim: Claim | None = None,
        durable: bool = False,
        exclusive: bool = False,
    ) -> bool:
        """Append, and catch up. If `exclusive`, only where nothing is new: say if it was so."""
        for event in events if self._hooks and self._hooks.on_event else ():
            self._own.add(event.id)
        news = await self.store.append(
            self.id, events, after=self.state.seq, claim=claim, exclusive=exclusive, durable=durable
        )
        landed = not exclusive or any(event.id == events[0].id for event in news)
        if not landed:
            self._own.difference_update(event.id for event in events)
        if claim:
            self.channel.current = None
        self._take(news)
        self.channel.grew(self.state.seq)
        return landed

    async def append_if(
        self, decide: Callable[[SessionState], Sequence[Event]], *, durable: bool = True
    ) -> None:
        """Append what `decide` gives for the very state that the events will follow."""
        while events := decide(self.state):
            if await self.append(events, exclusive=True, durable=durable):
                return

    def _take(self, events: list[Event]) -> None:
        if events and events[0].seq <= self.state.seq:  # Another task got here first.
            events = events[self.state.seq - events[0].seq + 1 :]
        self._unweighed += events
        try:
            fold(events, self.state)
        except (LookupError, AssertionError, ValueError) as error:
            raise StoreError(
                f"Event {self.state.seq + 1} of session {self.id!r} does not follow from those "
                "before it. The log has been edited or damaged; restore it from a backup."
            ) from error
        for event in events if self._own or self.listener else ():
            if event.id in self._own:
                self._own.remove(event.id)
                tell(self._hooks.on_event if self._hooks else (), self.id, event)
            if self.listener:
                self.listener(event)
