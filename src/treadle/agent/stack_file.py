"""What a stack file says, as the arguments of an `Agent`."""

import os
import re
from functools import wraps
from inspect import iscoroutinefunction
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

from treadle import plugins as built_in
from treadle.agent.agent import Agent
from treadle.agent.code import defined_in, import_object, tools_in
from treadle.agent.failures import users_code
from treadle.agent.stack_config import arguments_for, checked, refuse_unknown
from treadle.agent.stack_yaml import read_yaml
from treadle.errors import ConfigError, unknown_name
from treadle.models.model import ModelOptions
from treadle.runtime import Host, Plugin
from treadle.runtime.config import Config
from treadle.tools.base import snake_case
from treadle.tools.function import as_tool
from treadle.tools.shapes import Field
from treadle.tools.signature import parameters_of

ENTRY_POINTS = "treadle.plugins"

_OWN_TYPES = {"model": str | None, "instructions": str | None, "store": str | None}


def read_stack(text: str, folder: Path) -> dict[str, Any]:
    """A `model` with options is left as a dict of `Model`'s arguments."""
    data = read_yaml(text)
    if data and not isinstance(data, dict):
        raise ConfigError("it must hold keys and their values, such as `model:` and `plugins:`.")
    data, types = data or {}, get_type_hints(Config) | _OWN_TYPES
    del types["_"]
    refuse_unknown(data, types)
    _refuse_ambiguous(data)
    data = {key: value for key, value in data.items() if value != ""}  # As if left out.
    tools, plugins = _entries("tools", data), _entries("plugins", data)
    model = data.pop("model") if isinstance(data.get("model"), dict) else None
    arguments = checked([Field(key, types[key]) for key in data], data, folder)
    if model is not None:
        with users_code("model"):
            arguments["model"] = _model(model, folder)
    if (store := arguments.get("store")) and store != "memory" and not re.match(r"\w\w+:/", store):
        arguments["store"] = os.path.join(folder, os.path.expanduser(store))
    arguments |= {"tools": [], "plugins": []}
    for name, config in tools:
        with users_code(f"tools: {name}"):
            arguments["tools"] += _tools(name, config, folder)
    for name, config in plugins:
        with users_code(f"plugins: {name}"):
            arguments["plugins"].append(_configured(_find_plugin(name, folder), config, folder))
    return arguments


def _refuse_ambiguous(data: dict[str, Any]) -> None:
    for key in ("scopes", "allowed_targets"):
        if data.get(key) == "":  # As when its last entry is commented out.
            raise ConfigError(f"`{key}` is blank. Write [] to allow nothing, or null for no limit.")
    text = data.get("instructions")
    if isinstance(text, str) and re.fullmatch(r"\S+\.(md|txt)", text):
        raise ConfigError(
            "`instructions` takes the text itself, not a file. Write it here, or in system.md."
        )


def _entries(key: str, data: dict[str, Any]) -> list[tuple[str, Any]]:
    """Take a list out of the data. Each entry is `name` or `name: config`."""
    given = data.pop(key, None) or []
    entries: list[tuple[str, Any]] = []
    if isinstance(given, dict):
        given = [{name: config} for name, config in given.items()]
    for entry in given if isinstance(given, list) else [given]:
        if isinstance(entry, str):
            entry = {entry: None}
        if not isinstance(entry, dict) or len(entry) != 1:
            shown = ", ".join(entry) if isinstance(entry, dict) else repr(entry)
            raise ConfigError(
                f"{key}: an entry is one name, with any settings indented beneath it, not {shown}."
            )
        entries += [(name, None if config == "" else config) for name, config in entry.items()]
    return entries


def _model(given: dict[str, Any], folder: Path) -> dict[str, Any]:
    types = {"name": str} | get_type_hints(ModelOptions) | {"stop": str | list[str] | None}
    refuse_unknown(given, types)
    return checked([Field(key, types[key]) for key in {"name": ""} | given], given, folder)


def _tools(name: str, config: Any, folder: Path) -> list[Any]:
    if config is not None:
        raise ConfigError("a tool takes no settings here. Give them to @tool(...) in its code.")
    found = import_object(name, folder)
    if isinstance(found, ModuleType):
        return tools_in(found)
    return [found if isinstance(found, Agent) else as_tool(found)]


def _find_plugin(name: str, folder: Path) -> Any:
    if "." in name or ":" in name:
        found = import_object(name, folder)
        return _only_plugin(found, name) if isinstance(found, ModuleType) else found
    own = {snake_case(each): each for each in vars(built_in)["__all__"] if each[0].isupper()}
    if known := own.get(snake_case(name).replace("-", "_")):
        return getattr(built_in, known)
    from importlib.metadata import entry_points  # Slow to import.

    installed = entry_points(group=ENTRY_POINTS)
    if name in installed.names:
        return installed[name].load()
    files = [path.name for path in folder.glob("*.py")]
    raise ConfigError(unknown_name("plugin", name, [*own, *installed.names, *files]))


def _only_plugin(module: ModuleType, name: str) -> Any:
    found = {key: value for key, value in defined_in(module).items() if _is_plugin(value)}
    if len(found) > 1:
        choices = " or ".join(f"{name}:{key}" for key in found)
        raise ConfigError(f"it defines several plugins. Write {choices}.")
    if not found:
        raise ConfigError(
            "it defines no plugin: a function whose first parameter is `host`, or a class with "
            "a setup(host) method."
        )
    return found.popitem()[1]


def _is_plugin(value: Any) -> bool:
    if isinstance(value, type) or not callable(value):
        return hasattr(value, "setup")
    return list(parameters_of(value))[:1] == ["host"]


def _refuse_own_workspace(plugin: type, settings: dict[str, Any], folder: Path) -> None:
    """A model that could rewrite its agent's files would choose what the next start runs."""
    workspace = settings.get("workspace")
    guarded = settings.get("approval") or settings.get("read_only")
    is_local = plugin.__module__.startswith("treadle.") and not settings.get("executor")
    if guarded or not (workspace and is_local):
        return
    if folder.resolve().is_relative_to(workspace.resolve()):
        raise ConfigError(
            f"the workspace {workspace} holds this agent's own files, which the model could "
            "rewrite. Give it a folder of its own, or add `approval: true`."
        )


def _configured(found: Any, config: Any, folder: Path) -> Plugin:
    if isinstance(found, type):
        positional, keywords = arguments_for(found, config, folder)
        _refuse_own_workspace(found, keywords, folder)
        return found(*positional, **keywords)  # type: ignore[no-any-return]
    if hasattr(found, "setup") or not callable(found):
        if config:
            raise ConfigError("it is already made, so it takes no settings. Name its class.")
        return found  # type: ignore[no-any-return]
    positional, keywords = arguments_for(found, config, folder, skip=1)
    if iscoroutinefunction(found):
        return found  # type: ignore[no-any-return]  # For the stack to refuse.

    @wraps(found)
    def plugin(host: Host) -> None:
        found(host, *positional, **keywords)

    return plugin
