"""One server, through as many connections as it takes. Its methods work from any loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from treadle.errors import ToolError
from treadle.plugins.kit import LoopThread, needs_extra
from treadle.plugins.mcp.config import Server

if TYPE_CHECKING:
    from mcp_types import Tool

    from treadle.plugins.mcp.link import Link

logger = logging.getLogger("treadle")
home = LoopThread("treadle-mcp")
"""All connections live here: agents use many loops, and the SDK ties a connection to one task."""
_RETRY_SECONDS = 30


@dataclass(frozen=True, eq=False)  # Each step compares these, so only by identity.
class Listing:
    tools: "tuple[Tool, ...]" = ()
    instructions: str = ""
    extras: Collection[str] = ()
    """Those of the tools that are Treadle's own, for resources and prompts."""
    known: bool = False
    """The server has given its list."""


@dataclass(eq=False, repr=False)
class Remote:
    server: Server
    timeout: float
    limit: int
    auth: Any
    features: Collection[str] = ()
    listing: Listing = field(default_factory=Listing)
    changes: int = 0
    """How often it has said that its tools changed."""
    listed: int = 0
    """How many of those changes `listing` covers."""
    _links: "list[Link]" = field(default_factory=list)
    _closed: bool = False
    _tried_at: float = 0.0

    @property
    def stale(self) -> bool:
        return self.changes != self.listed

    async def connect(self) -> None:
        await home.run(self._link())

    def retry(self) -> None:
        """Try an absent server again, now and then, without waiting for it."""
        if time.monotonic() > self._tried_at + _RETRY_SECONDS:
            self._tried_at = time.monotonic()
            home.submit(self._link())

    async def call(self, name: str, arguments: dict[str, Any], show: Callable[[str], None]) -> Any:
        async def call() -> Any:
            try:
                link = await self._link()
            except ToolError as error:  # What follows the first line is the server's stderr.
                logger.warning("%s", error)
                raise ToolError(str(error).partition("\n")[0]) from None
            return await link.call(name, arguments, show)

        return await home.run(call())

    async def refresh(self) -> None:
        async def refresh() -> None:
            if link := self._current():
                await link.refresh()
            else:
                self.listed = self.changes  # The next connection lists them anyway.

        await home.run(refresh())

    async def aclose(self) -> None:
        if self._links:
            await home.run(self._close())
        self._closed = True

    def abandon(self) -> None:
        """Close without waiting."""
        if self._links:
            home.submit(self._close())

    async def _close(self) -> None:
        self._closed, links, self._links = True, self._links, []
        await home.release(*(link.holder for link in links))

    def _current(self) -> "Link | None":
        link = self._links[-1] if self._links else None
        is_ours = link and link.holder.get_loop() is asyncio.get_running_loop()  # Not a parent's.
        return link if link and is_ours and link.usable else None

    async def _link(self) -> "Link":
        if self._closed:
            raise ToolError(f"{self.server!r} is closed.")
        if not (link := self._current()):
            with needs_extra("mcp"):  # It takes a second, which only the home loop notices.
                from treadle.plugins.mcp.link import Link
            link, self._tried_at = Link(self), time.monotonic()
            self._links = [*(old for old in self._links if not old.holder.done()), link]
        if why := await asyncio.shield(link.failure):
            raise ToolError(f"Cannot connect to {self.server!r}: {why}")
        return link
