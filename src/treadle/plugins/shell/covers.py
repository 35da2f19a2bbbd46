"""Mounts that hide parts of the workspace from a sandbox: the agent's store, and private files."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from treadle.errors import ToolError
from treadle.plugins.kit import Private

_DEPTH = 3
_MAX_PRIVATE = 500  # Each is a mount for every command.
_UNSEARCHED = (".git", "node_modules")


def covers(
    workspace: Path, store: Sequence[str], secrets: Sequence[Path], read_only: Sequence[Path]
) -> list[str]:
    """Bubblewrap's options, so that the store and the secrets can be neither read nor lost."""
    kept = [path for path in map(Path, store) if path.is_relative_to(workspace)]
    if workspace in kept:
        raise ToolError("The workspace is also the agent's store. Give that its own folder.")
    above = sorted({it for path in kept for it in path.parents if workspace in it.parents})
    if any(path.is_symlink() for path in (*above, *kept)):
        raise ToolError("A link has taken the place of a part of the agent's store. Remove it.")
    options: list[str] = []
    for folder in above:  # A mount cannot be renamed, so the store stays under its cover.
        if not any(map(folder.is_relative_to, read_only)):
            options += ["--bind", str(folder), str(folder)]
    for path in (*secrets, *kept):
        if os.path.realpath(path) != str(path):
            continue  # A link has taken its place.
        if os.path.isdir(path):
            options += ["--tmpfs", str(path), "--remount-ro", str(path)]
        elif os.path.exists(path):
            options += ["--ro-bind", os.devnull, str(path)]
    return options


def private_files(workspace: Path, private: Private) -> list[Path]:
    """Those near the root, where people keep them. Deeper ones are mostly packages' samples."""

    def below(prefix: str, index: bytes, repository: int) -> Iterator[str]:
        if (own := workspace / prefix / ".git/index").is_file():
            index, repository = own.read_bytes(), len(prefix)
        with os.scandir(workspace / prefix) as entries:
            for entry in entries:
                place = prefix + entry.name
                if entry.is_file(follow_symlinks=False):
                    if private.names(place) and not _is_tracked(place[repository:], index):
                        yield place
                elif _is_searched(entry) and place.count("/") < _DEPTH:
                    with suppress(OSError):  # What is closed to us is closed to commands too.
                        yield from below(f"{place}/", index, repository)

    found = list(below("", b"", 0)) if private.patterns and workspace.is_dir() else []
    if len(found) > _MAX_PRIVATE:
        raise ToolError(
            f"The sandbox hides at most {_MAX_PRIVATE} private files, and there are {len(found)}, "
            f"such as {found[-1]}. Move them, or give Shell narrower `private` patterns."
        )
    return [workspace / place for place in found]


def _is_searched(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False) and entry.name not in _UNSEARCHED


def _is_tracked(place: str, index: bytes) -> bool:
    """Git can show such a file anyway, and `git diff` fails if it is covered."""
    name = os.fsencode(place)
    return len(name).to_bytes(2) + name + b"\0" in index  # How an entry of the index ends.
