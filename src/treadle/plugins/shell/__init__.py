"""Commands and background jobs, in a sandbox where there is one."""

from treadle.plugins.shell.plugin import Shell
from treadle.plugins.workspace import Command, Executor

__all__ = ["Command", "Executor", "Shell"]
