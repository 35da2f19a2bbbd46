"""Named sets of `Model` options, from code or from the user's `models.toml`."""

import os
from typing import Any

from treadle.errors import ConfigError
from treadle.models.registry import Registry, Undo

_PRESETS: Registry[dict[str, Any]] = Registry()


def register_preset(name: str, model: str, **options: Any) -> Undo:
    """Make `Model(name)` mean `Model(model, **options)`."""
    return _PRESETS.register(name, {"model": model, **options})


def presets_path() -> str:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(folder, "treadle", "models.toml")


def presets() -> dict[str, dict[str, Any]]:
    """Those of the file, and over them those of the program."""
    path = presets_path()
    return _read(path) | _PRESETS.current if os.path.exists(path) else _PRESETS.current


def _read(path: str) -> dict[str, dict[str, Any]]:
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            tables = tomllib.loads(file.read())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the presets in {path}: {error}") from error
    for name, table in tables.items():
        if not isinstance(table, dict) or not isinstance(table.get("model"), str):
            raise ConfigError(
                f'{path}: {name!r} must be a table with a line model = "NAME". '
                'Quote a name that has a dot in it: ["my.preset"].'
            )
    return tables
