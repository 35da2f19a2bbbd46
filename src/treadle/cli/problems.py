"""Errors and logged warnings, as a person at a terminal needs them."""

import logging
import os
import sys
import traceback
from collections.abc import Callable

from treadle.cli.text import inert
from treadle.errors import TreadleError


def note(text: str) -> None:
    print(inert(text), file=sys.stderr)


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
        from treadle.agent.code import own_lines

        lines = [record.getMessage()]
        if error := record.exc_info and record.exc_info[1]:
            whole = os.environ.get("TREADLE_DEBUG")
            lines.append("".join(traceback.format_exception(error)) if whole else own_lines(error))
        self.show("\n".join(lines))
