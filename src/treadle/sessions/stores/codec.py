"""An event as one line of JSON, as every store and export writes it."""

from hashlib import blake2b

import msgspec

from treadle.errors import StoreError
from treadle.sessions.attachments import media_within, put_data
from treadle.types.events import Event, LogEvent

FORMAT = 2
"""Goes up whenever an older Treadle would misread what this one writes."""
DETACHED = b'"stored"'
"""A line without this has all its bytes."""
_LARGE = 16_000

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(LogEvent).decode


def encode(event: Event, attachments: dict[str, bytes] | None = None) -> bytes:
    """An event as a line of JSON. Large attachments go into `attachments`, empty if not loaded."""
    try:
        line = _encode(event)
        copy = _decode(line)  # A field of a wrong type would be saved, and the log never open.
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise StoreError(
            f"A {type(event).__name__} event cannot be saved, so nothing was written: {error}. "
            "Give its fields their declared types, with plain JSON data and valid Unicode."
        ) from error
    if attachments is None or not (DETACHED in line or (len(line) > _LARGE and b'"data"' in line)):
        return line
    for media in media_within(copy):  # Unlike the event, it has none in a field of plain JSON.
        if media.stored or media.size > _LARGE:
            digest, _ = stored = media.fingerprint
            attachments[digest] = media.data or attachments.get(digest, b"")
            put_data(media, b"", stored)
    return _encode(copy)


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
