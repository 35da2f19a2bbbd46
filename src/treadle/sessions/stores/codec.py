"""An event as one line of JSON, as every store and export writes it."""

import msgspec

from treadle.errors import StoreError
from treadle.types.events import Event, LogEvent

FORMAT = 1
"""Goes up whenever an older Treadle would misread what this one writes."""

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(LogEvent).decode


def encode(event: Event) -> bytes:
    try:
        return _encode(event)
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise StoreError(
            f"A {type(event).__name__} event cannot be saved, so nothing was written: {error}. "
            "Put only plain JSON data and valid Unicode in events."
        ) from error


def decode(line: bytes) -> Event:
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
