"""Identifiers. They are distinct types, so that a type checker catches a mix-up."""

import os
from collections.abc import Iterator
from itertools import count
from typing import NewType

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
