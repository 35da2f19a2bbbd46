"""PostgreSQL, Temporal and Treadle's commands as real processes on loopback."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from tests.support.postgres import Postgres
from tests.support.temporal import TemporalServer, free_port


class Command:
    """`treadle ARGUMENTS --port N`, with its output in a file."""

    def __init__(self, arguments, folder, environment, cwd=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = Path(folder, f"{arguments[0]}-{port}.log")
        with self.log.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "treadle", *map(str, arguments), "--port", str(port)],
                cwd=cwd,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.pid = self.process.pid

    async def probe(self, path):
        """The status and the body, or `None` if nothing answers."""
        with suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", self.url + path) as response:
                return response.status, await response.json()

    async def ready(self):
        deadline = time.monotonic() + 90
        while await self.probe("/readyz") != (200, {"status": "ready"}):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"A process did not become ready:\n{self.log.read_text()}")
            await asyncio.sleep(0.1)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


class Cluster:
    """Leaving its `with` block ends all that it started, and removes their data."""

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(TemporaryDirectory(prefix="treadle-cluster-")))
            self.postgres = stack.enter_context(Postgres())
            self.temporal = stack.enter_context(TemporalServer())
            self.store = self.postgres.database()
            self.environment = {"TREADLE_TEMPORAL": self.temporal.address}
            self.commands = []
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    async def start(self, *arguments, cwd=None):
        """Run a command on the cluster's store and workers, and return once it is ready."""
        command = Command([*arguments, "--store", self.store], self.folder, self.environment, cwd)
        self._stack.callback(command.kill)
        self.commands.append(command)
        return await command.ready()

    async def workers(self, count, agent, cwd=None):
        return await asyncio.gather(*(self.start("worker", agent, cwd=cwd) for _ in range(count)))
