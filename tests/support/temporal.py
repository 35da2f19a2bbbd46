"""Temporal's real development server on loopback, which a test can stop and start.

Import the `temporal` fixture, and mark the test `needs("temporal")`.
"""

import atexit
import functools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class TemporalServer:
    """Use it with `with`. Its workflows outlast a restart."""

    def __init__(self):
        self.port = free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.process = None

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="treadle-temporal-"))
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)

    def start(self):
        """Start the server unless it runs, and return once it says that it is up."""
        if self.process:
            return
        options = (
            f"server start-dev --headless --ip 127.0.0.1 --port {self.port} --db-filename state.db "
            "--sqlite-pragma journal_mode=WAL --sqlite-pragma synchronous=OFF"
        )
        log = self._folder / "log"
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [shutil.which("temporal"), *options.split()],
                cwd=self._folder,
                env=os.environ | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"},
                stdout=output,
                stderr=output,
            )
        deadline = time.monotonic() + 90
        while not any("Server:" in it and str(self.port) in it for it in _lines(log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Temporal did not start:\n{log.read_text()}")
            time.sleep(0.05)

    def stop(self):
        if process := self.process:
            self.process = None
            process.kill()
            process.wait()


def _lines(path):
    return path.read_text(errors="replace").splitlines()


@functools.cache
def _shared():
    server = TemporalServer().__enter__()
    atexit.register(server.__exit__)
    return server


@pytest.fixture
def temporal():
    """The one server of this test process. Give each test's agent a name of its own."""
    server = _shared()
    server.start()
    return server
