"""What stands behind a `Model`: an HTTP endpoint or an adapter."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import json
from msgspec.structs import replace

from treadle.models.request import Request
from treadle.types.data import Data
from treadle.types.live import Emit
from treadle.types.reply import Reply

Attempt = Callable[[Emit | None], Awaitable[Reply]]


class PreparedRequest(Data, frozen=True):
    """A request as it would be sent, less its secrets."""

    url: str
    headers: dict[str, str]
    body: dict[str, Any]


class Backend(ABC):
    """`request` is what the strategy made of the `native` one."""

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
