"""Processes with the clean environment and the loopback guard of the peer benchmark."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "benchmarks/peers"))  # Its files import each other as scripts.

from run import ENVIRONMENT, show  # noqa: E402
from worker import allow_only_loopback  # noqa: E402

__all__ = ["allow_only_loopback", "child", "provider", "show"]


@contextmanager
def child(folder, module, *arguments, python=sys.executable):
    """A module of this package, which talks in lines, with `folder` as its home."""
    command = [python, "-m", f"benchmarks.paths.{module}", *map(str, arguments)]
    own = {"PYTHONPATH": ROOT, "HOME": folder, "SSL_CERT_FILE": Path(folder, "authority.pem")}
    environment = ENVIRONMENT | own | {"PATH": os.environ["PATH"]}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, cwd=folder, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def provider(folder):
    """The provider's plain and TLS URLs."""
    with child(folder, "provider", Path(folder, "authority.pem")) as process:
        yield process.stdout.readline().split()
