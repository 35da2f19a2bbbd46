"""What only the whole folder can tell: its private files' other names, and its repositories."""

import os
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from treadle.plugins.kit import Private

_SETTLED_NS = 50_000_000  # A folder's time is coarse, so a fresh one may not show a second change.

Identity = tuple[int, int]


class _Listing(NamedTuple):
    changed: int
    folders: list[str]
    private: list[str]
    repositories: list[str]


class Findings(NamedTuple):
    secrets: frozenset[Identity] = frozenset()
    """The device and inode of each private file, and of what each private link leads to."""
    repositories: tuple[str, ...] = ()
    private: tuple[str, ...] = ()
    """The places of those files and links."""


class Survey:
    """Looks anew each time, but lists only the folders that have changed."""

    def __init__(self, root: Path, private: Private) -> None:
        self._root = root
        self._private = private
        self._listings: dict[str, _Listing] = {}

    def find(self) -> Findings:
        listings, found = {}, set()
        waiting = [""]
        while waiting:
            prefix = waiting.pop()
            with suppress(OSError):  # What is closed to us is closed to the tools too.
                listing = listings[prefix] = self._listing(prefix)
                waiting += listing.folders
                for place in listing.private:
                    status = status_of(self._root / place)
                    if status and (status.st_size or stat.S_ISDIR(status.st_mode)):
                        found.add(identity(status))
        self._listings = listings
        repositories = (it for listing in listings.values() for it in listing.repositories)
        private = (it for listing in listings.values() for it in listing.private)
        return Findings(frozenset(found), tuple(repositories), tuple(private))

    def _listing(self, prefix: str) -> _Listing:
        path = f"{self._root}/{prefix}"
        changed = os.stat(path).st_mtime_ns
        if (known := self._listings.get(prefix)) and known.changed == changed:
            return known
        listing = _Listing(changed if time.time_ns() - changed > _SETTLED_NS else 0, [], [], [])
        with os.scandir(path) as entries:
            for entry in entries:
                place = prefix + entry.name
                if entry.name == ".git":
                    listing.repositories.append(prefix)
                elif entry.is_dir(follow_symlinks=False):
                    listing.folders.append(f"{place}/")
                # A link to a folder is private if all that it would hold is.
                elif self._private.names(f"{place}/_" if _leads_to_folder(entry) else place):
                    listing.private.append(place)
        return listing


def status_of(path: Path) -> os.stat_result | None:
    """That of what a path leads to, if anything."""
    with suppress(OSError):
        return path.stat()
    return None


def identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def _leads_to_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_symlink() and os.path.isdir(entry)
