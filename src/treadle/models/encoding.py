"""A request's body as bytes."""

from itertools import chain
from typing import Any

from msgspec import Raw, json

from treadle.types.data import encodable

LARGE = 1 << 16
Piece = bytes | Raw

_GAP = Raw(b"\0")  # JSON has this byte nowhere else.
_encode = json.Encoder().encode


def to_json(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(_encodable(value))


def in_pieces(body: dict[str, Any]) -> list[Piece]:
    """The body's JSON, in which each large message is a piece of its own, and is not copied."""
    large: list[Raw] = []

    def or_gap(item: object) -> object:
        if type(item) is not Raw or len(item) < LARGE:
            return item
        large.append(item)
        return _GAP

    frame = {k: list(map(or_gap, v)) if type(v) is list else v for k, v in body.items()}
    first, *between = to_json(frame).split(bytes(_GAP))
    return [first, *chain.from_iterable(zip(large, between, strict=True))]


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return encodable(value) if isinstance(value, str) else value
