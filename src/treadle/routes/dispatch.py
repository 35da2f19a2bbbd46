"""One request to an ASGI app, in this process."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI
from opentelemetry import propagate, trace  # FastAPI depends on it.
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import HTTPConnection
from starlette.types import Message, Scope

from treadle.routes.lifespan import watch_lifespan
from treadle.runtime.host import logger, resolved
from treadle.tools import Context
from treadle.types import Principal

Headers = (
    Mapping[str, str] | Callable[[Principal], Mapping[str, str] | Awaitable[Mapping[str, str]]]
)
MAX_RESPONSE_BYTES = 20_000_000
_PRINCIPAL = "treadle.principal"


def principal_of(request: HTTPConnection | Scope) -> Principal | None:
    """Who a tool call acts for, or `None` for any request that came over the network.

    It is a key of the ASGI scope, which no header, cookie or query can set.
    """
    principal: Principal | None = request.get(_PRINCIPAL)
    return principal


@dataclass(slots=True)
class Request:
    method: str
    path: str
    query: str = ""
    media_type: str = ""
    body: bytes = b""


@dataclass(slots=True)
class Response:
    status: int = 500
    headers: dict[bytes, bytes] = field(default_factory=dict)
    body: bytearray = field(default_factory=bytearray)
    unread: str = ""
    """Why it was broken off."""


class Dispatcher:
    def __init__(self, app: FastAPI, headers: Headers, state: Mapping[str, Any] | None) -> None:
        self.app = app
        self._headers = headers
        self._state = watch_lifespan(app).state if state is None else state

    @property
    def header_names(self) -> set[str] | None:
        """Those that a route can count on, or `None` if they depend on the principal."""
        if callable(self._headers):
            return None
        return {"host", "accept", "user-agent", "idempotency-key", *map(str.lower, self._headers)}

    async def send(self, request: Request, context: Context) -> Response:
        scope = await self._scope(request, context)
        # A turn may go on inside someone else's request, such as the approver's. The route must
        # not see that request's context variables, which often hold its user.
        exchange = _Exchange(request.body).run(self.app, scope)
        return await asyncio.create_task(exchange, context=contextvars.Context())

    async def _scope(self, request: Request, context: Context) -> Scope:
        assert context.principal
        headers = {
            "host": self._host(),
            "accept": "application/json, */*;q=0.5",
            "accept-encoding": "identity",
            "user-agent": "treadle",
            "idempotency-key": context.idempotency_key,
        }
        if request.media_type:
            headers["content-type"] = request.media_type
            headers["content-length"] = str(len(request.body))
        if trace.get_current_span().is_recording():
            propagate.inject(headers)
        given = self._headers
        given = await resolved(given(context.principal)) if callable(given) else given
        headers.update((name.lower(), value) for name, value in given.items())
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": "https",
            "root_path": "",
            "path": (path := self.app.root_path + request.path),
            "raw_path": quote(path).encode(),
            "query_string": request.query.encode(),
            "headers": [
                (name.encode(), value.encode("latin-1")) for name, value in headers.items()
            ],
            "client": ("treadle", 0),  # Not loopback, which some apps trust.
            "server": None,
            "state": dict(self._state),
            _PRINCIPAL: context.principal,
        }

    def _host(self) -> str:
        for middleware in self.app.user_middleware:
            kind: object = middleware.cls
            if kind is TrustedHostMiddleware:
                allowed: Any = middleware.kwargs.get("allowed_hosts") or ["localhost"]
                return str(next(iter(allowed))).replace("*", "treadle")
        return "localhost"


class _Exchange:
    def __init__(self, body: bytes) -> None:
        self._unread: bytes | None = body
        self._response = Response()
        self._over = asyncio.Event()

    async def run(self, app: FastAPI, scope: Scope) -> Response:
        """Waits for all of the app's work, as a dependency may commit only after the response."""
        try:
            await app(scope, self._receive, self._send)
        except Exception:
            if not self._response.unread:
                route = getattr(scope.get("route"), "path", "")  # The path may hold a secret.
                logger.exception("The route %s %s failed", scope["method"], route)
        return self._response if self._over.is_set() else Response()

    async def _receive(self) -> Message:
        if self._unread is None:
            await self._over.wait()
            return {"type": "http.disconnect"}
        body, self._unread = self._unread, None
        return {"type": "http.request", "body": body}

    async def _send(self, message: Message) -> None:
        response = self._response
        if message["type"] == "http.response.start":
            response.status = message["status"]
            response.headers = {name.lower(): value for name, value in message.get("headers", ())}
            if response.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
                response.unread = "is a stream of events"
        elif message["type"] == "http.response.body":
            response.body += message.get("body", b"")
            if len(response.body) > MAX_RESPONSE_BYTES:
                response.unread = f"is over {MAX_RESPONSE_BYTES:,} bytes"
            elif not message.get("more_body"):
                self._over.set()
        if response.unread:
            self._over.set()
            raise ConnectionResetError  # How ASGI says that the client has gone.
