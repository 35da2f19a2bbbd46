"""What a request used, and what that costs."""

from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec.structs import astuple

from treadle.types.data import Data


class Usage(Data, frozen=True):
    input_tokens: int = 0
    """Cached ones included."""
    output_tokens: int = 0
    """Reasoning included."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    web_search_requests: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(int.__add__, astuple(self), astuple(other)))


class Pricing(Data, frozen=True):
    """USD a million tokens. A cache rate that is left out is the input rate."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    web_search: float | None = None
    """USD a thousand requests."""


def cost(usage: Usage, pricing: Pricing) -> float | None:
    """The cost in USD, or `None` if something was used that has no rate."""
    if usage.web_search_requests and pricing.web_search is None:
        return None
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    tokens = (
        (usage.input_tokens - read - written) * pricing.input
        + read * (pricing.input if pricing.cache_read is None else pricing.cache_read)
        + written * (pricing.input if pricing.cache_write is None else pricing.cache_write)
        + usage.output_tokens * pricing.output
    )
    return tokens / 1e6 + usage.web_search_requests * (pricing.web_search or 0) / 1e3


class Charge(Data, frozen=True):
    """All that it takes to price one request later, in any process."""

    usage: Usage
    model_id: str = ""
    provider: str = ""
    pricing: Pricing | None = None
    at: float | None = None
    """When it was made: list prices change, some by the hour."""

    @property
    def cost(self) -> float | None:
        if not self.usage.total_tokens:  # No usage was reported, so the cost is unknown.
            return None
        if self.pricing:
            return cost(self.usage, self.pricing)
        from treadle.types.list_prices import list_cost  # Slow to import.

        at = datetime.fromtimestamp(self.at, UTC) if self.at else None
        return list_cost(self.usage, self.model_id, self.provider, at)


def total_cost(charges: Iterable[Charge]) -> float | None:
    """The sum, or `None` if any part of it is unknown."""
    total = 0.0
    for charge in charges:
        if (part := charge.cost) is None:
            return None
        total += part
    return total
