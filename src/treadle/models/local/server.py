"""Start llama.cpp's server in this process, once for each model."""

import asyncio
import json
import os
import secrets
import sys
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from http.client import HTTPConnection
from urllib.parse import urlsplit

from treadle.errors import ConfigError, needs_extra
from treadle.models.http.endpoint import Endpoint
from treadle.models.local.weights import DEFAULT_MODEL, find_weights

_CONTEXT_WINDOW = 8192  # Memory for all of it is taken at the start.
_REPLY_CAP = 1024  # Small models can repeat themselves until the window is full.
_DEMO_NOTICE = f"""\
Using {DEFAULT_MODEL}, a small model that runs on this machine. It makes mistakes.
For a larger model on your own Ollama or llama.cpp server, set TREADLE_MODEL to ollama:NAME \
or llamacpp:NAME."""


@dataclass(frozen=True)
class LocalServer:
    base_url: str
    api_key: str = field(repr=False)
    context_window: int
    engine: object = field(repr=False)
    """The server stops when this is dropped."""


class LocalEndpoint(Endpoint):
    """Starts the embedded server at the first request, unless the model was given an address."""

    async def address_and_key(self) -> tuple[str, str]:
        if self.target.base_url:
            return await super().address_and_key()
        server = await serve(self.target.model, self.options.get("context_window"))
        self.context_window = server.context_window
        return server.base_url, server.api_key


_servers: dict[tuple[str, int], Future[LocalServer]] = {}


async def serve(name: str = "", context_window: int | None = None) -> LocalServer:
    """The server for `PATH.gguf`, `HUB/REPO` or, with no name, the default model.

    The first caller starts it, on any thread or event loop, and it lasts as long as the process.
    """
    key = (name, context_window or _CONTEXT_WINDOW)
    mine: Future[LocalServer] = Future()
    mine.set_running_or_notify_cancel()  # So that one caller's cancel does not reach the others.
    started = _servers.setdefault(key, mine)

    def start() -> None:
        try:
            mine.set_result(_start(*key))
        except BaseException as error:
            del _servers[key]
            mine.set_exception(error)

    if started is mine:
        # A daemon, so that Ctrl-C need not wait for a download.
        threading.Thread(target=start, name="treadle-local", daemon=True).start()
    return started.result() if started.done() else await asyncio.wrap_future(started)


def _start(name: str, context_window: int) -> LocalServer:
    with needs_extra("local"):
        import xllamacpp  # type: ignore[import-untyped]

    if not name:
        print(_DEMO_NOTICE, file=sys.stderr)
    weights = find_weights(name)
    api_key = secrets.token_urlsafe(32)
    params = xllamacpp.CommonParams()
    params.model.path = str(weights)
    params.model_alias = {name or DEFAULT_MODEL}
    params.hostnames = ["127.0.0.1"]
    params.api_keys = [api_key]
    params.ui = params.endpoint_slots = params.warmup = False
    params.cors_origins = "localhost"
    params.verbosity = -1
    params.n_ctx = context_window
    params.n_predict = _REPLY_CAP
    params.cache_ram_mib = 1024
    params.sampling.temp = 0.0
    # Threads wait for each other at every token, so writing is fastest with cores to spare.
    params.cpuparams.n_threads = max(_cores() // 2, 1)
    params.cpuparams_batch.n_threads = _cores()
    try:
        # xllamacpp holds the GIL while it loads, so wait for the disk first, without it.
        with weights.open("rb") as file:
            while file.read(2**20):
                pass
        engine = xllamacpp.Server(params)
    except (OSError, RuntimeError) as error:
        raise ConfigError(
            f"llama.cpp cannot load {weights}. Check that it is a whole GGUF file of a chat model, "
            "and that it fits in memory."
        ) from error
    address = engine.listening_address
    return LocalServer(f"{address}/v1", api_key, _granted_window(address, api_key), engine)


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, 16)


def _granted_window(address: str, api_key: str) -> int:
    """The server lowers the window to what the model was trained on."""
    connection = HTTPConnection(urlsplit(address).netloc, timeout=60)
    try:
        connection.request("GET", "/props", headers={"Authorization": f"Bearer {api_key}"})
        return int(json.load(connection.getresponse())["default_generation_settings"]["n_ctx"])
    finally:
        connection.close()
