"""`treadle worker`."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack

from treadle.cli.app import FAILED
from treadle.cli.launches import leave_other_launches
from treadle.cli.options import AgentName, AgentOptions
from treadle.cli.stderr import note
from treadle.errors import ConfigError


async def worker(
    agent: AgentName,
    /,
    *,
    concurrency: int = 100,
    grace: float = 25,
    port: int | None = None,
    host: str = "127.0.0.1",
    options: AgentOptions = AgentOptions(),
) -> None:
    """Run an agent's turns that are due or have crashed or, with Temporal, all of them.

    Args:
        concurrency: The most turns that run at once.
        grace: Seconds that running steps get to end, after SIGTERM or Ctrl-C.
        port: Serve /healthz and /readyz on this port.
        host: The address to serve them on.
    """
    from treadle.workers import Worker, serve_probes

    if not 0 <= grace <= threading.TIMEOUT_MAX:
        raise ConfigError(f"--grace is a number of seconds, 0 or more, not {grace}.")
    async with AsyncExitStack() as stack:
        loaded = await stack.enter_async_context(options.load(agent))
        leave_other_launches(loaded, options)
        running = Worker(loaded, concurrency=concurrency)
        if port is not None:
            port = await stack.enter_async_context(serve_probes(running, port, host))
            note(f"Probes: http://{f'[{host}]' if ':' in host else host}:{port}/readyz")

        async def announce() -> None:
            await running.started.wait()
            through = f" on {loaded.dispatcher}," if loaded.dispatcher else ""
            note(f"Working for {loaded.name!r}{through} in {loaded.open_store}.")

        stack.callback(asyncio.create_task(announce()).cancel)
        _on_signals(running.drain, grace)
        await running.run()


def _on_signals(drain: Callable[[], None], grace: float) -> None:
    """The first signal drains the worker. The second, or the end of the grace, ends it."""
    loop = asyncio.get_running_loop()
    deadline = threading.Timer(grace, _die)
    deadline.daemon = True

    def stop(*_: object) -> None:
        if deadline.ident:
            _die()
        deadline.start()
        loop.call_soon_threadsafe(note, f"Stopping. Running steps have {grace:g} s to end.")
        loop.call_soon_threadsafe(drain)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


def _die() -> None:
    """Exit as in a crash. Unwinding would cancel the turns, which are then not resumed."""
    try:
        os.write(2, b"Stopped before every step had ended. Other workers take those turns over.\n")
    finally:
        os._exit(FAILED)
