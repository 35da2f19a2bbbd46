"""One request to a model, in no provider's terms."""

from collections.abc import Sequence
from typing import Any

from treadle.types.data import Data
from treadle.types.messages import Message
from treadle.types.settings import ModelRef, Settings, ToolSpec


class Request(Data, frozen=True, kw_only=True, gc=True):
    messages: Sequence[Message]
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    forced_tool: str | None = None
    """The tool that the reply must call."""
    output_schema: dict[str, Any] | None = None
    """A JSON Schema that a reply with no calls must match, as JSON text."""
    strategy: str | None = None
    """Overrides the model's own."""
    settings: Settings = Settings()
    """Overrides the model's own."""
    stale_before: int = 0
    """The messages before this place were answered under another prefix, which a compaction or
    a change of settings has since replaced. Signatures that are bound to it no longer hold."""
    agent: str = ""
    """The name of the agent that asks, if any."""
    purpose: str = ""
    """What a plugin asks for, such as `compaction`. An agent's own steps have none."""
    model: ModelRef | None = None
    """Who a plugin asks. An agent's own steps go to the turn's model."""
    memo: dict[Any, Any] | None = None
    """Scratch space that lives as long as the conversation, so that each message is encoded
    once. It is only a cache: `messages` usually extends those of the request before."""
