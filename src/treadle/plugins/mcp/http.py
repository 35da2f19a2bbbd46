"""A server behind streamable HTTP, or the older HTTP+SSE."""

import logging
import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from treadle.plugins.kit import is_key
from treadle.plugins.mcp.config import SHORTEST_SECRET, Server

_ASIDES = ("initialized", "background", "response")
"""The kinds of message that are not requests."""


@dataclass(slots=True)
class Exchange:
    """The SDK's errors leave out the HTTP status, which tells whether a call may have run."""

    server: Server
    status: int = 0
    challenge: str | None = None
    """Set by a 401, even if the SDK then tries an older handshake."""
    call: str = ""
    has_session: bool = False


exchange: ContextVar[Exchange] = ContextVar("exchange")
"""The SDK sends each request in the context of the task that made it."""


@asynccontextmanager
async def http_transport(
    server: Server, limit: int, auth: Any, tls: Any, on_end: Callable[[str], None], *, sse: bool
) -> AsyncIterator[Any]:
    async def prepare(request: httpx2.Request) -> None:
        # Every later message waits behind a notification, so one must not hang.
        if request.extensions.get("mcp.message_kind") in _ASIDES:
            request.extensions["timeout"] = httpx2.Timeout(10).as_dict()
        token = request.headers.get("authorization", "").partition("Bearer ")[2]
        if len(token) >= SHORTEST_SECRET and token not in server.secrets:
            server.secrets.append(token)
            server.keys += [token] if is_key("token", token) else []

    async def watch(response: httpx2.Response) -> None:
        status, method = response.status_code, response.request.method
        is_aside = response.request.extensions.get("mcp.message_kind") in _ASIDES
        if (sse or method == "POST") and not is_aside and (current := exchange.get(None)):
            current.status = status
            current.has_session |= "mcp-session-id" in response.headers
            if status == 401:
                current.challenge = response.headers.get("www-authenticate", "")
        if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
            response.stream = _Bounded(response.stream, limit)
        elif sse:  # Every answer comes on this one stream.
            response.stream = _Bounded(response.stream, math.inf, on_end)
        # After a refusal, the SDK's SSE transport sends nothing more, and tells nobody.
        if sse and method == "POST" and status >= 400 and not (auth and status in (401, 403)):
            on_end(f"HTTP {status}")

    client = httpx2.AsyncClient(
        headers={"accept-encoding": "identity"} | server.headers,
        auth=auth,
        verify=tls,
        timeout=httpx2.Timeout(None, connect=30),  # A call has the tool's own time-out.
        # Many servers drop an idle connection at 5 s, and a call sent just then is lost.
        limits=httpx2.Limits(max_keepalive_connections=20, keepalive_expiry=4),
        trust_env=httpx2.URL(server.url).host not in ("localhost", "127.0.0.1", "::1"),
        event_hooks={"request": [prepare], "response": [watch]},
    )
    # Neither follows a redirect to another origin, so the headers stay with this one.
    if sse:
        factory: Any = lambda **_: client  # noqa: E731
        async with sse_client(
            server.url, httpx_client_factory=factory, max_sse_event_size=limit
        ) as streams:
            yield streams
    else:
        async with (
            client,
            streamable_http_client(
                server.url,
                http_client=client,
                max_sse_event_size=limit,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


class _Bounded(httpx2.AsyncByteStream):
    def __init__(
        self, stream: Any, limit: float, on_end: Callable[[str], None] | None = None
    ) -> None:
        self._stream, self._limit, self._on_end = stream, limit, on_end

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        try:
            async for chunk in self._stream:
                if (size := size + len(chunk)) > self._limit:
                    raise httpx2.ReadError(f"it sent a message of over {self._limit:,} bytes")
                yield chunk
        finally:
            if self._on_end:
                self._on_end("it ended its stream of events")

    async def aclose(self) -> None:
        await self._stream.aclose()


def _fit_to_log(record: logging.LogRecord) -> bool:
    """Both libraries log whole URLs, and many servers take their key in one."""
    if current := exchange.get(None):
        record.msg, record.args = current.server.scrub(record.getMessage()), ()
        record.exc_info = None
        # As at exit, when names no longer resolve. The session expires by itself.
        return not record.msg.startswith("Session termination")
    return True


for _name in ("httpx2", "mcp.client.streamable_http", "mcp.client.sse"):
    logging.getLogger(_name).addFilter(_fit_to_log)
