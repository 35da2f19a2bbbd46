"""Following a session from a given number: the log, the partial reply, then what comes."""

from collections import deque
from collections.abc import AsyncGenerator, Iterator
from math import inf

from treadle.concurrency.tasks import Bell
from treadle.errors import StoreError
from treadle.sessions.store import Store
from treadle.types.data import SessionId
from treadle.types.events import Event, Interrupted, Replied, TurnEnded
from treadle.types.live import LiveEvent


async def follow(
    store: Store, session: SessionId, after: int = 0
) -> AsyncGenerator[Event | LiveEvent, None]:
    """Yield every logged event past `after` once, in order, with live events in their places.

    Live events are a preview: a follower that is slow, or that the store cannot relay them to,
    misses the end of a reply's deltas or all of them, and then gets the whole of it in `Replied`.
    """
    channel, bell = store.channel(session), Bell()
    anchor = channel.upcoming
    shown = 0  # Events of the segment at `anchor`.
    closed = 0  # Live events before this number are outdated by the log.

    last_id = None  # Of the event at `after`.
    unread: deque[Event] = deque()

    async def read() -> None:
        nonlocal last_id
        events = await store.read(session, max(after - 1, 0))
        # A log that is deleted and begun anew may be someone else's.
        if after and last_id and (not events or events[0].id != last_id):
            raise StoreError(f"Session {session!r} has been deleted.")
        last_id = events[0].id if after and events else None
        unread.extend(events[1:] if after else events)

    def logged(until: float) -> Iterator[Event]:
        nonlocal after, closed, last_id
        while unread and unread[0].seq <= until:
            event = unread.popleft()
            after, last_id = event.seq, event.id
            if isinstance(event, (Replied, Interrupted, TurnEnded)):
                closed = after
            yield event

    with channel.watch(bell.ring, live=True):
        checked: object = "never"  # The newest segment as of the last read.
        while True:
            segments = tuple(channel.segments)
            newest = segments[-1] if segments else None
            if newest is not checked or channel.head > after:
                await read()
                checked, segments = newest, tuple(channel.segments)
            for segment in segments:
                if segment.anchor < anchor:
                    continue
                for event in logged(segment.anchor):
                    yield event
                if after < segment.anchor:  # What comes before it is not read yet.
                    break
                if segment.anchor > anchor:
                    anchor, shown = segment.anchor, 0
                while closed <= anchor and shown < len(segment.events):
                    shown += 1
                    yield segment.events[shown - 1]
            for event in logged(inf):
                yield event
            await bell.wait()
