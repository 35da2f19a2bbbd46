"""One server, through as many connections as it takes. Its methods work from any loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle.errors import OutcomeUnknown, ToolError
from treadle.plugins.kit import OPERATOR, LoopThread, needs_extra
from treadle.plugins.mcp.config import Server
from treadle.plugins.mcp.questions import Answers, Wait
from treadle.types import Content, Principal

if TYPE_CHECKING:
    from mcp_types import Tool

    from treadle.plugins.mcp.link import Flight, Link
    from treadle.plugins.mcp.plugin import MCP
    from treadle.plugins.mcp.sign_in import SignIn
    from treadle.plugins.mcp.tools import RemoteTool

logger = logging.getLogger("treadle")
home = LoopThread("treadle-mcp")
"""All connections live here: agents use many loops, and the SDK ties a connection to one task."""
SIGN_IN = "sign_in"
_RETRY_SECONDS, _EXCHANGE_SECONDS = 30, 2
_KEPT_CONNECTIONS = 256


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


class Remote:
    """If its server may keep state or asks for a sign-in, each principal gets another of these."""

    def __init__(self, server: Server, config: "MCP", auth: Any) -> None:
        self.server, self.config, self.auth = server, config, auth
        self.root = self
        """The agent's own, from which the principals' are made."""
        self.signs_in = self.wants_sign_in = self.keeps_state = False
        self.flights: dict[str, Flight] = {}
        """The calls that have been sent, and whose result nobody has taken yet."""
        self.listing = Listing()
        self.changes = self.listed = 0
        """How often it has said that its tools changed, and how many of those `listing` covers."""
        self.offered: tuple[Listing | None, list[RemoteTool]] = None, []
        """A principal's own tools, and the listing that they were made from."""
        self._personal: dict[tuple[str | None, bool], Remote] = {}
        """By owner and whether they sign in, in the order of their last use."""
        self._calls: set[str] = set()
        self._choosing = threading.Lock()  # Runs on other loops share the agent.
        self._links: list[Link] = []
        self._closed, self._tried_at = False, 0.0
        self._sign_in: SignIn | None = None

    def of(self, principal: Principal | None, *, calling: bool = False) -> "Remote":
        """The one that a principal's calls take. To keep state apart, their first call makes it."""
        owner = principal.id if principal else None
        is_apart = calling and self.keeps_state and self.server.name not in self.config.shared
        is_apart = is_apart and principal is not None and not principal.claims.get(OPERATOR)
        with self._choosing:
            key = owner, self.wants_sign_in
            if not (key[1] or is_apart or key in self._personal):
                return self
            own = self._personal.pop(key) if key in self._personal else self._make_own(*key)
            self._personal[key] = own
        return own

    def holding(self, call_id: str) -> "Remote | None":
        """The one on which that call is under way."""
        family = (self, *self._personal.copy().values())
        return next((it for it in family if call_id in it.flights), None)

    def _make_own(self, owner: str | None, signs_in: bool) -> "Remote":
        """To make room for it, those that were used longest ago hang up."""
        server, config = self.server, self.config
        most = _KEPT_CONNECTIONS if server.url else config.max_processes
        idle = [key for key, it in self._personal.items() if not (it.flights or it._calls)]
        for key in idle[: max(len(self._personal) + 1 - most, 0)]:
            self._personal.pop(key).hang_up()
        auth = config.accounts().auth(server.url, owner) if signs_in else self.auth
        own = Remote(deepcopy(server), config, auth)  # It learns their tokens.
        own.root, own.signs_in = self, signs_in
        return own

    async def forget(self, owner: str) -> None:
        """End a principal's connection, and with it what the server holds for them."""
        for signs_in in (False, True):
            if own := self._personal.get((owner, signs_in)):
                await home.run(own._disconnect())

    async def connect(self) -> None:
        await home.run(self._link())

    async def check(self) -> str:
        """Why it does not answer, or nothing. A sign-in that it asks for is an answer."""
        try:
            why = await home.run(link.list_again()) if (link := self._current()) else ""
            if not self._current():
                await self.connect()
                return ""
        except ToolError as error:  # What follows the first line is the server's stderr.
            return "" if isinstance(error, SignInNeeded) else str(error).partition("\n")[0]
        return why

    async def retry(self) -> None:
        """Try for a list that it has not given. A failure costs only this server's tools."""
        if self.signs_in:
            with suppress(Exception):  # Its `sign_in` tool then says why.
                if not self.listing.known and await self.auth.get_tokens():
                    await self.connect()
        elif time.monotonic() > self._tried_at + _RETRY_SECONDS:  # No turn waits for an absent one.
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

        self._calls.add(request.id)  # While it connects, it has no flight yet.
        try:
            return await home.run(call())
        finally:
            self._calls.discard(request.id)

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
        """List the tools again. With no connection, the next one lists them anyway."""
        if link := self._current():
            await home.run(link.refresh())
        else:
            self.listed = self.changes

    async def aclose(self) -> None:
        self._closed = True
        if self._links or self._personal:
            await home.run(self._disconnect())

    def hang_up(self) -> None:
        """End the connections without waiting. A later call makes a new one."""
        if self._links or self._personal:
            home.submit(self._disconnect())

    async def _disconnect(self) -> None:
        links, self._links = self._links, []
        holders = (it.holder for it in (*links, self._sign_in) if it)
        personal = (it.aclose() for it in list(self._personal.values()))
        await asyncio.gather(home.release(*holders), *personal)

    def _current(self) -> "Link | None":
        link = self._links[-1] if self._links else None
        is_ours = link and link.holder.get_loop() is home.loop  # Not a parent process's.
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
