"""The `Shell` plugin and its two tools."""

import logging
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any, Literal

from treadle.errors import ConfigError, OutcomeUnknown, ToolError
from treadle.plugins.kit import PRIVATE, importable_in
from treadle.plugins.shell.allow import AllowRules
from treadle.plugins.shell.jobs import Job, Jobs
from treadle.plugins.shell.limits import Limits
from treadle.plugins.shell.local import Local
from treadle.plugins.shell.sandbox import Bubblewrap, why_no_sandbox
from treadle.plugins.workspace import Command, Executor, Workspace, as_workspace
from treadle.runtime import Host, Turn
from treadle.tools import Context, tool

logger = logging.getLogger("treadle")
_MAX_BYTES = 100_000  # Linux takes no argument over 128 KB.
_KILLED = (128 + 9, 128 + 15)  # As bash reports SIGKILL and SIGTERM.
_JOB_NAME = re.compile(r"\w[\w .:/-]{0,63}")


class Shell:
    """Gives the model `bash` and `background_bash`.

    Args:
        workspace: The folder that commands start in, or a `Workspace`.
        shared: Let different principals use the folder. Otherwise it is the first one's.
        approval: Ask before each command, also in a sandbox. Without one, that is always so.
        allow: Commands that need no approval: `git status`, or `pytest *` with any arguments.
        sandbox: Whether to use bubblewrap. By default it is used wherever it works.
        network: Let sandboxed commands use the host's network.
        readable: Further files and folders that sandboxed commands can read, such as toolchains.
        writable: Further folders that they can change, under the same rules as the workspace.
        private: Files that the sandbox hides, as in .gitignore. By default .env files and keys.
        env: Environment variables for commands. They inherit only a few harmless ones.
        timeout: Seconds that a command gets, unless the model asks for another time.
        max_timeout: The most seconds that the model can ask for.
        job_timeout: Seconds after which a background job is stopped.
        memory: The most bytes of memory that a sandboxed command may use.
        processes: The most processes and threads that it may have at once.
        executor: Runs the commands, in place of this machine.
    """

    def __init__(
        self,
        workspace: str | os.PathLike[str] | Workspace,
        *,
        shared: bool = False,
        approval: bool = False,
        allow: Sequence[str] = (),
        sandbox: bool | None = None,
        network: bool = False,
        readable: Sequence[str | os.PathLike[str]] = (),
        writable: Sequence[str | os.PathLike[str]] = (),
        private: Sequence[str] = PRIVATE,
        env: Mapping[str, str] | None = None,
        timeout: float = 120,
        max_timeout: float = 600,
        job_timeout: float = 4 * 3600,
        memory: int = 8_000_000_000,
        processes: int = 2048,
        executor: Executor | None = None,
    ) -> None:
        for name, many in {"allow": allow, "readable": readable, "writable": writable}.items():
            if isinstance(many, str | os.PathLike):
                raise ConfigError(f"Shell: `{name}` takes a list, not {many!r}.")
        times = {"timeout": timeout, "max_timeout": max_timeout, "job_timeout": job_timeout}
        for name, seconds in times.items():
            if not (isinstance(seconds, int | float) and seconds > 0):
                raise ConfigError(f"Shell: {name} must be a positive number, not {seconds!r}.")
        for name, most in {"memory": memory, "processes": processes}.items():
            if not (isinstance(most, int) and most > 0):
                raise ConfigError(f"Shell: {name} must be a positive whole number, not {most!r}.")
        self.workspace = as_workspace("Shell", workspace, private, shared=shared, executor=executor)
        executor = self.workspace.executor
        for name, flag in {"approval": approval, "sandbox": sandbox, "network": network}.items():
            if not isinstance(flag, bool | None):
                raise ConfigError(f"Shell: {name} must be True or False, not {flag!r}.")
        if executor and (sandbox is not None or network or readable or env or private != PRIVATE):
            raise ConfigError(
                "Shell: set sandbox, network, readable, private and env on your executor."
            )
        paths = [Path(os.path.abspath(os.path.expanduser(path))) for path in readable]
        if missing := [str(path) for path in paths if not path.exists()]:
            raise ConfigError(f"Shell: `readable` names what does not exist: {', '.join(missing)}.")
        self._workspaces = _with_writable(self.workspace, writable)
        variables = {name: str(value) for name, value in (env or {}).items()}
        if not executor and _has_sandbox(sandbox):
            limits = Limits(memory, processes, self.workspace.disk)
            executor = Bubblewrap(self._workspaces, variables, paths, network, limits)
        self.executor: Executor = executor or Local(self.workspace, variables)
        self._allowed = AllowRules(allow)
        self._approval = approval
        self._network = network
        self._timeout, self._max_timeout = timeout, max(timeout, max_timeout)
        self._job_timeout = job_timeout

    def setup(self, host: Host) -> None:
        tools = _Tools(self)
        self.workspace.setup(host)
        needs_approval = self._approval or not self._is_contained()
        asks = needs_approval and not self._allowed.everything
        backstop = self._max_timeout + 30  # A command's own time-out can say what happened.
        timed = partial(tool, timeout=backstop)
        bash = timed(tools.bash, target="bash", approval=asks and self._is_unlisted)
        bash.description += f" It gets {self._timeout:g} s by default."
        if isinstance(self.executor, Bubblewrap):
            self.executor.guard_imports = not needs_approval
            host.on_dispose(self.executor.close)
            more = "".join(f" or {it.folder}" for it in self._workspaces[1:])
            bash.description += (
                f" It runs in a sandbox: only the workspace{more} is writable, the user's secrets "
                "are left out, and /tmp is new for each command."
                + ("" if self.workspace.per else " .git is read-only.")
                + ("" if self._network else " There is no internet.")
            )
        host.tool(bash)
        approval = asks and self._starts_unlisted
        host.tool(timed(tools.background_bash, target="background_bash", approval=approval))
        host.around_turn(tools.end_unreachable_jobs)
        host.on_dispose(tools.jobs.close)

    def _is_contained(self) -> bool:
        executor = self.executor
        is_shared = isinstance(executor, Bubblewrap) and not self.workspace.per
        folders = [
            path for it in self._workspaces if is_shared for path in importable_in(it.folder)
        ]
        if folders:
            logger.warning(
                "Commands need approval, since they could leave code in %s, from which this "
                "program imports. Give Shell a workspace that holds no folder of sys.path.",
                folders[0],
            )
            return False
        return executor.sandboxed

    async def _is_unlisted(self, command: str) -> bool:
        return not self._allowed.cover(command)

    async def _starts_unlisted(self, action: str, command: str) -> bool:
        return action == "start" and not self._allowed.cover(command)


class _Tools:
    """One agent's tools and jobs."""

    def __init__(self, shell: Shell) -> None:
        self.jobs = Jobs()
        self._shell = shell

    async def bash(self, command: str, context: Context, timeout: float | None = None) -> str:
        """Run a command in a new bash, in the workspace, with no input.

        Whatever it leaves running ends with it, so start servers with background_bash.

        Args:
            command: The command, or a script.
            timeout: Seconds after which it is stopped.
        """
        shell = self._shell
        if timeout is not None and not timeout > 0:
            raise ToolError("The timeout must be a positive number of seconds.")
        seconds = min(timeout or shell._timeout, shell._max_timeout)
        job = Job(shell.executor, await self._command(command, context), seconds)
        await job.wait()
        report = f"{job.status}\n{job.output.text()}".rstrip()
        if job.refused:
            raise ToolError(report)
        if job.code is None or job.code < 0 or job.code in _KILLED:
            raise OutcomeUnknown(report)
        return report

    async def background_bash(
        self,
        action: Literal["start", "status", "logs", "stop"],
        context: Context,
        name: str = "",
        command: str = "",
        wait: float | None = None,
        until: str = "",
        lines: int = 100,
    ) -> str:
        """Start, watch and stop named commands that keep running, such as servers.

        Args:
            action: What to do. `status` with no name lists all your jobs.
            name: The job's name.
            command: For `start`. Keep it in the foreground: no `&`, no daemon.
            wait: Seconds to wait, at most, for the job to end or to print `until`.
            until: Text to wait for in its output.
            lines: How many of its last lines to show.
        """
        shell = self._shell
        if action == "status" and not name:
            listed = [f"{name}: {job.status}" for name, job in self.jobs.of(context).items()]
            return "\n".join(listed) or "There are no jobs."
        if action == "start":
            if not _JOB_NAME.fullmatch(name):
                raise ToolError("Give the job a name of 1 to 64 letters, digits, - and _.")
            started = await self._command(command, context, background=True)
            job = self.jobs.start(name, shell.executor, started, shell._job_timeout)
        else:
            job = self.jobs.find(context, name)
        if wait is None:  # A moment, so that a command which fails at once is seen to.
            wait = 30 if until else 0.5 if action == "start" else 0
        if action == "stop":
            await job.stop()
        await job.watch(min(wait, shell._max_timeout), lambda: bool(until) and until in job.output)
        if isinstance(shell.executor, Bubblewrap):  # The model may look at its files next.
            await shell.executor.settle()
        if action == "status":
            return f"{name}: {job.status}"
        printed, lines = job.output.text().rstrip().split("\n"), max(lines, 1)
        gap = ["[Earlier lines left out.]"] if len(printed) > lines else []
        return "\n".join((f"{name}: {job.status}", *gap, *printed[-lines:])).rstrip()

    async def _command(self, text: str, context: Context, background: bool = False) -> Command:
        if not text.strip():
            raise ToolError("The command is empty.")
        if re.search("[\0\ud800-\udfff]", text):
            raise ToolError(r"A command cannot hold NUL or half a character. Use printf '\0'.")
        if len(text.encode()) > _MAX_BYTES:
            raise ToolError(f"A command is at most {_MAX_BYTES:,} bytes. Write it to a file.")
        for further in self._shell._workspaces[1:]:
            await further.enter(context)  # It may be another principal's.
        return Command(text, context, background, await self._shell.workspace.enter(context))

    async def end_unreachable_jobs(self, turn: Turn, run: Callable[[], Awaitable[None]]) -> None:
        """A run with no session, or a sub-agent's, has no later turn that could stop its jobs."""
        try:
            await run()
        finally:
            if (turn.caller.parent or not turn.caller.can_wait) and not turn.progress.paused:
                await self.jobs.close(turn.context())


def _with_writable(first: Workspace, writable: Sequence[str | os.PathLike[str]]) -> list[Workspace]:
    rules: Any = {"shared": first.shared, "disk": first.disk}
    found = [
        first,
        *(as_workspace("Shell", it, first.private.patterns, **rules) for it in writable),
    ]
    overlap = any(one.folder.is_relative_to(other.folder) for one, other in permutations(found, 2))
    if overlap or (writable and (first.per or first.executor)):
        raise ConfigError(
            "Shell: `writable` takes folders apart from each other and from the workspace, "
            "which must have no `per` and no executor."
        )
    return found


def _has_sandbox(wanted: bool | None) -> bool:
    if wanted is False or not (problem := why_no_sandbox()):
        return wanted is not False
    if wanted:
        raise ConfigError(f"Shell has no sandbox: {problem}. Mend that, or leave `sandbox` unset.")
    logger.warning("No sandbox, so commands need approval: %s", problem)
    return False
