"""One server, through as many connections as it takes. Its methods work from any loop."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from treadle.errors import OutcomeUnknown, ToolError
from treadle.plugins.kit import LoopThread, needs_extra
from treadle.plugins.mcp.config import Server
from treadle.plugins.mcp.questions import Answers, Wait
from treadle.types import Content

if TYPE_CHECKING:
    from mcp_types import Tool

    from treadle.plugins.mcp.link import Flight, Link
    from treadle.plugins.mcp.sign_in import Accounts, SignIn

logger = logging.getLogger("treadle")
home = LoopThread("treadle-mcp")
"""All connections live here: agents use many loops, and the SDK ties a connection to one task."""
SIGN_IN = "sign_in"
_RETRY_SECONDS, _EXCHANGE_SECONDS = 30, 2


class RemoteError(OutcomeUnknown):
    """A server's error. It is mostly about the arguments, but may hide a time-out further on."""

    guards_rewording = False


class SignInNeeded(ToolError):
    """The server refused a request that had no token, or one that is not enough."""

    challenge: Any = None


@dataclass(frozen=True)
class Request:
    id: str
    name: str
    arguments: dict[str, Any]
    is_extra: bool
    show: Callable[[str], None]
    answers: Answers | None = None
    state: str | None = None


@dataclass(frozen=True, eq=False)  # Each step compares these, so only by identity.
class Listing:
    tools: "tuple[Tool, ...]" = ()
    instructions: str = ""
    extras: Collection[str] = ()
    """Those of the tools that are Treadle's own: for resources, prompts or signing in."""
    known: bool = False
    """The server has given its list."""


@dataclass(eq=False, repr=False)
class Remote:
    server: Server
    timeout: float
    limit: int
    auth: Any
    accounts: "Callable[[], Accounts] | None" = None
    """Set where the connection has no credentials, so that its server may ask for OAuth."""
    features: Collection[str] = ()
    is_personal: bool = False
    """`auth` is one principal's."""
    tokens_at: tuple[str | None, str] | None = None
    """Whose tokens those are and their folder, if they have one."""
    wants_sign_in: bool = False
    """Each principal needs a connection of their own."""
    flights: "dict[str, Flight]" = field(default_factory=dict)
    """The calls that have been sent, and whose result nobody has taken yet."""
    listing: Listing = field(default_factory=Listing)
    changes: int = 0
    """How often it has said that its tools changed."""
    listed: int = 0
    """How many of those changes `listing` covers."""
    _links: "list[Link]" = field(default_factory=list)
    _closed: bool = False
    _tried_at: float = 0.0
    _sign_in: "SignIn | None" = None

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

    async def call(self, request: Request) -> list[Content] | Wait:
        async def call() -> list[Content] | Wait:
            if self._sign_in and request.answers is not None:  # Its tokens may be on their way.
                await asyncio.wait([self._sign_in.holder], timeout=_EXCHANGE_SECONDS)
                if failure := self._sign_in.failure:
                    self._sign_in = None
                    raise failure
            try:
                link = await self._link()
            except SignInNeeded:
                raise
            except ToolError as error:  # What follows the first line is the server's stderr.
                logger.warning("%s", error)
                raise ToolError(str(error).partition("\n")[0]) from None
            return await link.call(request)

        return await home.run(call())

    async def answer(self, id: str, answer: dict[str, Any]) -> list[Content] | Wait:
        """Go on with a call that the server holds open."""
        if not (flight := self.flights.get(id)):
            raise OutcomeUnknown(f"the connection on which {self.server!r} asked has ended")
        return await home.run(flight.outcome(answer))

    async def sign_in(self, challenge: Any) -> str:
        """The link to sign in at. Calls that need one at the same time get the same."""

        async def link() -> str:
            from treadle.plugins.mcp.sign_in import SignIn

            if not self._sign_in or self._sign_in.holder.done():
                self._sign_in = SignIn(self.auth, challenge)
            return await self._sign_in.link()

        return await home.run(link())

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

    def hang_up(self) -> None:
        """End the connection without waiting. A later call makes a new one."""
        if self._links:
            home.submit(self._close(for_good=False))

    async def _close(self, *, for_good: bool = True) -> None:
        self._closed |= for_good
        links, self._links = self._links, []
        await home.release(*(it.holder for it in (*links, self._sign_in) if it))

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
        if failure := await asyncio.shield(link.failure):
            raise failure
        return link
