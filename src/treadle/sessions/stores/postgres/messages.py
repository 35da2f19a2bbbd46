"""What replicas tell each other about a session, and how it fits into notifications."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from treadle.types.data import Data, encodable
from treadle.types.events import LogEvent
from treadle.types.live import (
    ArgumentsDelta,
    ChildEvent,
    LiveEvent,
    OutputDelta,
    ReasoningDelta,
    TextDelta,
)

_FRAGMENT = 7900
"""A notification holds fewer than 8,000 bytes."""
_DELTAS = (TextDelta, ReasoningDelta, ArgumentsDelta, OutputDelta)
_KINDS = {kind.__name__: kind for kind in (*get_args(LogEvent), *LiveEvent.__subclasses__())}


class Appended(Data, frozen=True, tag=True):
    head: int
    by_holder: bool


class Holding(Data, frozen=True, tag=True):
    """A replica has the claim, and asks whether anyone follows."""


class Following(Data, frozen=True, tag=True):
    """A replica wants live events, and has this many of the segment at `anchor`."""

    anchor: int
    received: int


class Piece(Data, frozen=True, tag=True):
    """A segment's events from `start` up to `stop`, as the holder counts them."""

    epoch: int
    anchor: int
    start: int
    stop: int
    events: list[Any]


Message = Appended | Holding | Following | Piece
_decode = msgspec.json.Decoder(Message).decode


def payloads(message: Message) -> list[str]:
    """Fragments that count down to 0. Sent in one transaction, they arrive together or never."""
    text = b64encode(msgspec.json.encode(message)).decode()
    starts = range(0, len(text), _FRAGMENT)
    return [f"{len(starts) - n} {text[at : at + _FRAGMENT]}" for n, at in enumerate(starts, 1)]


class Assembler:
    def __init__(self) -> None:
        self._fragments: list[str] = []

    def add(self, payload: str) -> Message | None:
        left, _, fragment = payload.partition(" ")
        self._fragments.append(fragment)
        if left != "0":
            return None
        text, self._fragments = "".join(self._fragments), []
        with suppress(ValueError):  # From a newer Treadle.
            message: Message = _decode(b64decode(text))
            return message
        return None


def packed(events: Sequence[LiveEvent]) -> list[msgspec.Raw]:
    """Encode live events, with each run of deltas to one block joined."""
    encoded = []
    for event in _joined(events):
        with suppress(TypeError, ValueError):  # The log's own append reports what is not JSON.
            encoded.append(msgspec.Raw(msgspec.json.encode(event)))
    return encoded


def _joined(events: Sequence[Any]) -> Iterator[LiveEvent]:
    for block, run in groupby(events, lambda e: isinstance(e, _DELTAS) and replace(e, text="")):
        if block:
            yield replace(block, text=encodable("".join([delta.text for delta in run])))
        else:
            yield from run


def unpacked(events: Iterable[dict[str, Any]]) -> Iterator[LiveEvent]:
    for fields in events:
        with suppress(KeyError, ValueError):  # A kind that this replica does not know.
            yield _revived(fields)


def _revived(fields: dict[str, Any]) -> Any:
    kind = _KINDS[fields.pop("type")]
    if kind is ChildEvent:  # Its `event` is declared by base class, which tells a decoder nothing.
        return ChildEvent(**fields | {"event": _revived(fields["event"])})
    return msgspec.convert(fields, kind, str_keys=True)
