"""An event as one line of JSON, as every store and export writes it."""

from hashlib import blake2b

import msgspec

from treadle.errors import StoreError
from treadle.types.events import Event, LogEvent

FORMAT = 2
"""Goes up whenever an older Treadle would misread what this one writes."""


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(LogEvent).decode


def encode(event: Event) -> bytes:
    """An event as a line of JSON."""
    try:
        line = _encode(event)
        _decode(line)  # A field of the wrong type would be saved, and the log never open again.
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise StoreError(
            f"A {type(event).__name__} event cannot be saved, so nothing was written: {error}. "
            "Give its fields their declared types, with plain JSON data and valid Unicode."
        ) from error
    return line


def decode(line: bytes) -> Event:
    """The event that `encode` wrote. Anything else raises `StoreError`."""
    try:
        event: Event = _decode(line)
    except (ValueError, RecursionError) as error:
        raise StoreError(f"not an event ({error})") from error
    return event


def check_format(found: int, where: object) -> None:
    if found > FORMAT:
        raise StoreError(
            f"{where} has format {found}, and this Treadle reads up to {FORMAT}. "
            "It was left as it is. Upgrade Treadle to use it."
        )


def digest(text: str) -> str:
    """A short name that is safe anywhere, and different for each text."""
    return blake2b(text.encode("utf-8", "surrogatepass"), digest_size=16).hexdigest()
