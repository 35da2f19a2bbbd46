"""Importing a user's code, finding the tools in it, and showing their own line when it fails."""

import ast
import importlib
import os
import re
import symtable
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from treadle.errors import ConfigError, TreadleError, unknown_name
from treadle.tools import Tool
from treadle.tools.function import as_tool
from treadle.tools.signature import innermost

_LIBRARIES = (
    f"{Path(__file__).parents[1]}{os.sep}",
    *(f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "purelib", "platlib")),
    "<",
)


def own_lines(error: BaseException) -> str:
    """A traceback with only the user's frames in it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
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


def import_object(reference: str, folder: Path) -> Any:
    """`file.py` or `module`, or `:name` within either. Both may be relative to `folder`."""
    source, name = reference, ""
    if ":" in reference and not reference.endswith(".py"):
        source, _, name = reference.rpartition(":")
    found: Any
    if source.endswith(".py"):
        found = import_file(folder / os.path.expanduser(source))
    else:
        with users_code(f"Cannot import {source}"):
            if PathFinder.find_spec(top := source.partition(".")[0], [str(folder)]):
                sys.path[:] = [str(folder), *(it for it in sys.path if it != str(folder))]
                _check_import(top, folder)
            found = importlib.import_module(source)
    for step in filter(None, name.split(".")):
        if not hasattr(found, step):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ConfigError(f"{source}: {unknown_name('name', step, public)}")
        found = getattr(found, step)
    return found


def import_file(path: Path) -> ModuleType:
    """Its folder becomes a package, so that two agents can each have a `tools.py`."""
    path = Path(os.path.abspath(path))
    if not path.is_file():
        nearby = [other.name for other in path.parent.glob("*.py")]
        raise ConfigError(f"{path.parent}: {unknown_name('file', path.name, nearby)}")
    digest = sha256(os.fsencode(path.parent)).hexdigest()[:8]
    package = re.sub(r"\W", "_", f"{path.parent.name}_{digest}")
    if package not in sys.modules:
        sys.modules[package] = module_from_spec(ModuleSpec(package, None, is_package=True))
        sys.modules[package].__path__ = [str(path.parent)]
        sys.path.append(str(path.parent))  # For `import neighbour`. Last, so it shadows nothing.
    name = f"{package}.{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        spec = spec_from_loader(name, loader)
        assert spec
        module = sys.modules[name] = module_from_spec(spec)
        try:
            with users_code(f"Cannot load {path}"):
                folder = path.parent
                if any(_in_place_of(it.name, folder) for it in iter_modules([str(folder)])):
                    _check_neighbours(path, set())
                loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _check_neighbours(path: Path, seen: set[str]) -> None:
    """Check a file's plain imports of its neighbours, and theirs."""
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None)
            for name in [module] if module else [alias.name for alias in node.names]:
                top = name.partition(".")[0]
                if not getattr(node, "level", 0):
                    _check_import(top, path.parent)
                if top not in seen and (file := path.with_name(f"{top}.py")).is_file():
                    seen.add(top)
                    _check_neighbours(file, seen)


def _check_import(name: str, folder: Path) -> None:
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
        return None if is_own or other.startswith(_LIBRARIES) else other
    return None


def defined_in(module: ModuleType) -> dict[str, Any]:
    """What its `__all__` lists, or else its own public functions, classes and tools."""
    if hasattr(module, "__all__"):
        with users_code(f"The __all__ of {module.__file__} is wrong"):
            return {name: getattr(module, name) for name in module.__all__}
    source = module.__loader__.get_source(module.__name__) or ""  # type: ignore[union-attr]
    table = symtable.symtable(source.removeprefix("\ufeff"), module.__name__, "exec")
    symbols = {symbol.get_name(): symbol for symbol in table.get_symbols()}
    return {
        name: value
        for name, value in vars(module).items()
        if (symbol := symbols.get(name)) and not name.startswith("_")
        if symbol.is_namespace() or (symbol.is_assigned() and isinstance(value, Tool))
    }


def tools_in(module: ModuleType) -> list[Any]:
    """Its tools, each checked now, so that a mistake is shown with its line."""
    found = list({id(value): value for value in defined_in(module).values()}.values())
    tools = []
    for value in found:
        if isinstance(value, type):
            in_use = any(isinstance(other, value) for other in found if isinstance(other, Tool))
            if in_use or not (issubclass(value, Tool) and hasattr(value, "run")):
                continue
        if callable(value) or isinstance(value, Tool):
            code = getattr(innermost(getattr(value, "run", value)), "__code__", None)
            place = f"{code.co_filename}, line {code.co_firstlineno}" if code else module.__file__
            with users_code(str(place)):
                value = as_tool(value)
                _ = value.spec
        tools.append(value)
    return tools
