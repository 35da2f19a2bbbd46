"""Importing a user's code, and finding the tools in it."""

import importlib
import os
import re
import symtable
import sys
from hashlib import sha256
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from inspect import isfunction
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.agent.failures import users_code
from treadle.agent.import_clashes import check_import, check_imports
from treadle.agent.locate import BUILT_IN
from treadle.errors import ConfigError, unknown_name
from treadle.tools import Tool
from treadle.tools.function import as_tool
from treadle.tools.signature import innermost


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
                check_import(top, folder)
            elif top not in sys.modules and not find_spec(top):
                raise ConfigError(f"{top} is neither installed nor in {folder}.")
            found = importlib.import_module(source)
    for step in filter(None, name.split(".")):
        if not hasattr(found, step):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ConfigError(f"{source}: {unknown_name('name', step, public)}")
        found = getattr(found, step)
    return found


def import_or_make(reference: str, what: str) -> Any:
    """An object that is named from the current folder, or what the function so named returns."""
    found = import_object(reference, Path.cwd())
    with users_code(f"{reference} did not make {what}"):
        return found() if isfunction(found) else found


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
        if not path.is_relative_to(BUILT_IN):  # Their file names could pass for a user's modules.
            sys.path.append(str(path.parent))  # For `import neighbour`. Last, so it hides nothing.
    name = f"{package}.{path.stem.replace('.', '_')}"
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(path))
        spec = spec_from_loader(name, loader)
        assert spec
        module = sys.modules[name] = module_from_spec(spec)
        try:
            with users_code(f"Cannot load {path}"):
                check_imports(path)
                loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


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
