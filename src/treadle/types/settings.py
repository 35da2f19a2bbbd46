"""What a request carries besides its messages."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import asdict, replace

from treadle.types.data import Data
from treadle.types.hosted import HostedTool
from treadle.types.messages import Message

Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
Thinking = bool | Literal["off", "on"] | Effort
WebSearching = bool | Annotated[dict[str, Any], Meta(min_length=1)]  # An empty one would be false.


class ToolSpec(Data, frozen=True):
    """A tool as a model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]
    """A JSON Schema for an object."""


class Settings(Data, frozen=True, kw_only=True):
    """Set on a model, an agent or a run. What is left at `None` is not sent."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    """The cap on one reply."""
    stop: tuple[str, ...] | None = None
    seed: int | None = None
    thinking: Thinking | None = None
    web_search: WebSearching | None = None
    """Let the provider search the web on its side. A dict has raw fields for its search tool."""
    hosted_tools: tuple[HostedTool, ...] | None = None
    """Other tools that the provider runs on its side."""
    cache: bool | None = None
    """Mark the prompt for caching where the provider needs that. Agents turn it on."""
    options: dict[str, Any] | None = None
    """Raw fields, merged into the request's body."""

    def __or__(self, other: "Settings | None") -> "Settings":
        """These settings, overridden by those that `other` sets."""
        if other is None or other == _UNSET:
            return self
        changes = {key: value for key, value in asdict(other).items() if value is not None}
        if self.options and other.options:
            changes["options"] = self.options | other.options
        return replace(self, **changes)


_UNSET = Settings()


class ModelRef(Data, frozen=True):
    """Enough to rebuild a request for a model. It never holds a secret."""

    name: str
    provider: str = ""
    protocol: str = ""
    base_url: str = ""
    strategy: str | None = None
    settings: Settings = Settings()
    """Its own, which those of a request override."""


class Setup(Data, frozen=True, kw_only=True):
    """The part of a session's requests that comes before its history."""

    model: ModelRef
    system: str = ""
    preamble: tuple[Message, ...] = ()
    """Messages that belong to the instructions, such as examples."""
    tools: tuple[ToolSpec, ...] = ()
    output_schema: dict[str, Any] | None = None
    strategy: str | None = None
    settings: Settings = Settings()


class Limits(Data, frozen=True, kw_only=True):
    """What one turn may use. `None` sets no limit."""

    max_steps: int | None = None
    max_total_tokens: int | None = None
    max_seconds: float | None = None
    max_cost: float | None = None


class RunOptions(Data, frozen=True, kw_only=True):
    """What one run overrides. It is logged, so a resumed turn keeps it."""

    force_tool: str | None = None
    strategy: str | None = None
    settings: Settings | None = None
    limits: Limits = Limits()
    surface: str = "agent"
    """Where the input came from, for the audit trail."""
    self_approval: bool = True

    @property
    def needs_another_approver(self) -> bool:
        return not self.self_approval or self.surface == "mcp"  # As format 1 said it.
