"""Which requests get in, how their bodies are read, and how a refusal is worded."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import msgspec
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from treadle import errors
from treadle.errors import logger

T = TypeVar("T")
LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types markdown"
    ),
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-store, no-transform",  # A proxy that compresses would hold events back.
}
_OUTAGE = (
    "The session store or the workers' queue is not available. Try again shortly. "
    "A message may have been saved, and runs only once if it keeps its id."
)
_STATUS: dict[int, Any] = {
    403: errors.Forbidden,
    409: errors.ApprovalClosed | errors.SessionBusy,
    422: errors.ConfigError | errors.ToolError | errors.Blocked,
}


class Guard:
    """Refuses what another website can make a browser send, and confines what is sent back."""

    def __init__(self, app: ASGIApp, hosts: Collection[str], origins: Collection[str]) -> None:
        self._app = app
        self._hosts = [host.lower().replace("[", "[[]") for host in hosts]
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_confined(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        await (self._refusal(scope) or self._app)(scope, receive, send_confined)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if not any(fnmatchcase(name, allowed) for allowed in self._hosts):
            return problem(421, f"The host {name!r:.100} is not served here. Add it to `hosts`.")
        if origin not in (None, f"http://{host}", f"https://{host}", *self._origins):
            return problem(403, f"The origin {origin!r:.100} is not allowed. Add it to `origins`.")
        kind = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and kind != "application/json":
            return problem(415, "Send JSON, with the header Content-Type: application/json.")
        return None


async def read_json(request: Request, shape: type[T], limit: int) -> T:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise HTTPException(413, f"The body is over {limit:,} bytes. Send less.")
        return msgspec.json.decode(body.decode("utf-8-sig") or "{}", type=shape)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"The body does not fit: {error!s:.300}.") from None
    except RecursionError:
        raise HTTPException(400, "The body nests too deeply.") from None
    except (ValueError, ClientDisconnect) as error:
        raise HTTPException(400, f"The body is not valid JSON in UTF-8: {error!s:.300}.") from None


def json_response(data: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(msgspec.json.encode(data), status, headers, "application/json")


def problem(status: int, message: str) -> Response:
    return json_response({"error": message}, status)


async def on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return json_response({"error": error.detail}, error.status_code, error.headers)
    for status, kind in _STATUS.items():
        if isinstance(error, kind):
            return problem(status, str(error))
    logger.error("%s %r failed", request.method, request.scope["path"], exc_info=error)
    if isinstance(error, errors.StoreError):  # The error's text names files and hosts.
        return problem(503, _OUTAGE)
    return problem(502, f"The request failed with {type(error).__name__}.")
