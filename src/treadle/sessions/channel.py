"""What is happening in a session right now, for those in this process who watch it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from treadle.types.live import LiveEvent


class Segment(NamedTuple):
    """The live events between two appends of the writer."""

    anchor: int
    """The number of the last logged event before them."""
    events: list[LiveEvent]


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
