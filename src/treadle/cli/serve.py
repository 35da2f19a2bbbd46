"""`treadle serve`."""

import secrets
import socket
from typing import Annotated
from urllib.parse import quote

from cyclopts import Parameter, validators

from treadle.cli.launches import leave_other_launches
from treadle.cli.options import AgentName, AgentOptions
from treadle.errors import ConfigError, needs_extra


async def serve(
    agent: AgentName,
    /,
    *,
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    host: str = "127.0.0.1",
    token: Annotated[str | None, Parameter(env_var="TREADLE_TOKEN")] = None,
    options: AgentOptions = AgentOptions(),
) -> None:
    """Serve an agent over HTTP, with a web page.

    Args:
        port: The port to listen on. 0 picks a free one.
        host: The address to listen on. Beyond this machine, put HTTPS in front of it.
        token: Whoever has it may chat, approve and inspect. By default a new one is made.
    """
    with needs_extra("web"):
        from treadle.web.server import token_app, until_stopped

    token = secrets.token_urlsafe(24) if token is None else token
    if not (token and token.isascii() and token.isprintable() and " " not in token):
        raise ConfigError("A token is ASCII, with no spaces. Leave --token out to have one made.")
    with _listen(host, port) as listener:
        async with options.load(agent) as loaded:
            await loaded.available_tools()  # A plugin that cannot start fails now, not in a chat.
            leave_other_launches(loaded, options)
            loaded.keep_waking()
            address, port = listener.getsockname()[:2]
            local = address in ("127.0.0.1", "::1")
            name = "localhost" if address in ("0.0.0.0", "::") else host
            name = f"[{name}]" if ":" in name else name
            app = token_app(loaded, token, any_host=not local)
            print(f"http://{name}:{port}/#token={quote(token, safe='')}", flush=True)
            await until_stopped(app, loaded, listener)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host or "127.0.0.1", port), family=family, backlog=2048)
    except OSError as error:
        why = str(error.strerror or error).partition(" (while attempting")[0]
        raise ConfigError(
            f"Cannot listen on {host!r}, port {port}: {why}. Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
