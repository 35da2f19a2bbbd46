"""One answer of a model, and what it cost."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec.structs import astuple

from treadle.types.data import Data
from treadle.types.messages import HostedCall, Image, Part, Reasoning, ToolCall, text_of


class Usage(Data, frozen=True):
    """Counts of tokens and searches. Two can be added."""

    input_tokens: int = 0
    """Cached ones included."""
    output_tokens: int = 0
    """Reasoning included."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    web_search_requests: int = 0
    cache_write_1h_tokens: int = 0
    """Those of the written tokens that are kept for an hour, at a higher rate."""
    file_search_requests: int = 0
    input_audio_tokens: int = 0
    """Those of the uncached input tokens that are audio. Media may have rates of their own."""
    input_image_tokens: int = 0
    output_image_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(int.__add__, astuple(self), astuple(other)))


class Pricing(Data, frozen=True):
    """USD a million tokens. Left out, `cache_read` and `cache_write` are the input rate."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    web_search: float | None = None
    """USD a thousand requests."""
    cache_write_1h: float | None = None


def cost(usage: Usage, pricing: Pricing) -> float | None:
    """The cost in USD, or `None` if something was used that has no rate."""
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    for_an_hour = usage.cache_write_1h_tokens
    read_rate = pricing.input if pricing.cache_read is None else pricing.cache_read
    write_rate = pricing.input if pricing.cache_write is None else pricing.cache_write
    items = (
        (usage.input_tokens - read - written, pricing.input),
        (read, read_rate),
        (written - for_an_hour, write_rate),
        (for_an_hour, pricing.cache_write_1h),
        (usage.output_tokens, pricing.output),
        (usage.web_search_requests * 1000, pricing.web_search),
    )
    if any(count and rate is None for count, rate in items):
        return None
    return sum(count * (rate or 0) for count, rate in items) / 1e6


class Charge(Data, frozen=True):
    """All that it takes to price one request later, in any process."""

    usage: Usage
    model_id: str = ""
    provider: str = ""
    pricing: Pricing | None = None
    at: float | None = None
    """When it was made: list prices change, some by the hour."""
    billed: float | None = None
    """USD, where the provider said what it charged."""
    tier: str = ""
    """The service tier or speed that it was served at, such as `flex` or `fast`."""
    hosted_usage: tuple[tuple[str, Usage], ...] = ()

    @property
    def cost(self) -> float | None:
        if self.billed is not None and not self.pricing:
            return self.billed
        if not self.usage.total_tokens:  # No usage was reported, so the cost is unknown.
            return None
        total = self._priced("", self.usage)
        fees = (self._priced(*it) or 0 for it in self.hosted_usage)
        return None if total is None else sum(fees, total)

    def _priced(self, model: str, usage: Usage) -> float | None:
        if self.pricing and not model:
            return cost(usage, self.pricing)
        from treadle.types.list_prices import list_cost  # Slow to import.

        at = datetime.fromtimestamp(self.at, UTC) if self.at else None
        return list_cost(usage, model or self.model_id, self.provider, at, self.tier)


def total_cost(charges: Iterable[Charge]) -> float | None:
    """The sum, or `None` if any part of it is unknown."""
    costs = [charge.cost for charge in charges]
    return None if None in costs else sum(filter(None, costs), 0.0)


FinishReason = Literal["stop", "tool_calls", "length", "refusal", "pause"]
"""`pause`: the provider wants the reply sent back, and will then go on with it."""


class Source(Data, frozen=True):
    """A page that was used."""

    url: str
    title: str = ""


class Reply(Data, frozen=True):
    """One whole answer of a model."""

    parts: tuple[Part, ...] = ()
    usage: Usage = Usage()
    finish_reason: FinishReason = "stop"
    raw_finish_reason: str | None = None
    refusal: str | None = None
    sources: tuple[Source, ...] = ()
    model_id: str = ""
    provider: str = ""
    origin: str = ""
    """Names whoever can read the `state` of these parts."""
    provider_metadata: dict[str, Any] = {}  # noqa: RUF012
    pricing: Pricing | None = None
    """The user's own rates, where the model has them."""
    billed: float | None = None
    """USD, where the provider said what it charged."""
    reasoning_reset: bool = False
    """The provider refused the reasoning in history, so it was left out, and stays out."""
    hosted_usage: tuple[tuple[str, Usage], ...] = ()
    """What the provider bills beside `usage`, such as a file search or a picture. Each has the
    model whose list price applies, or `""` for the reply's own rates."""

    @property
    def text(self) -> str:
        """Its text, without reasoning or calls."""
        return text_of(self.parts)

    @property
    def reasoning(self) -> str:
        """The model's thinking, as far as the provider shows it."""
        return "".join([part.text for part in self.parts if type(part) is Reasoning])

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that it asks for."""
        return [part for part in self.parts if type(part) is ToolCall]

    @property
    def hosted_calls(self) -> list[HostedCall]:
        """The calls that the provider made itself."""
        return [part for part in self.parts if type(part) is HostedCall]

    @property
    def images(self) -> list[Image]:
        """The images that the model made."""
        return [part for part in self.parts if type(part) is Image]

    @property
    def cost(self) -> float | None:
        """USD, or `None` if the price is unknown."""
        return self.charge().cost

    def charge(self, at: float | None = None) -> Charge:
        """All that it takes to price this reply, if it was made `at` that time."""
        facts = self.provider_metadata
        tier = str(facts.get("speed") or facts.get("service_tier") or "")
        terms = self.model_id, self.provider, self.pricing, at, self.billed, tier
        return Charge(self.usage, *terms, self.hosted_usage)
