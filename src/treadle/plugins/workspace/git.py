"""What git would run in a repository, and what a command may see of one.

Git itself is asked for its settings, since they come from several files that include each other.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from hashlib import file_digest, sha1
from pathlib import Path
from typing import Any

# All else in a git folder may hold a remote's token: the settings, the reflogs, FETCH_HEAD.
_HISTORY = re.compile(
    r"(\w+_)?(?<!FETCH_)HEAD|index|sharedindex\.\w+|objects|refs|packed-refs|reftable|shallow"
    r"|info|modules|worktrees|commondir|gitdir"
)
_HARMLESS = re.compile(
    r"(core)\.(repositoryformatversion|bare|filemode|symlinks|ignorecase|autocrlf|eol|worktree)"
    r"|(extensions)\.(objectformat|refstorage)"
)
_PATH = re.compile(r"[\w~@+/.-]*[/.][\w@+/.-]*\w")


def is_git_folder(folder: str) -> bool:
    """Git goes by what a folder holds, whatever its name."""
    exists = os.path.lexists
    return exists(f"{folder}/HEAD") and any(
        exists(f"{folder}/{name}") for name in ("objects", "commondir")
    )


def has_head(folder: str) -> bool:
    """Whether a few empty folders and a `config` would make it a git folder."""
    head = Path(folder, "HEAD")
    with suppress(OSError):
        if head.is_file():
            with head.open("rb") as file:
                return bool(re.match(rb"ref:|[0-9a-fA-F]{40}", file.read(40)))
    return os.path.islink(head)


def is_history(name: str) -> bool:
    """Whether a command may see that entry of a git folder."""
    return bool(_HISTORY.fullmatch(name))


def harmless_settings(config: Path) -> bytes:
    """As much of a repository's `config` as git needs to read it."""
    # A copy's files have other inodes, so git would otherwise read them all for each status.
    lines = ["[core]", "checkStat = minimal", "trustctime = false"]
    for entry in _git(Path(config.anchor), "config", "-lz", "--file", str(config)).split("\0"):
        key, _, value = entry.partition("\n")
        if _HARMLESS.fullmatch(key) and re.fullmatch(r"[\w./ -]+", value):
            section, _, name = key.partition(".")
            lines += [f"[{section}]", f"{name} = {value}"]
    return os.fsencode("\n".join([*lines, ""]))


def run_by_git(folder: Path) -> list[Path]:
    """A repository's folder of hooks, and the files that its hooks or settings name."""
    top = folder / _git(folder, "rev-parse", "--show-cdup").strip()
    words = _git(top, "config", "-lz", "--show-origin").split("\0")
    settings = [entry.partition("\n")[::2] for entry in words[1::2]]
    named = [origin.removeprefix("file:") for origin in words[::2] if origin.startswith("file:")]
    named += [word for _, value in settings for word in _PATH.findall(value)]
    named += [value for key, value in settings if key.startswith("include")]
    # An included file is named from the file that includes it, which is mostly .git/config.
    named += [f".git/{value}" for key, value in settings if key.startswith("include")]
    chosen = [value for key, value in settings if key == "core.hookspath" and value]
    hooks = top / os.path.expanduser(chosen[-1]) if chosen else None
    if not hooks and (usual := _git(top, "rev-parse", "--git-path", "hooks").strip()):
        hooks = top / usual
    if not hooks:
        return []
    if hooks.name == "_":  # Husky's, each of which runs its namesake in the folder above.
        hooks = hooks.parent
    for hook in hooks.glob("*"):
        if hook.suffix != ".sample" and hook.is_file():
            with suppress(OSError), hook.open(errors="replace") as file:
                named += [str(hook), *_paths_in(file.read(20_000))]
    files = {top / os.path.expanduser(word) for word in named}
    return [hooks, *(file for file in files if not os.path.isdir(file))]


def last_run_by_git(folder: Path) -> list[Path]:
    """The same, but git is asked again only once that repository's settings or hooks change."""
    own, times = folder / ".git", []
    with suppress(OSError):
        if own.is_file():  # As a submodule's is.
            own = folder / os.fsdecode(own.read_bytes()).removeprefix("gitdir:").strip()
        times += [it.lstat().st_ctime_ns for it in (*own.glob("config*"), *own.glob("hooks/*"))]
    return _run_by_git_as_of(folder, *times)


@lru_cache(1024)
def _run_by_git_as_of(folder: Path, *_: int) -> list[Path]:
    return run_by_git(folder)


def _paths_in(script: str) -> Iterator[str]:
    """A path may begin with a variable, so each of its endings counts."""
    for word in _PATH.findall(re.sub(r"(?m)^\s*#.*", "", script)):
        parts = word.split("/")
        yield from filter(_PATH.fullmatch, ("/".join(parts[at:]) for at in range(len(parts))))


def blob_id(file: Any, size: int) -> bytes:
    """How a repository's index names that content."""
    return file_digest(file, lambda: sha1(b"blob %d\0" % size, usedforsecurity=False)).digest()


def _git(folder: Path, *words: str) -> str:
    # The system's own comes first, since PATH may lead into the workspace.
    if not (git := shutil.which("git", path=os.defpath) or shutil.which("git")):
        return ""
    command = [git, "-C", str(folder), "-c", "safe.directory=*", *words]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30)
    return os.fsdecode(done.stdout)
