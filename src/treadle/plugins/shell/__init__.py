"""Commands and background jobs, in a sandbox where there is one."""

from treadle.plugins.shell.executor import Command, Executor
from treadle.plugins.shell.plugin import Shell

__all__ = ["Command", "Executor", "Shell"]
