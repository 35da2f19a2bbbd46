"""One request to a model, in no provider's terms, and the backend that answers it."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec import json
from msgspec.structs import replace

from treadle.types.data import Data
from treadle.types.live import Emit
from treadle.types.messages import Message
from treadle.types.reply import Reply
from treadle.types.settings import ModelRef, Settings, ToolSpec

Attempt = Callable[[Emit | None], Awaitable[Reply]]


class Request(Data, frozen=True, kw_only=True, gc=True):
    """What a model is asked: the history, the tools and the settings."""

    messages: Sequence[Message]
    system: str = ""
    tools: tuple[ToolSpec, ...] = ()
    forced_tool: str | None = None
    """The tool that the reply must call."""
    output_schema: dict[str, Any] | None = None
    """A JSON Schema that a reply with no calls must match, as JSON text."""
    strategy: str | None = None
    """Overrides the model's own strategy."""
    settings: Settings = Settings()
    """Override the model's own settings."""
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


class PreparedRequest(Data, frozen=True):
    """A request as it would be sent, less its secrets."""

    url: str
    headers: dict[str, str]
    body: dict[str, Any]


class Backend(ABC):
    """An HTTP endpoint or an adapter. `request` is what the strategy made of the `native` one."""

    context_window: int | None = None

    @abstractmethod
    def prepare(self, request: Request, native: Request) -> PreparedRequest: ...

    @abstractmethod
    async def begin(self, request: Request, native: Request) -> Attempt:
        """Do once what every attempt at this request shares."""

    async def aclose(self) -> None:  # noqa: B027
        """Let go of connections."""


def asking_for_output(request: Request) -> Request:
    """The request, with its output schema put in words."""
    ask = (
        "Give your final answer as JSON that matches this schema, with no other text and no "
        f"code fence:\n{json.encode(request.output_schema).decode()}"
    )
    return replace(request, system=f"{request.system}\n\n{ask}" if request.system else ask)
