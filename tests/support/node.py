"""The npm packages that tests use as real peers, from tests/node/package.json."""

import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

FOLDER = Path(__file__).parents[1] / "node"


def node_env():
    """An environment in which the newest Node comes first."""
    newest = FOLDER.parents[1] / ".programs/bin"
    return os.environ | {"PATH": f"{newest}{os.pathsep}{os.environ['PATH']}"}


@cache
def node_modules():
    """Install the packages once, and give their folder. Scripts in tests/node can import them."""
    modules = FOLDER / "node_modules"
    modules.mkdir(exist_ok=True)
    wanted, stamp = (FOLDER / "package.json").read_text(), modules / ".installed"
    with FileLock(FOLDER / ".install.lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            npm = shutil.which("npm", path=node_env()["PATH"])
            command = [npm, "install", "--no-audit", "--no-fund", "--no-package-lock", "--silent"]
            subprocess.run(command, cwd=FOLDER, env=node_env(), check=True, timeout=170)
            stamp.write_text(wanted)
    return modules
