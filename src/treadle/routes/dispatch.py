"""One request to an ASGI app in this process, and its response as what the model is told."""

import asyncio
import contextvars
import email.message
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import responses as phrases
from typing import Any, Literal
from urllib.parse import quote

import msgspec
from fastapi import FastAPI
from fastapi.exceptions import ResponseValidationError
from opentelemetry import propagate, trace  # FastAPI depends on it.
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import HTTPConnection
from starlette.types import Message, Scope

from treadle.concurrency.callbacks import resolved
from treadle.errors import OutcomeUnknown, ToolError, logger
from treadle.routes.lifespan import watch_lifespan
from treadle.tools import Context
from treadle.tools.redaction import redacted
from treadle.tools.results import clip
from treadle.types import File, Image, Principal

Headers = (
    Mapping[str, str] | Callable[[Principal], Mapping[str, str] | Awaitable[Mapping[str, str]]]
)
MAX_RESPONSE_BYTES = 20_000_000
AFTERWORK_SECONDS = 5.0
"""How long a call waits past the response for background tasks, unless a commit follows them."""
_PRINCIPAL = "treadle.principal"
Outcome = Literal["error", "invalid", "denied", "rate_limited"]
_OUTCOMES: dict[int, Outcome] = {401: "denied", 403: "denied", 422: "invalid", 429: "rate_limited"}
_MAX_DETAIL_CHARS = 4000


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
    failed: bool = False
    """The app raised, perhaps only after it had answered."""
    handling: BaseException | None = None
    """The exception whose handler gave the answer."""
    is_excuse: bool = False
    """The route broke, and a handler answered in its place, with any status that it liked."""


class Dispatcher:
    def __init__(self, app: FastAPI, headers: Headers, state: Mapping[str, Any] | None) -> None:
        self.app = app
        self._headers = headers
        self._lifespan = watch_lifespan(app)
        self._state = self._lifespan.state if state is None else state

    @property
    def header_names(self) -> set[str] | None:
        """Those that a route can count on, or `None` if they depend on the principal."""
        if callable(self._headers):
            return None
        return {"host", "accept", "user-agent", "idempotency-key", *map(str.lower, self._headers)}

    async def send(self, request: Request, context: Context, commits_late: bool) -> Response:
        """With `commits_late`, the outcome is open until the app returns, whatever it answered."""
        scope, exchange = await self._scope(request, context), _Exchange(request.body, commits_late)
        # A turn may go on inside someone else's request, such as the approver's. The route must
        # not see that request's context variables, which often hold its user.
        task = asyncio.create_task(exchange.run(self.app, scope), context=contextvars.Context())
        self._lifespan.background.add(task)
        task.add_done_callback(self._lifespan.background.discard)
        try:
            await exchange.ended.wait()
        except asyncio.CancelledError:
            if not exchange.answered.is_set():
                task.cancel()
                await asyncio.wait([task])
                raise
            if commits_late:  # Otherwise the outcome is known, and is kept.
                raise
        if commits_late and exchange.response.failed and exchange.response.status < 300:
            raise OutcomeUnknown("the app failed after it had answered, and may have rolled back")
        return exchange.response if exchange.answered.is_set() else Response()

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
    def __init__(self, body: bytes, commits_late: bool) -> None:
        self.response = Response()
        self._commits_late = commits_late
        self.answered = asyncio.Event()
        self.ended = asyncio.Event()
        self._body: bytes | None = body
        self._patience: asyncio.TimerHandle | None = None

    async def run(self, app: FastAPI, scope: Scope) -> None:
        try:
            await app(scope, self._receive, self._send)
        except Exception as error:
            if not self.response.unread:
                self.response.failed = True
                self.response.is_excuse |= error is self.response.handling
                route = getattr(scope.get("route"), "path", "")  # The path may hold a secret.
                logger.exception("The route %s %s failed", scope["method"], route)
        finally:
            self.ended.set()
            if self._patience:
                self._patience.cancel()

    async def _receive(self) -> Message:
        if self._body is None:
            await self.answered.wait()
            return {"type": "http.disconnect"}
        body, self._body = self._body, None
        return {"type": "http.request", "body": body}

    async def _send(self, message: Message) -> None:
        response, whole = self.response, False
        if message["type"] == "http.response.start":
            response.status, response.handling = message["status"], sys.exception()
            response.is_excuse = isinstance(response.handling, ResponseValidationError)
            response.headers = {name.lower(): value for name, value in message.get("headers", ())}
            if response.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
                response.unread = "is a stream of events"
        elif message["type"] == "http.response.body":
            response.body += message.get("body", b"")
            whole = not message.get("more_body")
            if len(response.body) > MAX_RESPONSE_BYTES:
                response.unread = f"is over {MAX_RESPONSE_BYTES:,} bytes"
        if whole or response.unread:
            self.answered.set()
            if not (self._patience or self._commits_late):
                loop = asyncio.get_running_loop()
                self._patience = loop.call_later(AFTERWORK_SECONDS, self.ended.set)
        if response.unread:
            raise ConnectionResetError  # How ASGI says that the client has gone.


class RouteError(ToolError):
    def __init__(self, text: str, outcome: Outcome = "error") -> None:
        super().__init__(text)
        self.outcome = outcome


def result_of(response: Response, read_only: bool, hidden: Sequence[str]) -> Any:
    """The body of a success. Anything else raises, without the `hidden` fields."""
    code = response.status
    status = f"{code} {phrases.get(code, '')}".strip()
    if response.unread:
        raise _no_result(f"the response {response.unread}", read_only)
    if response.is_excuse and code < 500:
        raise _no_result(f"the route failed, though the app answered {status}", read_only)
    if code < 300:
        return _content(response) if response.body else status
    if 400 <= code < 500 and code != 408:  # A time-out may have come after the commit.
        text = f"{status}: {detail}" if (detail := _detail(response, hidden)) else status
        if wait := response.headers.get(b"retry-after"):
            text += f" (Retry-After: {wait.decode('latin-1')})"
        raise RouteError(text, _OUTCOMES.get(code, "error"))
    why = f"the app answered {status}" + (", which is not followed" if code < 400 else "")
    raise _no_result(why, read_only)


def _no_result(why: str, read_only: bool) -> ToolError:
    """A route can fail or redirect after it has committed, so a write's outcome is unknown."""
    return ToolError(f"There is no result, because {why}.") if read_only else OutcomeUnknown(why)


def _content(response: Response) -> str | Image | File:
    header = response.headers.get(b"content-type", b"text/plain")
    if header == b"application/json":
        return response.body.decode(errors="replace")
    parsed = email.message.Message()
    parsed["content-type"] = header.decode("latin-1")
    kind = parsed.get_content_type()
    if kind.startswith("text/") or kind.endswith(("json", "xml", "yaml")):
        with suppress(LookupError):  # Then it goes as a file. An error would invite a repeat.
            return response.body.decode(parsed.get_content_charset("utf-8-sig"), errors="replace")
    return (Image if kind.startswith("image/") else File)(bytes(response.body), kind)


def _detail(response: Response, hidden: Sequence[str]) -> str:
    detail: Any = _content(response)
    if not isinstance(detail, str):
        return ""
    with suppress(msgspec.DecodeError):
        detail = msgspec.json.decode(detail)
    if isinstance(detail, dict) and detail.keys() == {"detail"}:
        detail = detail["detail"]
    if isinstance(detail, list) and all(map(_is_validation_error, detail)):
        # Each also echoes its input, which may be a secret.
        detail = "; ".join(
            f"{'.'.join(map(str, error['loc'][1:] or error['loc']))}: {error['msg']}"
            for error in detail
        )
    shown = redacted({"detail": detail}, hidden)["detail"]
    text = shown if isinstance(shown, str) else msgspec.json.encode(shown).decode()
    return clip(text, _MAX_DETAIL_CHARS)


def _is_validation_error(item: object) -> bool:
    return isinstance(item, dict) and "msg" in item and isinstance(item.get("loc"), list)
