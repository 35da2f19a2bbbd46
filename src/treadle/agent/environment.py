"""The variables in an agent's `.env`."""

import os
from collections.abc import Iterator
from io import StringIO
from pathlib import Path

from dotenv import dotenv_values, load_dotenv
from dotenv.parser import parse_stream

from treadle.errors import ConfigError

_set_by: dict[str, tuple[Path, str]] = {}
"""For each variable that a file has set, that file and the value."""


def set_variables(text: str, path: Path) -> None:
    """One that the process was given is kept. No message shows a line, since it may hold a key."""
    names = list(_names(text))
    path, values = path.resolve(), dotenv_values(stream=StringIO(text))
    from_files = {
        name: earlier[0]
        for name in names
        if (earlier := _set_by.get(name)) and os.environ.get(name) == earlier[1]
    }
    for name, other in from_files.items():
        if other != path and values[name] != os.environ[name]:
            raise ConfigError(
                f"{name} has another value in {other}, and a process has only one environment. "
                f"Rename one of the two. A stack file can pass it on: `api_key: ${{NEW_NAME}}`."
            )
    for name, other in from_files.items():
        if other == path:  # It may have been edited.
            del os.environ[name]
    unset = [name for name in names if name not in os.environ]
    load_dotenv(stream=StringIO(text))
    _set_by.update({name: (path, os.environ[name]) for name in unset if name in os.environ})


def _names(text: str) -> Iterator[str]:
    """python-dotenv would skip a line that it cannot read, or that has no `=`."""
    for entry in parse_stream(StringIO(text)):
        if entry.error or (entry.key and entry.value is None):
            source = entry.original.string
            line = entry.original.line + source.count("\n", 0, -len(source.lstrip()))
            raise ConfigError(f"line {line} is not NAME=value. Mend it, or put # before it.")
        if entry.key:
            yield entry.key
