"""Following a session from a given number: the log, the partial reply, then what comes."""

from collections import deque
from collections.abc import AsyncGenerator, Iterator
from math import inf

from treadle.sessions.store import Store
from treadle.sessions.waiting import Bell
from treadle.types.events import Event, Interrupted, Replied, TurnEnded
from treadle.types.ids import SessionId
from treadle.types.live import LiveEvent


async def follow(
    store: Store, session: SessionId, after: int = 0
) -> AsyncGenerator[Event | LiveEvent, None]:
    """Yield every logged event past `after` once, in order, with live events in their places.

    Live events are a preview: a follower that is slow, or that the store cannot relay them to,
    misses the end of a reply's deltas or all of them, and then gets the whole of it in `Replied`.
    """
    channel, bell = store.channel(session), Bell()
    anchor = channel.segments[-1].anchor + (channel.current is None) if channel.segments else 0
    shown = 0  # Events of the segment at `anchor`.
    closed = 0  # Live events before this number are outdated by the log.

    def logged(until: float) -> Iterator[Event]:
        nonlocal after, closed
        while unread and unread[0].seq <= until:
            event = unread.popleft()
            after = event.seq
            if isinstance(event, Replied | Interrupted | TurnEnded):
                closed = after
            yield event

    with channel.watch(bell.ring, live=True):
        unread = deque(await store.read(session, after))
        while True:
            for segment in tuple(channel.segments):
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
            if channel.head > after:
                unread.extend(await store.read(session, after))
