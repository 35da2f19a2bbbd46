"""Cutting a response into events, from bytes that may arrive in any pieces."""

from abc import ABC, abstractmethod


class Framing(ABC):
    """Cuts one response into events. It raises `ModelError` for a frame that is damaged."""

    error: bytes | None = None
    """The data of an event that reports an error, once there has been one."""

    @abstractmethod
    def feed(self, chunk: bytes) -> list[bytes]:
        """The JSON of each event that `chunk` completes."""

    def flush(self) -> list[bytes]:
        """The events that the end of the response completes."""
        return []


class EventSplitter(Framing):
    """Server-sent events. Only CR and LF end a line: U+2028 is text."""

    def __init__(self) -> None:
        self._pending: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._after_cr or 13 in chunk:
            rest = chunk.removeprefix(b"\n") if self._after_cr else chunk
            self._after_cr = chunk.endswith(b"\r")
            chunk = rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if pending := self._pending:
            if not chunk:
                return []
            ends_event = b"\n\n" in chunk or (chunk[0] == 10 and pending[-1][-1] == 10)
            pending.append(chunk)
            if not ends_event:  # A long event is joined once, not once a chunk.
                return []
            chunk = b"".join(pending)
            pending.clear()
        whole, _, rest = chunk.rpartition(b"\n\n")
        if rest:
            pending.append(rest)
        if whole[:6] == b"data: ":  # Where each event is one data line, one split does it all.
            events = whole[6:].split(b"\n\ndata: ")
            if 10 not in b"".join(events) and all(events):
                return events
        return [data for event in whole.split(b"\n\n") if (data := self._data(event))]

    def flush(self) -> list[bytes]:
        """The last event, which some servers do not end with a blank line."""
        return self.feed(b"\n\n\n")

    def _data(self, event: bytes) -> bytes:
        first, _, rest = event.partition(b"\n")
        is_named = first[:7] == b"event: " and b"error" not in first
        if is_named and rest[:6] == b"data: " and 10 not in rest:
            return rest[6:]
        lines = []
        failed = False
        for line in event.split(b"\n"):
            field, _, value = line.partition(b":")
            if field in (b"data", b"error"):  # llama.cpp has used a field called "error".
                lines.append(value.removeprefix(b" "))
            failed = failed or field == b"error" or (field, value.strip()) == (b"event", b"error")
        if failed:
            self.error = b"\n".join(lines) or b"The stream reported an error."
            return b""
        return b"\n".join(lines)
