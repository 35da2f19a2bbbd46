"""What git would run in a repository, and what a command may see of one.

Git itself is asked for its settings, since they come from several files that include each other.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

# All else in a git folder may hold a remote's token: the settings, the reflogs, FETCH_HEAD.
_HISTORY = re.compile(
    r"(\w+_)?(?<!FETCH_)HEAD|index|sharedindex\.\w+|objects|refs|packed-refs|reftable|shallow"
    r"|info|modules|worktrees|commondir|gitdir"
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


def run_by_git(folder: Path) -> list[Path]:
    """A repository's folder of hooks, and the files that its hooks or settings name."""
    top = folder / git(folder, "rev-parse", "--show-cdup").strip()
    words = git(top, "config", "-lz", "--show-origin").split("\0")
    settings = [entry.partition("\n")[::2] for entry in words[1::2]]
    named = [origin.removeprefix("file:") for origin in words[::2] if origin.startswith("file:")]
    named += [word for _, value in settings for word in _PATH.findall(value)]
    named += [value for key, value in settings if key.startswith("include")]
    # An included file is named from the file that includes it, which is mostly .git/config.
    named += [f".git/{value}" for key, value in settings if key.startswith("include")]
    chosen = [value for key, value in settings if key == "core.hookspath" and value]
    hooks = top / os.path.expanduser(chosen[-1]) if chosen else None
    if not hooks and (usual := git(top, "rev-parse", "--git-path", "hooks").strip()):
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


def git(folder: Path, *words: str, lines: Iterable[str] = (), **env: str) -> str:
    """What git prints for those lines of input. It fetches nothing."""
    if not (program := system_program("git")):
        return ""
    done = subprocess.run(
        [program, "-C", str(folder), "-c", "safe.directory=*", *words],
        input=os.fsencode("".join(f"{line}\n" for line in lines)),
        env=os.environ | {"GIT_ALLOW_PROTOCOL": ""} | env,
        capture_output=True,
        timeout=600,
    )
    return os.fsdecode(done.stdout)


def system_program(name: str) -> str:
    """Its path, or nothing. The system's own comes first, as PATH may lead into the workspace."""
    found = shutil.which(name, path=os.defpath) or shutil.which(name)
    return os.path.abspath(found) if found else ""
