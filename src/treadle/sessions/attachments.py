"""Large images and files, which a store keeps beside the events that name them.

`Store.read` gives events whole. `Store.skim` leaves these bytes out, and whoever needs them then
loads them into the very objects that lack them, since a state holds each in several places.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import astuple, force_setattr

from treadle.types.messages import File, Image


def media_within(*values: object) -> Iterator[Image | File]:
    """The images and files in events, messages or parts of a state, at any depth."""
    left = list(values)
    while left:
        value = left.pop()
        if isinstance(value, Image | File):
            yield value
        elif isinstance(value, Struct):
            left += astuple(value)
        elif isinstance(value, tuple | list | dict):
            left += value.values() if isinstance(value, dict) else value


def put_data(media: Image | File, data: bytes, stored: tuple[str, int] | None = None) -> None:
    force_setattr(media, "data", data)
    force_setattr(media, "stored", stored)
