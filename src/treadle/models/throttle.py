"""What the requests to one endpoint learn together from HTTP 429."""

from time import monotonic
from weakref import WeakValueDictionary

from treadle.concurrency.gate import Gate, open_files_allowed

PROBE_SECONDS = 5.0
"""A line that has not moved for this long lets one more in, since replies may take minutes."""


class Throttle(Gate):
    """Keeps to as many requests as the endpoint was serving when it last refused one."""

    def __init__(self, most: int | None) -> None:
        self.most = most or open_files_allowed() // 2  # Each request takes a socket.
        super().__init__(self.most)
        self.resumes_at = 0.0
        """Until this moment, those inside send nothing."""
        self._moved_at = 0.0
        self._served = 0
        """Replies since the last refusal."""
        self._spell_began: float | None = None
        """When the endpoint began to refuse even a lone request."""
        self._gave_up = False

    def refused(self, wait: float, is_asked: bool, patience: float) -> bool:
        """Slow down. `False` once a spell has outlasted `patience`: each then fails by itself."""
        with self._lock:
            now, others = monotonic(), self.inside - 1
            if not others and self._spell_began is None:
                self._spell_began = now
            began = now if others or self._spell_began is None else self._spell_began
            self._gave_up |= now + wait - began >= patience
            if self._gave_up:
                self.limit, self.check_every = self.most, None
                return False
            if is_asked or not others:
                self.resumes_at = max(self.resumes_at, now + wait)
            self.limit, self.check_every = max(min(self.limit, others), 1), PROBE_SECONDS
            self._served, self._moved_at = 0, max(now, self.resumes_at)
            return True

    def served(self) -> None:
        """Speed up: gently at first, and by a third in each round once no refusal has come."""
        self._spell_began, self._gave_up = None, False
        if self.limit < self.most:
            with self._lock:
                self._served, self._moved_at = self._served + 1, monotonic()
                self.limit = min(self.limit + min(self._served / self.limit / 8, 1), self.most)
                if self.inside == 1 and not self._line:  # The crowd has gone.
                    self.limit, self.check_every = self.most, None

    def stalled(self) -> None:
        with self._lock:
            if (now := monotonic()) - self._moved_at >= PROBE_SECONDS:
                self.limit, self._moved_at = min(self.limit + 1, self.most), now
                self._admit()


_throttles: WeakValueDictionary[tuple[int, int | None], Throttle] = WeakValueDictionary()


def shared_throttle(endpoint: object, most: int | None) -> Throttle:
    """The throttle of all models that describe their endpoint alike. No key is kept."""
    return _throttles.setdefault((hash(repr(endpoint)), most), Throttle(most))
