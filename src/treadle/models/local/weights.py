"""From a model's name to a GGUF file on this machine."""

import re
import shutil
from pathlib import Path
from urllib.parse import quote

from treadle.errors import ConfigError, needs_extra

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<variant>[\w.-]+))?")


def find_weights(name: str = "") -> Path:
    """The file for `PATH.gguf`, `HUB/REPO` or `HUB/REPO:VARIANT`. Only its first use downloads."""
    name = name.strip() or DEFAULT_MODEL
    hub_name = _HUB_NAME.fullmatch(name)
    if hub_name and (hub_name["variant"] or not name.lower().endswith(".gguf")):
        return _cached(name, hub_name["repo"], hub_name["variant"])
    file = Path(name).expanduser()
    if not file.is_file():
        raise ConfigError(
            f"There is no model file at {file.absolute()}. Name a local model as local:PATH.gguf, "
            "or as local:HUB/REPO to download it from Hugging Face."
        )
    return file


def _cached(name: str, repo: str, variant: str | None) -> Path:
    from filelock import FileLock
    from platformdirs import user_cache_path

    folder = user_cache_path("treadle") / "models" / quote(name.lower(), safe="")
    file = folder / "model.gguf"
    if file.exists():
        return file
    with needs_extra("local"):
        from treadle.models.local.download import download
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not file.exists():  # Another process may have made it while this one waited.
                download(repo, variant, folder / "download").replace(file)
                shutil.rmtree(folder / "download")
    except OSError as error:
        raise ConfigError(f"Cannot save {name} in {folder}: {error}") from error
    return file
