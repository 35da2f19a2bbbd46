"""AWS's binary event stream. It is read here so that an API key needs no botocore."""

from struct import Struct
from zlib import crc32

from msgspec import json

from treadle.errors import ModelError
from treadle.models.http.framing import Framing

_PRELUDE = Struct(">III")  # The frame's length, its headers' length, and a checksum of those two.
_IS_EVENT = b":message-type\x07\x00\x05event"
_STATUSES = {b"validationexception": 400, b"throttlingexception": 429}


class AwsEvents(Framing):
    def __init__(self) -> None:
        self._held = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        held, events = self._held, []
        held += chunk
        while len(held) >= _PRELUDE.size and not self.error:
            size, headers_size, checksum = _PRELUDE.unpack_from(held)
            is_sound = checksum == crc32(held[:8]) and size >= headers_size + 16
            if is_sound and len(held) < size:
                break
            frame = bytes(held[:size])
            del held[:size]
            if not is_sound or crc32(frame[:-4]) != int.from_bytes(frame[-4:]):
                raise ModelError("A frame of the reply is damaged.", retryable=True)
            headers, payload = frame[12 : 12 + headers_size], frame[12 + headers_size : -4]
            if _IS_EVENT in headers:
                events.append(payload)
            else:
                self.error = _report(headers, payload)
        return events


def _report(headers: bytes, payload: bytes) -> bytes:
    """An exception as JSON, with the HTTP status that it has outside a stream."""
    status = next((code for name, code in _STATUSES.items() if name in headers.lower()), 500)
    try:
        return json.encode(json.decode(payload, type=dict) | {"code": status})
    except ValueError:  # An error that the service does not declare is all in its headers.
        return headers
