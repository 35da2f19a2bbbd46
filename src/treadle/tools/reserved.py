"""The files that this process keeps or loads, which a model's tools must not reach.

The record is the process's, not an agent's: one agent's workspace may hold another's store.
"""

import os
from pathlib import Path
from typing import Literal

Kind = Literal["hidden", "program", "modules"]

_reserved: dict[Kind, dict[str, str]] = {"hidden": {}, "program": {}, "modules": {}}
"""Each path, and the same in one letter case, with a separator at its end."""


def reserve(*paths: str | os.PathLike[str], kind: Kind = "hidden") -> None:
    """Keep files or folders from `Shell` and `Files`, whether or not they exist yet.

    Args:
        paths: What your code keeps or loads.
        kind: What is `hidden` can be neither read nor changed. A `program` can be read. In a
            folder of `modules`, only what Python could import is kept from being changed.
    """
    for path in paths:
        given = os.path.abspath(os.path.expanduser(path))
        names = {given, os.path.realpath(given)}
        if len(names) > 1:  # A workspace may hold only one of the links on the way.
            for folder in Path(given).parents:
                names.add(os.path.join(os.path.realpath(folder), os.path.relpath(given, folder)))
        _reserved[kind].update({name: _comparable(name) for name in names})


def reserved(kind: Kind, folder: Path) -> list[Path]:
    """What has been reserved as that kind in a folder, whose path must have no link in it."""
    start = _comparable(str(folder))
    return [Path(name) for name, it in _reserved[kind].copy().items() if it.startswith(start)]


def _comparable(path: str) -> str:
    return os.path.join(path, "").casefold()
