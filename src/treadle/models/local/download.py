"""Fetch a model from the Hugging Face hub."""

import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from treadle.errors import ConfigError
from treadle.models.local.convert import convert, splitting_rule

_PREFERRED_VARIANTS = ("Q4_K_M", "Q8_0")
_DESCRIPTION_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
_NOT_A_WHOLE_MODEL = re.compile(r"mmproj|-\d{5}-of-\d{5}")


def download(repo: str, variant: str | None, folder: Path) -> Path:
    """Put `repo` in `folder` as one GGUF file, converting it if it has none."""
    print(f"Downloading {repo}. This happens only once.", file=sys.stderr)
    try:
        files = hub.list_repo_files(repo)
        ready = [f for f in files if f.endswith(".gguf") and not _NOT_A_WHOLE_MODEL.search(f)]
        if ready or variant:
            return _fetch(repo, _choose(repo, variant, ready), folder)
        for file in _DESCRIPTION_FILES:
            if file in files:
                _fetch(repo, file, folder)
        weights = [file for file in files if re.fullmatch(r"model[\w-]*\.safetensors", file)]
        if not weights or not splitting_rule(folder):
            raise ConfigError(
                f"{repo} has no single-file GGUF, and Treadle converts only SmolLM checkpoints. "
                "Name a repository of GGUF files, or a file as local:PATH.gguf."
            )
        for file in weights:
            _fetch(repo, file, folder)
    except (HTTPError, OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(
            f"Cannot download {repo} from {hub.constants.ENDPOINT}: {cause} Check the name and the "
            "network, set HF_TOKEN for a gated model, or name a file as local:PATH.gguf."
        ) from error
    target = folder / "converted.gguf"
    try:
        convert(folder, target, partial(tqdm, desc="Converting", leave=False, disable=None))
    except (KeyError, ValueError) as error:
        shutil.rmtree(folder)
        raise ConfigError(f"Cannot convert {repo}: {error!r}. Name a GGUF file instead.") from error
    with target.open("r+b") as written:
        os.fsync(written.fileno())  # A power cut must not leave half a model in the cache.
    return target


def _fetch(repo: str, file: str, folder: Path) -> Path:
    return Path(hub.hf_hub_download(repo, file, local_dir=folder))


def _choose(repo: str, variant: str | None, files: list[str]) -> str:
    if len(files) == 1 and not variant:
        return files[0]
    for wanted in (variant,) if variant else _PREFERRED_VARIANTS:
        ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}(\.gguf)?$", re.IGNORECASE)
        if matches := list(filter(ending.search, files)):
            return min(matches, key=len)
    raise ConfigError(
        f"Choose a file of {repo} by its ending, as in local:{repo}:Q8_0. "
        f"Its GGUF files: {', '.join(files) or 'none'}."
    )
