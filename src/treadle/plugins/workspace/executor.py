"""Where commands run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from treadle.tools import Context


@dataclass(frozen=True, slots=True)
class Command:
    """A shell command, as an `Executor` is given it."""

    text: str
    """A bash script."""
    context: Context
    """Who asks for it: the principal, the session and the app's dependencies."""
    background: bool = False
    workspace: str = ""
    """With `Workspace(per=...)`, the name of the session's or principal's own workspace."""


class Executor(Protocol):
    """Runs commands. `Shell` does the rest: approval, time-outs, jobs and bounds on output."""

    sandboxed: bool
    """Its commands can do no harm beyond the workspace, so they need no approval."""

    async def run(self, command: Command, write: Callable[[bytes], None]) -> int:
        """Run a command with no input, `write` its output as it comes, and give its exit code.

        Call `write` on the event loop. When cancelled, end every process that the command started.
        """
