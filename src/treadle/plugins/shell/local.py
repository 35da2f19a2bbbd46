"""Running programs on this machine, each under a reaper."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from treadle.errors import ConfigError, ToolError
from treadle.plugins.kit import supervised, uninterrupted
from treadle.plugins.workspace import Command, Workspace

_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR", "VIRTUAL_ENV")
_PLAIN_OUTPUT = {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "PYTHONUNBUFFERED": "1"}
_CHUNK = 1 << 16


class Local:
    """No sandbox: a command can do all that this process's user can."""

    sandboxed = False

    def __init__(self, workspace: Workspace, env: Mapping[str, str]) -> None:
        self._bash = find_bash()
        self._workspace = workspace
        self._env = base_environment() | dict(env)

    async def run(self, command: Command, write: Callable[[bytes], None]) -> int:
        program = [self._bash, "-c", "--", command.text]
        folder = self._workspace.path_of(command.workspace)
        return await run_program(program, folder, self._env, write)


def find_bash() -> str:
    if os.name != "posix" or not (bash := shutil.which("bash")):
        raise ConfigError("Shell needs bash, on Linux or macOS. Install it, or give an executor.")
    return os.path.abspath(bash)


def base_environment() -> dict[str, str]:
    """What programs need of the host's environment. None of it is secret."""
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return {"PATH": os.defpath} | inherited | _PLAIN_OUTPUT


async def run_program(
    program: Sequence[str],
    folder: Path,
    env: Mapping[str, str],
    write: Callable[[bytes], None],
    started: Callable[[int], object] = id,
) -> int:
    """However this ends, all that the program started has ended first.

    `started` is told the id of the process that all the others descend from.
    """
    # Not asyncio's subprocesses: they kill the reaper when they close, before it has cleaned up.
    loop = asyncio.get_running_loop()
    lifeline, theirs = socket.socketpair()
    with lifeline:
        with theirs:
            reaper = _start_reaper(program, folder, env, theirs)
        assert reaper.stdout
        started(reaper.pid)
        pipe = reaper.stdout.fileno()

        def read() -> bool:
            with suppress(BlockingIOError):
                if data := os.read(pipe, _CHUNK):
                    write(data)
                    return True
                loop.remove_reader(pipe)
            return False

        with reaper:
            lifeline.setblocking(False)
            if sys.platform != "win32":  # For type checkers: `find_bash` has refused Windows.
                os.set_blocking(pipe, False)
            loop.add_reader(pipe, read)
            try:
                await loop.sock_recv(lifeline, 1)  # It says nothing, and closes as it exits.
            except asyncio.CancelledError:
                with suppress(OSError):  # It has just exited.
                    lifeline.shutdown(socket.SHUT_WR)
                await uninterrupted(loop.sock_recv(lifeline, 1))
                raise
            finally:
                lifeline.close()
                loop.remove_reader(pipe)
                for _ in range(16):  # A pipe holds at most 1 MB. Whoever still writes is not ours.
                    if not read():
                        break
        return reaper.returncode


def _start_reaper(
    program: Sequence[str], folder: Path, env: Mapping[str, str], lifeline: socket.socket
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            supervised(program, lifeline.fileno()),
            pass_fds=[lifeline.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=env,
            start_new_session=True,  # So that what kills the host's process group spares it.
        )
    except OSError as error:
        raise ToolError(f"The command could not be started: {error}") from error
