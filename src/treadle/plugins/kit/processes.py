"""Child processes that cannot outlive this one."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

# Read now, and run by the base interpreter: a virtual environment may lie in a workspace.
_REAPER = Path(__file__).with_name("reaper.py").read_text(encoding="utf-8")
_PYTHON = os.path.realpath(sys.executable)


def supervised(program: Sequence[str], lifeline: int | None = None) -> list[str]:
    """A command line that runs `program` under a reaper, on Linux or macOS.

    The reaper ends the program and all that it started when the program exits, on SIGTERM, and
    when this process dies. Start it with `start_new_session=True`, and never SIGKILL it.

    Args:
        program: Its path, and its arguments.
        lifeline: One end of a socket pair, which you hand down with `pass_fds`. Shutting the other
            end stops the program too, and that end reads as closed once the reaper has exited.
    """
    watched = "" if lifeline is None else str(lifeline)
    return [_PYTHON, "-I", "-S", "-c", _REAPER, str(os.getpid()), watched, *program]
