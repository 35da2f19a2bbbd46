"""The base of all plain data, and text that is safe to encode."""

import msgspec


class Data(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """Immutable, compared by value, and stored as JSON."""


def encodable(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
