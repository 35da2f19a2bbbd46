"""Streamable HTTP with bearer tokens, and stdio."""

import os
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.agent import Agent
from treadle.errors import ConfigError
from treadle.mcp_server.server import Request, ToolServer
from treadle.tools.calling import call_maybe_async
from treadle.types import Principal

Authenticate = Callable[[str], Principal | Awaitable[Principal | None] | None]
REPLAY_SECONDS = 300
_CALLER = "treadle.mcp.caller"
_UNAUTHORISED = {"error": "invalid_token", "error_description": "Send a valid bearer token."}
_LOCAL_ORIGINS = [
    f"http://{host}{port}" for host in ("localhost", "127.0.0.1", "[::1]") for port in ("", ":*")
]


def mcp_app(
    agent: Agent[Any],
    authenticate: Authenticate,
    *,
    origins: Sequence[str] = (),
    resource_metadata: str | None = None,
    replay_seconds: float = REPLAY_SECONDS,
) -> ASGIApp:
    """An ASGI app that serves the agent's tools: `app.add_route("/mcp", mcp_app(...))`.

    Args:
        authenticate: From a bearer token to its principal, or to `None`. Sync or async.
        origins: Sites whose pages may call it, besides those on localhost.
        resource_metadata: The URL of your OAuth protected-resource document, which a 401 names.
        replay_seconds: How long a repeat of a decided call gets the stored result.
    """
    if not callable(authenticate):
        raise ConfigError("`authenticate` is a function from a token to a Principal, or to None.")
    if isinstance(origins, str):
        raise ConfigError(f"`origins` takes a list, not {origins!r}.")
    server = ToolServer(agent, _caller, replay_seconds)
    # Any Host will do, since a page that rebinds its name to this address still has no token.
    security = TransportSecuritySettings(
        validate_host=False, allowed_origins=[*_LOCAL_ORIGINS, *origins]
    )
    metadata = f', resource_metadata="{resource_metadata}"' if resource_metadata else ""
    return _Endpoint(server, authenticate, security, f'Bearer realm="mcp"{metadata}')


async def serve_stdio(
    agent: Agent[Any], principal: Principal, *, replay_seconds: float = REPLAY_SECONDS
) -> None:
    """Serve the agent's tools, as `principal`, until standard input closes."""
    # `rm -r build`, approved for one project, must not run in another.
    server = ToolServer(agent, lambda _: principal, replay_seconds, os.getcwd()).sdk
    with redirect_stdout(sys.stderr):
        await agent.available_tools(principal)  # Starts the plugins, and checks the scopes.
    async with stdio_server() as (incoming, outgoing):
        with redirect_stdout(sys.stderr):  # A tool's print() must not reach the client.
            await server.run(incoming, outgoing, server.create_initialization_options())


@dataclass(eq=False, repr=False)
class _Endpoint:
    server: ToolServer
    authenticate: Authenticate
    security: TransportSecuritySettings
    challenge: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # An empty router answers a lifespan, and closes a WebSocket.
            return await Router()(scope, receive, send)
        # A foreign origin gets its 403 whether or not it has a token.
        request = HttpRequest(scope)
        if refusal := await TransportSecurityMiddleware(self.security).validate_request(request):
            return await refusal(scope, receive, send)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        plausible = token and token.isascii()  # `compare_digest` raises on any other.
        principal = await call_maybe_async(self.authenticate, token) if plausible else None
        if not principal:
            challenge = self.challenge + (', error="invalid_token"' if token else "")
            refusal = JSONResponse(_UNAUTHORISED, 401, {"WWW-Authenticate": challenge})
            return await refusal(scope, receive, send)
        if not isinstance(principal, Principal):
            kind = type(principal).__name__
            raise ConfigError(f"`authenticate` must return a Principal or None, not a {kind}.")
        # A manager for each request holds no state, so the host app needs no lifespan for it.
        manager = StreamableHTTPSessionManager(
            self.server.sdk, stateless=True, security_settings=self.security
        )
        async with manager.run():
            await manager.handle_request({**scope, _CALLER: principal}, receive, send)


def _caller(request: Request) -> Principal:
    assert request.request
    principal: Principal = request.request.scope[_CALLER]
    return principal
