"""The app as `treadle serve` runs it: for one person, who holds a token."""

import gc
import socket
from hmac import compare_digest
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request

from treadle.agent import Agent
from treadle.types.principal import OPERATOR, Principal
from treadle.web.app import create_app
from treadle.web.guard import LOOPBACK

_HOLDER = Principal("owner", ["tools:*"], {OPERATOR: True})


def token_app(agent: Agent[Any], token: str, *, any_host: bool = False) -> Starlette:
    def authenticate(request: Request) -> Principal | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = compare_digest(given.strip().encode(), token.encode())
        return _HOLDER if matches and scheme.lower() == "bearer" else None

    return create_app(
        agent,
        authenticate=authenticate,
        can_approve=lambda user, request: True,
        can_inspect=lambda user: True,
        hosts=["*"] if any_host else LOOPBACK,
    )


async def until_stopped(app: Starlette, agent: Agent[Any], listener: socket.socket) -> None:
    class Server(uvicorn.Server):
        # Uvicorn raises its signal again once this returns, so the agent is closed here.
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            app.state.closing.set()
            await super().shutdown(sockets)
            await agent.aclose()

    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=5
    )
    config.load()
    gc.freeze()  # Otherwise a full collection walks every import, while all chats wait.
    await Server(config).serve([listener])
