"""llama.cpp's own `llama-server`, on loopback. Mark a test that uses it `needs("llama-server")`."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection


@contextmanager
def llama_server(weights):
    """Serve a GGUF file, and give the base URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *("llama-server", "--model", weights, "--host", "127.0.0.1", "--port", str(port)),
        *("--jinja", "--temp", "0", "--predict", "200"),
        *("--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--no-warmup"),
    ]
    environment = {name: value for name, value in os.environ.items() if "LLAMA" not in name}
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            deadline = time.monotonic() + 300
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"llama-server did not start:\n{log.read().decode()}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def _is_ready(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
