"""An app's settings, and who may do what under them."""

import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from treadle.agent import Agent
from treadle.agent.agent import MCP_PREFIX
from treadle.concurrency.callbacks import resolved
from treadle.errors import Forbidden, logger
from treadle.sessions.stores.memory import MemoryStore
from treadle.types import Pending, Principal
from treadle.web.controller import ChatController
from treadle.web.desk import Desk, is_for_approvers
from treadle.web.guard import read_json

T = TypeVar("T")
Authenticate = Callable[[Request], Principal | Awaitable[Principal | None] | None]
CanApprove = Callable[[Principal, Pending], bool | Awaitable[bool]]
CanInspect = Callable[[Principal], bool | Awaitable[bool]]
_RECHECK_SECONDS = 30


@dataclass
class Site:
    agent: Agent[Any]
    _: KW_ONLY
    authenticate: Authenticate
    can_approve: CanApprove | None
    can_inspect: CanInspect | None
    controller: Callable[..., ChatController]
    title: str
    suggestions: Collection[str]
    max_body: int
    max_rate: int
    counters: MemoryStore = field(default_factory=MemoryStore)
    closing: threading.Event = field(default_factory=threading.Event)
    """Set it to end every event stream, which a server waits for when it shuts down."""

    @cached_property
    def desk(self) -> Desk:
        return Desk(self.agent)


@dataclass
class Visit:
    """One request, from someone who has been authenticated."""

    site: Site
    request: Request
    user: Principal
    can_inspect: bool
    checked_at: float = field(default_factory=time.monotonic)

    @classmethod
    async def of(cls, site: Site, request: Request) -> "Visit":
        user: object = await resolved(site.authenticate(request))
        if not user:
            message = "You are not signed in. Sign in, or open the link that the server printed."
            raise HTTPException(401, message, {"www-authenticate": "Bearer"})
        if not isinstance(user, Principal):
            raise TypeError(f"`authenticate` returns a Principal or None, not {type(user)}.")
        # A cookie changes under an open page when someone else signs in from another tab.
        if unquote(request.headers.get("x-treadle-user", "")) not in ("", user.id):
            raise HTTPException(401, "Someone else has signed in.", {"www-authenticate": "Bearer"})
        test = site.can_inspect
        return cls(site, request, user, test is not None and await resolved(test(user)) is True)

    async def has_ended(self, *, with_server: bool = False) -> bool:
        """Whether the app is closing, or the user is no longer who they were.

        A stream that has no end of its own must also end `with_server`, which waits for it.
        """
        if time.monotonic() > self.checked_at + _RECHECK_SECONDS:
            self.checked_at = time.monotonic()
            if await resolved(self.site.authenticate(self.request)) != self.user:
                return True
        return self.site.closing.is_set() or (with_server and _uvicorn_is_stopping())

    async def count(self) -> None:
        """Refuse a user who sends too much, since each message may cost money."""
        most = self.site.max_rate
        if wait := math.ceil(await self.site.counters.take(self.user.id, most, 60)):
            message = f"You have sent {most} requests within a minute. Try again in {wait} s."
            raise HTTPException(429, message, {"retry-after": str(wait)})

    async def body(self, shape: type[T]) -> T:
        return await read_json(self.request, shape, self.site.max_body)

    def number(self, name: str, given: str | None = None) -> int | None:
        """A whole number from the query, unless it is `given`."""
        text = given or self.request.query_params.get(name)
        if text is not None and not (text.isdecimal() and len(text) < 10):
            raise HTTPException(422, f"`{name}` is a whole number, not {text!r:.40}.")
        return None if text is None else int(text)

    async def can_approve(self, request: Pending) -> bool:
        test = self.site.can_approve
        try:
            return bool(
                test
                and is_for_approvers(request)
                and await resolved(test(self.user, request)) is True
            )
        except Exception:  # One request that it cannot judge must not close the whole desk.
            logger.exception("`can_approve` failed on a request for %s", request.tool)
            return False

    def chat_named(self, *key: str) -> ChatController:
        """The session that a client's own key stands for. Nobody else's key can name it."""
        digest = sha256(msgspec.json.encode([self.site.agent.name, self.user.id, *key]))
        return self._chat(digest.hexdigest()[:24])

    async def chat(self, id: str, *, reading: bool = False) -> ChatController:
        """The user's own session of this id. A sub-agent's is only for `reading`."""
        try:
            chat = self._chat(id)
            started = (await chat.session.state()).started
            while reading and started and started.parent:
                started = (await self._chat(started.parent).session.state()).started
        except Forbidden:
            started = None
        own = started and not started.parent and started.agent == self.site.agent.name
        if not own or id.startswith(MCP_PREFIX):
            raise HTTPException(404, f"You have no session {id!r}.")
        return chat

    def _chat(self, id: str) -> ChatController:
        return self.site.controller(id, principal=self.user, error_texts=self.can_inspect)


def _uvicorn_is_stopping() -> bool:
    """ASGI tells an app only once its requests have ended, so ask the server that has Ctrl-C."""
    server = getattr(signal.getsignal(signal.SIGINT), "__self__", None)
    return getattr(server, "should_exit", False) is True
