"""The base of all plain data, and text that is safe to encode."""

import msgspec


class Data(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """Immutable, compared by value, and stored as JSON.

    It forms no cycles, so the garbage collector need not visit the events of every open log.
    """


def encodable(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold, with U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
