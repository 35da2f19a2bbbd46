"""Showing the user's own lines when their code fails."""

import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.errors import ConfigError, TreadleError

LIBRARIES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    *(f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "purelib", "platlib")),
    "<",
)


def own_lines(error: BaseException) -> str:
    """A traceback with only the user's frames in it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)]
    last = (
        [str(error)] if isinstance(error, TreadleError) else traceback.format_exception_only(error)
    )
    return "".join([*traceback.format_list(own[-8:]), *last]).rstrip()


@contextmanager
def users_code(failure: str) -> Iterator[None]:
    """Turn whatever goes wrong within into a `ConfigError` that opens with `failure`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        lines = own_lines(error)
        gap = "\n" if lines.startswith(" ") else " "
        raise ConfigError(f"{failure}:{gap}{lines}") from error
