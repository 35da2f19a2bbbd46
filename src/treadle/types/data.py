"""What all plain data is made of: its base class, ids, and text that is safe to encode."""

import os
from collections.abc import Iterator
from itertools import count
from typing import NewType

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


SessionId = NewType("SessionId", str)
CallId = NewType("CallId", str)
AgentId = NewType("AgentId", str)


def new_id() -> str:
    """An id that cannot be guessed and will not recur."""
    return os.urandom(12).hex()


def _start_counting() -> None:
    global _counter
    _counter = map(f"{os.urandom(8).hex()}{{:x}}".format, count())


def next_id() -> str:
    """An id that will not recur, for what needs no secrecy. It takes no system call."""
    return next(_counter)


_counter: Iterator[str]
_start_counting()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_counting)
