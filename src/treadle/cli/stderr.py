"""What goes to stderr: errors, logged warnings, and whatever the user's code prints."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import BinaryIO

from treadle.cli.text import inert
from treadle.errors import TreadleError


def note(text: str) -> None:
    print(inert(text), file=sys.stderr)


@contextmanager
def prints_to_stderr() -> Iterator[BinaryIO]:
    """Keep what tools and their subprocesses print out of the output. Gives the real stdout."""
    sys.stdout.flush()
    with open(os.dup(1), "wb") as stdout, redirect_stdout(sys.stderr):
        os.dup2(2, 1)
        try:
            yield stdout
        finally:
            os.dup2(stdout.fileno(), 1)


def report(error: Exception) -> None:
    """A mistake gets its message. Only what nobody foresaw gets a traceback."""
    if os.environ.get("TREADLE_DEBUG") or not isinstance(error, TreadleError | OSError):
        note("".join(traceback.format_exception(error)).rstrip())
    else:
        note("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))


class Warnings(logging.Handler):
    """Shows what is logged, such as a tool's exception, with only the user's lines of it."""

    def __init__(self, show: Callable[[str], object] = note) -> None:
        super().__init__(logging.WARNING)
        self.show = show

    def emit(self, record: logging.LogRecord) -> None:
        from treadle.agent.failures import own_lines

        lines = [record.getMessage()]
        if error := record.exc_info and record.exc_info[1]:
            whole = os.environ.get("TREADLE_DEBUG")
            lines.append("".join(traceback.format_exception(error)) if whole else own_lines(error))
        self.show("\n".join(lines))
