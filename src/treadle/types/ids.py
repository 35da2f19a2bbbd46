"""Identifiers. They are distinct types, so that a type checker catches a mix-up."""

import os
from typing import NewType

SessionId = NewType("SessionId", str)
CallId = NewType("CallId", str)
AgentId = NewType("AgentId", str)


def new_id() -> str:
    """An id that cannot be guessed and will not recur."""
    return os.urandom(12).hex()
