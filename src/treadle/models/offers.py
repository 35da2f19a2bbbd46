"""What is worked out from an agent's tools, once for all its conversations."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import TypeVar, TypeVarTuple

from treadle.types.settings import ToolSpec

T = TypeVar("T")
Terms = TypeVarTuple("Terms")

MAX_OFFERS = 256


def once_an_offer(
    make: Callable[[Sequence[ToolSpec], *Terms], T],
) -> Callable[[Sequence[ToolSpec], *Terms], T]:
    """An agent offers one tuple of tools to all its conversations, so its identity is the key."""
    made: dict[object, tuple[object, T]] = {}

    @wraps(make, updated=())
    def cached(tools: Sequence[ToolSpec], /, *terms: *Terms) -> T:
        tools = tuple(tools)  # Held below, so that no other tuple can take its id.
        if (found := made.get(key := (id(tools), terms))) is None:
            if len(made) >= MAX_OFFERS:
                made.clear()
            found = made[key] = tools, make(tools, *terms)
        return found[1]

    return cached
