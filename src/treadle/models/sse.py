"""Server-sent events, from bytes that may be cut anywhere."""


class EventSplitter:
    """Gives the data of each event. Only CR and LF end a line: U+2028 is text."""

    __slots__ = ("_after_cr", "_pending", "error")

    def __init__(self) -> None:
        self._pending: list[bytes] = []
        self._after_cr = False
        self.error: bytes | None = None
        """The data of an event that is named `error`, once there has been one."""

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
        events = chunk.split(b"\n\n")
        if rest := events.pop():
            pending.append(rest)
        return [
            data
            for event in events
            if (
                data := event[6:]
                if event[:6] == b"data: " and 10 not in event
                else self._data(event)
            )
        ]

    def flush(self) -> list[bytes]:
        """The last event, which some servers do not end with a blank line."""
        return self.feed(b"\n\n\n")

    def _data(self, event: bytes) -> bytes:
        first, _, rest = event.partition(b"\ndata: ")
        if first[:7] == b"event: " and first != b"event: error" and rest and event.count(10) == 1:
            return rest  # The usual named event.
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
