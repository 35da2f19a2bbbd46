"""One session as a JSON Lines file: a header, then an event a line.

Each line of an append but its last ends in `"more":true`, so an append that a crash cut short is
recognised and dropped whole. The file is read from its end, since that is where news is.
"""

import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple

import msgspec

from treadle.errors import StoreError
from treadle.sessions.store import MAKE_DUE, SET_DUE, SessionInfo
from treadle.sessions.stores import files
from treadle.sessions.stores.codec import DETACHED, FORMAT, check_format, decode, digest
from treadle.types.data import SessionId
from treadle.types.events import (
    ApprovalAsked,
    Event,
    InputQueued,
    InputScheduled,
    SessionStarted,
    TurnEnded,
    TurnPaused,
    TurnStarted,
)

_MORE = b',"more":true}'
_BLANK = b" \t\r\0"
"""After a power cut, a file can end in zeros."""
_FIRST_READ, _LARGEST_READ = 2048, 1 << 24
# Lower case only, since some file systems ignore case; and none of the names of Windows's devices.
_PLAIN = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,99}")


class _Header(msgspec.Struct):
    treadle: int
    """The format."""
    session: str = ""


class _Stamped(msgspec.Struct):
    id: str
    at: float


_decode_header = msgspec.json.Decoder(_Header).decode


def _event(text: bytes) -> Event:
    """A line that has lost its id or time is damaged: each read would make another up."""
    event = decode(text)
    if text.rfind(event.id.encode()) < 0 or text.rfind(b'"at"') < 0:
        try:
            msgspec.json.decode(text, type=_Stamped)
        except ValueError as error:
            raise StoreError(f"not an event ({error})") from error
    return event


def file_name(session: str) -> str:
    if _PLAIN.fullmatch(session):
        return f"{session}.jsonl"
    hint = "-".join(re.findall("[a-z0-9]+", session.lower()))[:40] or "session"
    return f"{hint}~{digest(session)}.jsonl"


@contextmanager
def reading(path: str, seconds: float | None = None) -> Iterator["LogFile"]:
    fd, stat = files.open_locked(path, os.O_RDONLY, seconds or files.LOCK_SECONDS)
    try:
        yield LogFile(path, fd, stat)
    finally:
        files.close_locked(fd)


class Mark(NamedTuple):
    """How a write left a file. If it is still so, nothing has to be read before the next."""

    inode: int
    size: int
    session: SessionId
    start: int
    head: int


class LogFile:
    """A file that the caller has open and locked and, to write to it, in append mode."""

    def __init__(self, path: str, fd: int, stat: os.stat_result, left: Mark | None = None) -> None:
        self._path = path
        self._fd = fd
        self._inode, self._size = stat.st_ino, stat.st_size
        self.session: SessionId | None = None
        """What the header says. A file whose first write never finished has none."""
        self._start = 0
        """Where the header's line ends."""
        self._end = 0
        """Where the last whole append ends, once `_newest_first` has come to it."""
        self.lacking: list[Event] = []
        """The events that it has read whose attachments may be in files of their own."""
        self._head: int | None = None
        """The last number, where a mark tells it."""
        if left and (left.inode, left.size) == (self._inode, self._size):
            self.session, self._start, self._head = left.session, left.start, left.head
            self._end = self._size - 1
        else:
            self._read_header()

    def _read_header(self) -> None:
        for end, line in self._forwards(0):
            if not (text := line.removeprefix(BOM_UTF8).strip(_BLANK)):
                continue
            try:
                header = _decode_header(text)
            except (ValueError, RecursionError):
                if self._torn(end, text, b'{"treadle":'):
                    return
                raise self._damage(end, "not the header of a Treadle session") from None
            check_format(header.treadle, self._path)
            self.session, self._start, self._end = SessionId(header.session), end, end
            return

    def _newest_first(self) -> Iterator[Event]:
        if self.session is None:
            return
        expected: int | None = None
        later = self._size
        for end, line in self._backwards():
            if not (text := line.strip(_BLANK)):
                continue
            try:
                event = _event(text)
            except StoreError as error:
                if self._torn(end, text, b'{"type":"'):
                    continue
                raise self._damage(end, error) from error
            if expected is None:
                if text.endswith(_MORE):
                    continue
                self._end = end
            elif event.seq != expected:
                raise self._damage(later, f"event {expected + 1} follows event {event.seq}")
            expected, later = event.seq - 1, end
            if DETACHED in text:
                self.lacking.append(event)
            yield event
        if expected:
            raise self._damage(later, f"the log starts at event {expected + 1}")

    def head(self) -> int:
        return next((event.seq for event in self._newest_first()), 0)

    def read(self, after: int) -> tuple[int, list[Event]]:
        """The last number, and the events past `after`."""
        if self._head == after:
            return after, []
        head, events = 0, []
        for event in self._newest_first():
            head = head or event.seq
            if after and event.seq <= after:
                break
            events.append(event)
        events.reverse()
        self.lacking = [event for event in self.lacking if event.seq > after]
        return head, events

    def event(self, seq: int) -> Event | None:
        """Found by halving the file, since its lines are in order."""
        if not 0 < seq <= self.head():
            return None
        low, high = self._start, self._end
        while low < high:
            middle = (low + high) // 2
            lines = islice(self._forwards(middle), 1, None)  # The first is only a line's end.
            end, line = next((it for it in lines if it[1].strip(_BLANK)), (0, b""))
            event = self._decoded(end, line) if 0 < end <= self._end else None
            if event and event.seq == seq:
                return event
            low, high = (end, high) if event and event.seq < seq else (low, middle)
        return None

    def info(self, session: SessionId) -> SessionInfo:
        """The index row, from the few events that bear on it."""
        info = SessionInfo(id=session)
        if not (last := next(self._newest_first(), None)):
            return info
        for event in self._search(self._forwards(self._start), SessionStarted, InputQueued):
            if (info := info.after([event])).title:
                break
        latest = {last.seq: last}
        kinds: tuple[Any, ...] = (ApprovalAsked, InputScheduled, *MAKE_DUE, *SET_DUE)
        for event in self._search(self._backwards(), *kinds):
            latest[event.seq] = event
            # Nothing before this event bears on whether the session waits, or when it is due.
            stops = isinstance(event, TurnPaused | TurnEnded) and event.seen in (0, event.seq - 1)
            if stops or type(event) is TurnStarted:
                break
        return info.after([*reversed(latest.values())])

    def _search(self, lines: Iterator[tuple[int, bytes]], *kinds: type[Event]) -> Iterator[Event]:
        """The committed events of these kinds. Lines that do not name one are not decoded."""
        named = re.compile("|".join(f'"{kind.__name__}"' for kind in kinds).encode())
        for end, line in lines:
            may_be = end <= self._end and named.search(line)
            if may_be and type(event := self._decoded(end, line)) in kinds:
                yield event

    def _decoded(self, end: int, line: bytes) -> Event:
        try:
            return _event(line.strip(_BLANK))
        except StoreError as error:
            raise self._damage(end, error) from error

    def write(self, session: SessionId, encoded: Sequence[bytes], head: int) -> Mark:
        """Add events after those that `read` found, in place of any torn tail."""
        *others, last = encoded
        lines = [*(line[:-1] + _MORE for line in others), last, b""]
        end = self._end
        if self.session is None:
            lines.insert(0, msgspec.json.encode(_Header(FORMAT, session)))
            self._start = len(lines[0])
        elif end == self._size:  # The last line has lost its newline.
            lines.insert(0, b"")
        else:
            end += 1
        if end < self._size:
            os.ftruncate(self._fd, end)
        rest = memoryview(data := b"\n".join(lines))
        try:
            while rest:
                rest = rest[os.write(self._fd, rest) :]
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._fd, end)
            raise
        return Mark(self._inode, end + len(data), session, self._start, head)

    def _torn(self, end: int, text: bytes, opening: bytes) -> bool:
        """Whether a line is what a write leaves when it stops part of the way."""
        if end < self._size or not opening.startswith(text[: len(opening)]):
            return False
        try:  # Half a number is malformed, not truncated, so it is left out.
            msgspec.json.decode(text.rstrip(b"0123456789.eE+-"), type=msgspec.Raw)
        except (ValueError, RecursionError) as error:
            return "truncated" in str(error)
        return False

    def _damage(self, end: int, cause: object) -> StoreError:
        number = next(n for n, (at, _) in enumerate(self._forwards(0), 1) if at >= end)
        return StoreError(
            f"{self._path}, line {number}: {cause}. The file was left as it is. "
            "Repair that line, or move the file away to start the session afresh."
        )

    def _forwards(self, at: int) -> Iterator[tuple[int, bytes]]:
        """Each line, with the place where it ends."""
        with open(self._fd, "rb", closefd=False) as file:
            file.seek(at)
            for line in file:
                text = line.removesuffix(b"\n")
                yield at + len(text), text
                at += len(line)

    def _backwards(self) -> Iterator[tuple[int, bytes]]:
        """The same, from the last line to the one after the header."""
        stop, at, rest, size = self._size, self._size, b"", _FIRST_READ
        while stop > self._start:
            start = max(self._start, stop - size)
            os.lseek(self._fd, start, os.SEEK_SET)
            rest, *lines = (os.read(self._fd, stop - start) + rest).split(b"\n")
            for line in reversed(lines):
                yield at, line
                at -= len(line) + 1
            stop, size = start, min(size * 4, _LARGEST_READ)
