"""Where agents are kept, and which of them a name means."""

import os
from pathlib import Path

import platformdirs

from treadle.errors import ConfigError, unknown_name

BUILT_IN = Path(__file__).with_name("builtin")
STACK_FILES = ("treadle.yml", "treadle.yaml")
_MARKS = (*STACK_FILES, "system.md", "tools.py")


def data_folder() -> Path:
    return platformdirs.user_data_path("treadle", appauthor=False)


def tools_root() -> Path:
    root = os.environ.get("TOOLS_ROOT", "").strip()
    return Path(root).expanduser().absolute() if root else data_folder() / "agents"


def named_agents() -> dict[str, Path]:
    """The agents that a bare name can mean."""
    folders = (*sorted(tools_root().glob("*")), *sorted(BUILT_IN.glob("*")))
    return {folder.name: folder for folder in folders if is_agent(folder)}


def locate(reference: str | os.PathLike[str]) -> Path | str:
    """The path of a folder or a stack file, or else `module:name` or `file.py:name`."""
    name, named = os.fspath(reference), named_agents()
    if isinstance(reference, str) and name in named:
        return named[name]
    if not name.strip():
        raise ConfigError(unknown_name("agent", name, named))
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isdir(path):
        if not is_agent(path):
            raise ConfigError(f"{path} is not an agent: it has none of {', '.join(_MARKS)}.")
        return path
    if name.endswith(".py"):
        return f"{path}:agent"
    if name.lower().endswith((".yml", ".yaml")):
        return path
    module, _, attribute = name.rpartition(":")
    if module and all(map(str.isidentifier, attribute.split("."))):
        return str(path) if module.endswith(".py") else name
    raise ConfigError(
        f"{unknown_name('agent', name, named)} You can also name a folder, a stack file or "
        "module:attribute, or make an agent with `treadle create NAME`."
    )


def part_of(folder: Path, *names: str) -> Path | None:
    """The entry of a folder that has one of these names, in any letter case."""
    try:
        found = sorted(entry for entry in folder.iterdir() if entry.name.lower() in names)
    except OSError as error:
        raise ConfigError(f"Cannot read {folder}: {error.strerror}.") from error
    if len(found) > 1:
        raise ConfigError(f"{folder} has both {found[0].name} and {found[1].name}. Keep one.")
    return found[0] if found else None


def is_agent(folder: Path) -> bool:
    try:
        return any(name.lower() in _MARKS for name in os.listdir(folder))
    except OSError:
        return False
