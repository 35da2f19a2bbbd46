"""What a command prints, in bounded memory."""

from codecs import getincrementaldecoder
from collections.abc import Callable

_KEPT = 100_000
"""Bytes, of the head and of the tail each."""
_LIVE_BUDGET = 250_000
_EVENT_COST = 50  # A turn holds on to its live events, so small ones count for more.


class Output:
    def __init__(self, show: Callable[[str], None] | None = None) -> None:
        self.size = 0
        self._head, self._tail = bytearray(), bytearray()
        self._show = show
        self._budget = _LIVE_BUDGET
        self._decoder = getincrementaldecoder("utf-8")("replace")

    def write(self, data: bytes) -> None:
        self.size += len(data)
        room = _KEPT - len(self._head)
        self._head += data[:room]
        self._tail += data[room:][-_KEPT:]
        del self._tail[:-_KEPT]
        if self._show and self._budget > 0:
            text = self._decoder.decode(data[: self._budget])
            self._budget -= len(data) + _EVENT_COST
            self._show(text if self._budget > 0 else f"{text}\n[Live output ends here.]\n")

    def __contains__(self, text: str) -> bool:
        return text.encode(errors="replace") in self._head + self._tail

    def text(self) -> str:
        lost = self.size - len(self._head) - len(self._tail)
        gap = f"\n[{lost:,} bytes left out]\n".encode() if lost else b""
        text = (self._head + gap + self._tail).decode(errors="replace")
        if "\0" in text and text.count("\0") + text.count("\ufffd") > len(text) / 4:
            return f"[{self.size:,} bytes of binary output. Send it to a file, or through `od`.]"
        return text
