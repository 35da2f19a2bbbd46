"""Serve the support desk on this machine, and print how to sign in."""

import argparse
import asyncio
import socket
from contextlib import suppress
from pathlib import Path

import uvicorn

from .desk import create_desk
from .stand_in import unless_configured


async def serve(port: int, folder: Path) -> None:
    stand_in = unless_configured()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    app = create_desk(folder, stand_in)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            await app.state.agent.aclose()

    with socket.create_server(("127.0.0.1", port)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        if stand_in:
            print("No API key is set, so a stand-in that knows six phrases plays the model.")
        for user, token in app.state.database.issue_tokens().items():
            print(f"{user:8}{url}/login?token={token}")
        print(f"MCP     {url}/mcp, with one of those tokens as the bearer token")
        print(f"Audit   {url}/audit, as the manager", flush=True)
        await Server(uvicorn.Config(app, log_level="warning")).serve([listener])


parser = argparse.ArgumentParser(prog="examples/support_desk/run", description=__doc__)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--data", type=Path, default=Path(__file__).parent / "data")
options = parser.parse_args()
try:
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(options.port, options.data))
except OSError as error:
    parser.exit(1, f"Cannot start: {error}. Try another --port or --data.\n")
