"""The default executor: bubblewrap, showing a command only what it needs."""

import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from weakref import WeakValueDictionary

from treadle.errors import OutcomeUnknown
from treadle.plugins.kit import call_maybe_async, uninterrupted
from treadle.plugins.shell.hidden_mounts import mount_options, shown
from treadle.plugins.shell.jobs import owner_of
from treadle.plugins.shell.limits import DiskUse, Limits
from treadle.plugins.shell.local import base_environment, find_bash, run_program
from treadle.plugins.shell.working_copy import WorkingCopy
from treadle.plugins.workspace import Command, Gate, Workspace, system_program

_ISOLATED = (
    *("--unshare-all", "--cap-drop", "ALL", "--new-session", "--die-with-parent"),
    *("--proc", "/proc", "--dev", "/dev"),
)
_TICK_SECONDS = 0.25


class Bubblewrap:
    """Each command has a sandbox of its own. A session's running commands share a loopback.

    No sandbox holds the user's folder. In its place is a copy, or the caller's own workspace.
    """

    sandboxed = True

    def __init__(
        self,
        workspaces: Sequence[Workspace],
        env: Mapping[str, str],
        readable: Sequence[Path],
        network: bool,
        limits: Limits,
    ) -> None:
        """Commands start in the first of the `workspaces`."""
        self.guard_imports = True
        self._workspaces, self._kept = workspaces, readable
        self._folders = [it.folder for it in workspaces]
        self._network, self._limits = network, limits
        self._loopbacks: WeakValueDictionary[object, _Loopback] = WeakValueDictionary()
        self._bash = os.path.realpath(find_bash())
        self._env = base_environment() | {"HOME": "/tmp", "TMPDIR": "/tmp"}
        self._env["PATH"] = f"{Path(sys.executable).parent}:{self._env['PATH']}"
        self._env |= env
        self._bwrap = system_program("bwrap")
        self._shown = shown(self._folders, [Path(self._bash), *readable])
        self._copies: list[WorkingCopy] = []
        self._making = threading.Lock()
        self._disk_use = lru_cache(1024)(lambda folder: DiskUse(folder, limits.disk))

    async def run(self, command: Command, write: Callable[[bytes], None]) -> int:
        if command.workspace:
            own = self._workspaces[0].path_of(command.workspace)
            return await self._run_in([own], command, write)
        copies, token = await call_maybe_async(self._working_copies), object()
        try:
            for copy in copies:
                await uninterrupted(call_maybe_async(copy.begin, token))
            code = await self._run_in([it.path for it in copies], command, write, copies)
        finally:
            try:
                await uninterrupted(call_maybe_async(self._bring_back, copies))
            finally:
                held = copies[0].end(token)
                for copy in copies[1:]:
                    held |= {str(copy.folder / at): why for at, why in copy.end(token).items()}
                if held:
                    write(_held_back(held).encode(errors="replace"))
        if held:
            raise OutcomeUnknown(f"Its exit code was {code}. Its other changes were kept.")
        return code

    async def settle(self) -> None:
        """Bring back what the running jobs have written so far."""
        await call_maybe_async(self._bring_back, self._copies)

    async def close(self) -> None:
        """Remove the copies, unless another agent's command is using them."""
        if all(it.is_idle for it in self._copies):
            copies, self._copies = self._copies, []
            for copy in copies:
                await call_maybe_async(copy.remove)

    def _working_copies(self) -> list[WorkingCopy]:
        with self._making:
            usable = [it for it in self._copies if it.pid == os.getpid() and it.path.exists()]
            if len(usable) < len(self._workspaces):
                self._copies = [
                    WorkingCopy(it, partial(self._gate, it), self._folders)
                    for it in self._workspaces
                ]
            return self._copies

    def _gate(self, workspace: Workspace, copy: Path) -> Gate:
        return workspace.gate(copy=copy, kept=self._kept, guard_imports=self.guard_imports)

    def _bring_back(self, copies: Sequence[WorkingCopy]) -> None:
        for copy in copies:
            if self._disk_use(copy.path).is_over(idle=True):
                copy.report({".": "The workspace is over its limit of disk space."})
            else:
                copy.sync(back=True)

    async def _run_in(
        self,
        paths: Sequence[Path],
        command: Command,
        write: Callable[[bytes], None],
        copies: Sequence[WorkingCopy] = (),
    ) -> int:
        def is_over(idle: bool) -> bool:
            return any(self._disk_use(path).is_over(idle=idle) for path in paths)

        full = await call_maybe_async(is_over, True)  # Then it can only delete.
        pids: list[int] = []

        def passed_limit() -> str:
            if not full and is_over(running.done()):
                return f"It filled the workspace past {self._limits.disk:,} bytes"
            if running.done():
                return ""
            # Only a job's changes come back early: a command's may be half made.
            for copy in copies:
                copy.sync(back=command.background)
            return self._limits.passed_by(pids[0]) if pids else ""

        loopback = await self._loopback(command)
        enter = loopback.enter if loopback else ()
        shared = ["--share-net"] if enter or self._network else []
        options = self._options(paths, copies)
        bash = [self._bash, "-c", self._limits.script(full=full), self._bash, command.text]
        program = [*enter, self._bwrap, *options, *shared, *bash]
        running = asyncio.create_task(run_program(program, paths[0], self._env, write, pids.append))
        try:
            while True:
                ended, _ = await asyncio.wait([running], timeout=_TICK_SECONDS)
                if why := await call_maybe_async(passed_limit):
                    raise OutcomeUnknown(f"{why}. That is the limit, so it was stopped.")
                if ended:
                    return running.result()
        finally:
            running.cancel()
            await uninterrupted(asyncio.wait([running]))

    def _options(self, paths: Sequence[Path], copies: Sequence[WorkingCopy]) -> list[str]:
        places = self._folders  # So that absolute paths, as in a virtualenv, still hold.
        before, after = mount_options(self._shown, places)
        for path, place in zip(paths, places, strict=True):
            before += ["--bind", str(path), str(place)]
        for copy in copies:
            before += ["--ro-bind", f"{copy.path}/.git", f"{copy.folder}/.git"] * copy.has_git
        size = ["--size", str(self._limits.memory)] if _takes_sizes(self._bwrap) else []
        return [
            *(*size, "--tmpfs", "/tmp", *before),
            *(*_ISOLATED, *size, "--tmpfs", "/dev/shm", *after),
            *("--remount-ro", "/dev", "--remount-ro", "/", "--chdir", str(places[0])),
        ]

    async def _loopback(self, command: Command) -> "_Loopback | None":
        """The network of its session's jobs, which lasts as long as a command holds it."""
        key = owner_of(command.context)
        if (known := self._loopbacks.get(key)) or self._network or not command.background:
            return known
        made: _Loopback = await call_maybe_async(_Loopback, self._bwrap)
        return self._loopbacks.setdefault(key, made)


class _Loopback:
    """A network with nothing but 127.0.0.1, which lasts as long as this object."""

    def __init__(self, bwrap: str) -> None:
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
            enter = [system_program("nsenter"), "--preserve-credentials"]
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
    bwrap = system_program("bwrap")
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


@cache
def _takes_sizes(bwrap: str) -> bool:
    """Bubblewrap can bound a folder in memory since its version 0.7."""
    return b"--size" in subprocess.run([bwrap, "--help"], capture_output=True).stdout


def _held_back(held: dict[str, str]) -> str:
    reasons: dict[str, list[str]] = {}
    for place, why in held.items():
        reasons.setdefault(why, []).append(place)
    lines = ["\n[These changes did not reach the user's folder.]"]
    for why, places in reasons.items():
        more = f" and {len(places) - 5:,} more" if places[5:] else ""
        lines.append(f"{', '.join(places[:5])}{more}: {why}")
    return "\n".join(lines)
