"""A process has one module of each name, so an agent's `import database` may give another's."""

import ast
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from pkgutil import iter_modules

from treadle.agent.failures import LIBRARIES
from treadle.errors import ConfigError


def check_imports(path: Path) -> None:
    """Check a file's plain imports of its neighbours, and theirs."""
    if any(_in_place_of(it.name, path.parent) for it in iter_modules([str(path.parent)])):
        _check_file(path, set())


def _check_file(path: Path, seen: set[str]) -> None:
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            for name in [module] if module else [alias.name for alias in node.names]:
                top = name.partition(".")[0]
                if not getattr(node, "level", 0):
                    check_import(top, path.parent)
                if top not in seen and (file := path.with_name(f"{top}.py")).is_file():
                    seen.add(top)
                    _check_file(file, seen)


def check_import(name: str, folder: Path) -> None:
    if other := _in_place_of(name, folder):
        raise ConfigError(
            f"`{name}` would be {other}, not the one in {folder}. Write `from . import {name}` "
            f"in code and {name}.py in a stack file, or rename one of the two."
        )


def _in_place_of(name: str, folder: Path) -> str | None:
    """The user's file that `import name` gives, such as another agent's, if not this folder's."""
    own = PathFinder.find_spec(name, [str(folder)])
    used = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
    if own and own.origin and used and used.has_location and (other := used.origin):
        is_own = os.path.realpath(other) == os.path.realpath(own.origin)
        return None if is_own or other.startswith(LIBRARIES) else other
    return None
