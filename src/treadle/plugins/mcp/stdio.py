"""A server that is a child process.

Unlike the SDK's transport, this bounds a message's size, can say why the server stopped, and runs
it under a reaper, so that neither it nor its children outlive the host.
"""

import asyncio
import errno
import json
import logging
import math
import os
import re
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, cast

import anyio
from anyio.streams.memory import MemoryObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage
from mcp_types import PARSE_ERROR, ErrorData, JSONRPCError, jsonrpc_message_adapter

from treadle.plugins.kit import supervised, uninterrupted
from treadle.plugins.mcp.config import Server

logger = logging.getLogger("treadle")
_GRACE_SECONDS, _ENDING_SECONDS = 1, 15
_DRAIN_SECONDS = 0.2
_KEPT_STDERR = 16_000
_SHOWN_STDERR = 1000
_MESSAGE = re.compile(r'\{\s*"(?:jsonrpc|id|result|error)"')


@asynccontextmanager
async def stdio_transport(
    server: Server, limit: int, on_end: Callable[[str], None]
) -> AsyncIterator[Any]:
    env = get_default_environment() | server.env
    program = _program(server, env)
    inbox, messages = anyio.create_memory_object_stream[SessionMessage](math.inf)
    with inbox, messages:
        _, child = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Child(server, inbox, limit, on_end),
            *program,
            env=env,
            cwd=server.cwd,
            start_new_session=True,  # Ctrl-C is the host's to handle.
        )
        try:
            yield messages, child
        finally:
            await child.stop()


def _program(server: Server, env: dict[str, str]) -> list[str]:
    command = server.command
    if os.path.dirname(command):
        command = os.path.join(server.cwd, command)
    if not (found := shutil.which(command, path=env.get("PATH"))):  # On Windows, npx is npx.cmd.
        raise FileNotFoundError(errno.ENOENT, "No such program", server.command)
    program = [os.path.abspath(found), *server.args]
    return supervised(program) if os.name == "posix" else program


class _Child(asyncio.SubprocessProtocol):
    """Also the stream that the SDK writes to."""

    def __init__(
        self,
        server: Server,
        inbox: MemoryObjectSendStream[SessionMessage],
        limit: int,
        on_end: Callable[[str], None],
    ) -> None:
        self._server, self._inbox, self._limit, self._on_end = server, inbox, limit, on_end
        self._line = bytearray()
        self._stderr = b""
        self._ended = False
        self._loop = asyncio.get_running_loop()
        self._exited = self._loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))

    async def __aenter__(self) -> "_Child":
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def send(self, item: SessionMessage) -> None:
        if not self._stdin.is_closing():  # If it is, the end of the inbox tells the sender.
            text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
            self._stdin.write(text.encode() + b"\n")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._stderr = (self._stderr + data)[-_KEPT_STDERR:]
            return
        for place, piece in enumerate(data.split(b"\n")):
            if self._ended:
                return
            if place:
                self._deliver(self._line.decode("utf-8-sig", "replace"))
                self._line.clear()
            self._line += piece
            if len(self._line) > self._limit:
                self._end(f"it sent a message of over {self._limit:,} bytes")

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != 2:
            self._loop.call_later(_DRAIN_SECONDS, self._end)

    def process_exited(self) -> None:
        self._exited.set_result(None)
        self._stdin.close()
        self._loop.call_later(_DRAIN_SECONDS, self._end)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    async def stop(self) -> None:
        """Close its input, and then have its reaper stop it."""
        self._end("the connection was closed")
        self._stdin.close()
        try:
            await asyncio.wait([self._exited], timeout=_GRACE_SECONDS)
        finally:
            if not self._exited.done():
                with suppress(ProcessLookupError):
                    self._process.terminate()
                # Closing the transport kills the reaper, which must have done its work by then.
                await uninterrupted(asyncio.wait([self._exited], timeout=_ENDING_SECONDS))
            self._process.close()

    def _deliver(self, line: str) -> None:
        data = None
        # Text that was printed with no line end stands in front of the next answer.
        start = 0 if line.startswith("{") or not (found := _MESSAGE.search(line)) else found.start()
        try:
            data = json.loads(line[start:])  # Pydantic's parser refuses half of a surrogate pair.
            if start and "method" in data:
                return  # The server has logged what it was sent.
            message = jsonrpc_message_adapter.validate_python(data, by_name=False)
        except (ValueError, RecursionError):
            if type(data) is not dict or "method" in data or type(data.get("id")) is not int:
                logger.debug("%r printed a line that is not JSON-RPC", self._server)
                return
            error = ErrorData(code=PARSE_ERROR, message="its answer is malformed")
            message = JSONRPCError(jsonrpc="2.0", id=data["id"], error=error)
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            self._inbox.send_nowait(SessionMessage(message))

    def _end(self, why: str = "") -> None:
        if self._ended:
            return
        self._ended = True
        self._line.clear()
        self._inbox.close()
        if not why:
            code = self._process.get_returncode()
            why = "it closed its pipes" if code is None else f"it exited with code {code}"
            if said := self._server.scrub(self._stderr.decode(errors="replace")).strip():
                why += f"\nIts last output: {said[-_SHOWN_STDERR:]}"
        self._on_end(why)
