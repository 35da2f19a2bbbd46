"""The files that this process keeps or loads, which a model's tools must not reach.

The record is the process's, not an agent's: one agent's workspace may hold another's store.
"""

import os
from pathlib import Path
from typing import Literal

Kind = Literal["hidden", "program", "modules"]

_reserved: dict[tuple[str, Kind], None] = {}


def reserve(*paths: str | os.PathLike[str], kind: Kind = "hidden") -> None:
    """Keep files or folders from `Shell` and `Files`, whether or not they exist yet.

    Args:
        paths: What your code keeps or loads.
        kind: What is `hidden` can be neither read nor changed. A `program` can be read. In a
            folder of `modules`, only what Python could import is kept from being changed.
    """
    for path in paths:
        _reserved[os.path.abspath(os.path.expanduser(path)), kind] = None


def reserved(kind: Kind) -> list[Path]:
    """All that has been reserved as that kind, by the names that it was given."""
    return [Path(path) for path, its_kind in _reserved.copy() if its_kind == kind]
