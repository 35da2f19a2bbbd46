"""The default executor: bubblewrap, showing a command only what it needs."""

import os
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import cache
from glob import glob
from pathlib import Path

from treadle.plugins.kit import Private, call_maybe_async
from treadle.plugins.shell.covers import covers, private_files
from treadle.plugins.shell.executor import Command, owner_of
from treadle.plugins.shell.local import base_environment, find_bash, run_program
from treadle.runtime import Turn

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# Not all of /etc, which holds keys and passwords that the host's user may be able to read.
_SETTINGS = (
    *("alternatives", "ld.so.*", "passwd", "group", "nsswitch.conf", "hosts", "resolv.conf"),
    *("localtime", "os-release", "mime.types", "protocols", "services", "fonts", "java*"),
    *("ssl/certs", "ssl/cert.pem", "ssl/openssl.cnf", "ca-certificates"),
    *("pki/ca-trust", "pki/tls/certs", "pki/tls/cert.pem", "crypto-policies"),
)
_ISOLATED = (
    *("--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent"),
    *("--proc", "/proc", "--dev", "/dev"),
)


class Bubblewrap:
    """Each command has a sandbox of its own. A session's running commands share a loopback."""

    sandboxed = True

    def __init__(
        self,
        workspace: Path,
        env: Mapping[str, str],
        readable: Sequence[Path],
        network: bool,
        private: Private,
    ) -> None:
        self.workspace = workspace
        self._private = private
        self._secrets: list[Path] | None = None
        self._network = network
        self._loopbacks: dict[object, _Loopback] = {}
        self._bash = os.path.realpath(find_bash())
        self._env = base_environment() | {"HOME": "/tmp", "TMPDIR": "/tmp"}
        self._env["PATH"] = f"{Path(sys.executable).parent}:{self._env['PATH']}"
        self._env |= env
        self._bwrap = _program("bwrap")
        shown, self._protected = _places(workspace, [*_python(), Path(self._bash), *readable])
        self._options = [
            *("--tmpfs", "/tmp"),
            *(word for it in shown for word in ("--ro-bind-try", str(it.resolve()), str(it))),
            *("--bind", str(workspace), str(workspace)),
            *(word for it in self._protected for word in ("--ro-bind-try", str(it), str(it))),
            *_ISOLATED,
            *("--remount-ro", "/", "--chdir", str(workspace)),
        ]

    async def run(self, command: Command, write: Callable[[bytes], None]) -> int:
        if self._secrets is None:  # Once: the .env that a command makes is its own to read.
            self._secrets = await call_maybe_async(private_files, self.workspace, self._private)
        store = Turn.of(command.context).store.files
        masks = covers(self.workspace, store, self._secrets, self._protected)
        async with self._loopback(command) as enter:
            shared = ["--share-net"] if enter or self._network else []
            sandbox = [*enter, self._bwrap, *self._options, *masks, *shared]
            program = [*sandbox, self._bash, "-c", "--", command.text]
            return await run_program(program, self.workspace, self._env, write)

    @asynccontextmanager
    async def _loopback(self, command: Command) -> AsyncIterator[Sequence[str]]:
        """The words that put a program on the network of its session's jobs, if there is one."""
        key = owner_of(command.context)
        if command.background and not self._network and key not in self._loopbacks:
            self._loopbacks.setdefault(key, await call_maybe_async(_Loopback, self._bwrap))
        if not (loopback := self._loopbacks.get(key)):
            yield ()
            return
        loopback.users += 1
        try:
            yield loopback.enter
        finally:
            loopback.users -= 1
            if not loopback.users:
                del self._loopbacks[key]


class _Loopback:
    """A network with nothing but 127.0.0.1, which lasts as long as this object."""

    def __init__(self, bwrap: str) -> None:
        self.users = 0
        self.enter: Sequence[str] = ()
        """Empty where the system does not allow it. Each command then has its own network."""
        self._handles: list[int] = []
        maker = [bwrap, "--unshare-user", "--unshare-net", "--dev-bind", "/", "/"]
        with subprocess.Popen(
            [*maker, "/bin/sh", "-c", "echo $$; read _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process:
            assert process.stdout
            if not (pid := process.stdout.readline()):
                return
            enter = [_program("nsenter"), "--preserve-credentials"]
            for kind in ("user", "net"):
                self._handles.append(os.open(f"/proc/{int(pid)}/ns/{kind}", os.O_RDONLY))
                enter.append(f"--{kind}=/proc/{os.getpid()}/fd/{self._handles[-1]}")
        if not _trial(*enter, bwrap):
            self.enter = enter

    def __del__(self) -> None:
        for handle in self._handles:
            os.close(handle)


def why_no_sandbox() -> str:
    """Why bubblewrap cannot be used here, or nothing."""
    bwrap = _program("bwrap")
    return _trial_once(bwrap) if bwrap else "bubblewrap (bwrap) is not installed"


def _trial(*bwrap: str) -> str:
    program = [*bwrap, "--ro-bind", "/", "/", *_ISOLATED, "/bin/sh", "-c", ":"]
    try:
        done = subprocess.run(program, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    said = done.stderr.decode(errors="replace").strip()
    return f"bubblewrap fails: {said}" if done.returncode else ""


_trial_once = cache(_trial)


def _program(name: str) -> str:
    """The system's own comes first, since PATH may lead into the workspace."""
    found = shutil.which(name, path=os.defpath) or shutil.which(name)
    return os.path.abspath(found) if found else ""


def _python() -> Iterator[Path]:
    """The Python that runs this program, with its packages."""
    executable = Path(sys.executable)
    base = executable.parent / executable.readlink() if executable.is_symlink() else executable
    for prefix in sorted({Path(sys.prefix), Path(sys.base_prefix), base.parent.parent}):
        yield from (prefix / part for part in ("bin", "lib", "lib64", "pyvenv.cfg"))


def _places(workspace: Path, readable: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """What is read-only outside the workspace, and inside it.

    Decided once, before any command has had the chance to plant a link.
    """
    shown: list[Path] = []
    protected = {workspace / ".git"}  # Git runs what its hooks and settings name, unsandboxed.
    settings = [path for pattern in _SETTINGS for path in glob(f"/etc/{pattern}")]
    for path in (*map(Path, (*_SYSTEM, *settings)), *sorted(readable)):
        real = path.resolve()
        if inside := [each for each in (path, real) if workspace in each.parents]:
            # From the top, or a command could swap a folder on the way to it for a link.
            protected.add(workspace / inside[0].relative_to(workspace).parts[0])
        elif real.exists() and not any(map(path.is_relative_to, shown)):
            shown.append(path)
    return shown, [path for path in sorted(protected) if path.exists() and not path.is_symlink()]
