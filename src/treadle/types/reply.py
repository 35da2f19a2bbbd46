"""One answer of a model."""

from typing import Any, Literal

from treadle.types.data import Data
from treadle.types.messages import Part, Reasoning, ToolCall, text_of
from treadle.types.usage import Charge, Pricing, Usage

FinishReason = Literal["stop", "tool_calls", "length", "refusal", "pause"]
"""`pause`: the provider wants the reply sent back, and will then go on with it."""


class Source(Data, frozen=True):
    url: str
    title: str = ""


class Reply(Data, frozen=True):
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

    @property
    def text(self) -> str:
        return text_of(self.parts)

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Reasoning])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if type(part) is ToolCall]

    @property
    def cost(self) -> float | None:
        """USD, or `None` if the price is unknown."""
        return self.charge().cost

    def charge(self, at: float | None = None) -> Charge:
        facts = self.provider_metadata
        tier = str(facts.get("speed") or facts.get("service_tier") or "")
        return Charge(self.usage, self.model_id, self.provider, self.pricing, at, self.billed, tier)
