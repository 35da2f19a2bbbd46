"""What replicas tell each other about a session, and live events as lines of JSON."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from treadle.types import live
from treadle.types.data import Data, encodable
from treadle.types.events import LogEvent

PIECE_BYTES = 5800
"""A notification holds fewer than 8,000 bytes, and a piece goes as Base64."""
_DELTAS = (live.TextDelta, live.ReasoningDelta, live.ArgumentsDelta, live.OutputDelta)
_KINDS = {kind.__name__: kind for kind in (*get_args(LogEvent), *live.LiveEvent.__subclasses__())}


class Holding(Data, frozen=True, tag=True):
    """A replica has the claim, and asks whether anyone follows."""


class Piece(Data, frozen=True, tag=True):
    """The log has reached `anchor`, and the lines of the segment there have `text` at `start`."""

    epoch: int
    """That of its sender's claim, or 0."""
    anchor: int
    start: int = 0
    text: bytes = b""


class Following(Data, frozen=True, tag=True):
    """A replica wants live events, and has this many bytes of that segment."""

    epoch: int
    anchor: int
    received: int


Message = Holding | Piece | Following
decode_message = msgspec.json.Decoder(Message).decode


def as_lines(events: Sequence[Any]) -> bytes:
    """Encode live events, with each run of deltas to one block joined."""
    lines = []
    for block, group in groupby(events, lambda e: isinstance(e, _DELTAS) and replace(e, text="")):
        run = list(group)
        if block:
            run = [replace(block, text=encodable("".join([delta.text for delta in run])))]
        for event in run:
            with suppress(TypeError, ValueError):  # The log's own append reports what is not JSON.
                lines.append(msgspec.json.encode(event) + b"\n")
    return b"".join(lines)


def from_lines(lines: Iterable[bytearray]) -> Iterator[live.LiveEvent]:
    for line in lines:
        with suppress(KeyError, ValueError):  # A kind that this replica does not know.
            yield _revived(msgspec.json.decode(line))


def _revived(fields: dict[str, Any]) -> Any:
    kind = _KINDS[fields.pop("type")]
    if kind is live.ChildEvent:  # Its `event` is declared by base class, which no decoder can use.
        return kind(**fields | {"event": _revived(fields["event"])})
    return msgspec.convert(fields, kind, str_keys=True)
