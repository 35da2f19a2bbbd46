"""The one judge of what may be read from the user's folder, and what may land in it.

A *place* is a path from the folder's root, with `/` between its parts and no link on the way.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from importlib.machinery import all_suffixes
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple
from unicodedata import normalize

from treadle.errors import ToolError
from treadle.plugins.kit import Private, importable_in, reserved
from treadle.plugins.workspace import git
from treadle.plugins.workspace.entries import DRAFT, HEAD_BYTES, Entry
from treadle.plugins.workspace.survey import Findings, Identity, Survey, identity, status_of

Change = Literal["file", "link", "folder"]

OWN = "It is one of the agent's own files, such as its store of sessions, which tools cannot use."
_GIT = "Git's own files and hooks cannot be changed, because git runs them or what they name."
_PYTHON = "A Python installation cannot be changed, because Python runs its files as it starts."
_PROGRAM = "It cannot be changed, because the agent's own program runs it or was told to keep it."
_IMPORTED = (
    "This agent's own program imports from there, so Python files cannot be changed. "
    "The user can choose another workspace, or approval=True."
)
_MODULES = (*all_suffixes(), ".pth")
_PYTHON_STEMS = ("site-packages", "dist-packages", "conda-meta", "sitecustomize", "usercustomize")


class _Folder(NamedTuple):
    """What holds for all that is in a folder."""

    refusal: str
    run_by_git: frozenset[str]


class Gate:
    """It keeps what it learns of the folder, so make one for each call or each round of copying.

    Args:
        root: The user's folder.
        private: The names of private files.
        survey: Finds what else those files are named, and the repositories.
        copy: Where changes come from. A folder there may be a new repository or Python.
        kept: Further files and folders that must not change.
        guard_imports: Refuse modules where this program imports from.
    """

    def __init__(
        self,
        root: Path,
        private: Private,
        survey: Survey | None,
        *,
        copy: Path | None = None,
        kept: Iterable[Path] = (),
        guard_imports: bool = True,
    ) -> None:
        self.root, self.private = root, private
        self._survey = survey
        self._trees = (root, copy) if copy else (root,)
        self._kept = kept
        self._guard_imports = guard_imports
        self._folders: dict[str, _Folder] = {}
        self._shut_folders: dict[str, bool] = {}
        self._git_folders: dict[str, bool] = {}
        self.hidden = self._places(reserved("hidden", root))
        if "" in self.hidden:
            raise ToolError("The workspace is also the agent's store or skills. Keep them apart.")

    def hides(self, place: str) -> bool:
        """Whether it is Treadle's own, and so not there at all for a tool."""
        return DRAFT in place or (bool(self.hidden) and _within(_folded(place), self.hidden))

    def is_private(self, place: str, status: os.stat_result | None, head: bytes = b"") -> bool:
        """Whether a file may hold secrets: by its name, by another that it has, or by its start."""
        if not self.private.patterns:
            return False
        if self.private.names(place) or self.is_shut(place):
            return True
        is_alias = bool(status and identity(status) in self.secrets)
        return is_alias or self.private.finds_key(place, head[:HEAD_BYTES])

    def has_private(self, place: str) -> bool:
        """Whether the user's folder has a private file there."""
        with suppress(OSError, ToolError), Entry(None, f"{self.root}/{place}").file() as (file, _):
            return self.is_private(place, None, file.read(HEAD_BYTES))
        return os.path.lexists(self.root / place)  # Such as a link, which may lead to one.

    def was_secret(self, path: Path, head: bytes) -> bool:
        """Whether to withhold what a repository once had at that path."""
        place = os.path.relpath(path, self.root)
        return self.hides(place) or self.is_private(place, status_of(path), head)

    def private_paths(self) -> list[Path]:
        """The files that are private by their names, as the folder is now."""
        return [self.root / place for place in self._findings.private]

    def is_shut(self, place: str) -> bool:
        """Whether it is private for where it lies: in a git folder, or behind a link."""
        folder, _, name = place.rpartition("/")
        if folder not in self._shut_folders:
            status = status_of(self.root / folder)
            is_alias = bool(folder and status and identity(status) in self.secrets)
            self._shut_folders[folder] = is_alias or (bool(folder) and self.is_shut(folder))
        is_gits = self.is_git_folder(folder) and not git.is_history(name)
        shut = self._shut_folders[folder] or is_gits or self.is_git_object(place)
        return shut and bool(self.private.patterns)

    def is_git_folder(self, place: str) -> bool:
        if place not in self._git_folders:
            is_named = f"/{place}".endswith("/.git")  # It may be only half made.
            self._git_folders[place] = is_named or git.is_git_folder(f"{self.root}/{place}")
        return self._git_folders[place]

    def is_git_object(self, place: str) -> bool:
        """Those hold every private file that was ever committed, so a `History` picks from them."""
        folders = (place[: it.start()] for it in re.finditer("(^|/)objects(?=/)", place))
        return "objects/" in place and any(map(self.is_git_folder, folders))

    @cached_property
    def secrets(self) -> frozenset[Identity]:
        """The private files, and Treadle's own, whatever they are named."""
        own = filter(None, map(status_of, reserved("hidden", self.root)))
        return self._findings.secrets.union(map(identity, own))

    @cached_property
    def _findings(self) -> Findings:
        return self._survey.find() if self._survey else Findings()

    def refusal(self, place: str, change: Change = "file", *, approved: bool = False) -> str:
        """Why that must not be made, changed or removed, or nothing.

        Args:
            place: Where.
            change: What is put there, or is removed.
            approved: A person has seen this very change. Then only `.git` and what is
                Treadle's own are refused.
        """
        folded = _folded(place)
        parts = folded.split("/")

        def touches(places: frozenset[str]) -> bool:  # A link can stand in for a folder above.
            above = change != "folder" and any(it.startswith(f"{folded}/") for it in places)
            return above or _within(folded, places)

        if self.hides(place) or touches(self.hidden):
            return OWN
        if ".git" in parts:
            return _GIT
        if touches(self._programs):
            return _PROGRAM
        if approved:
            return ""
        if parts[-1] == "head" and change != "folder":  # It would make its folder a repository.
            return _GIT
        stems = {part.partition(".")[0] for part in parts}
        if parts[-1] == "pyvenv.cfg" or not stems.isdisjoint(_PYTHON_STEMS):
            return _PYTHON
        folder = self._folder(place if change == "folder" else place.rpartition("/")[0])
        if folder.refusal or touches(folder.run_by_git):
            return folder.refusal or _GIT
        if self._guard_imports and change != "folder":
            is_module = folded.endswith(_MODULES) and _within(folded, self._imported)
            if is_module or (change == "link" and touches(self._imported)):
                return _IMPORTED
        return ""

    def _folder(self, place: str) -> _Folder:
        if place not in self._folders:
            refusal, run = self._folder(place.rpartition("/")[0]) if place else ("", frozenset())
            folders = [f"{tree}/{place}" for tree in self._trees]
            if git.has_head(folders[0]) or git.is_git_folder(folders[-1]):
                refusal = _GIT
            elif place and self._is_python(place):
                refusal = _PYTHON
            elif not place or os.path.lexists(self.root / place / ".git"):
                run |= self._places(git.run_by_git(self.root / place))
            if not place:  # A repository further down may keep its hooks outside itself.
                for other in filter(None, self._findings.repositories):
                    run |= self._places(git.last_run_by_git(self.root / other))
            self._folders[place] = _Folder(refusal, run)
        return self._folders[place]

    def _is_python(self, place: str) -> bool:
        # A project may be its own virtual environment, and then only these folders are Python's.
        prefixes = (place, "") if place.lower() in ("bin", "lib", "lib64", "scripts") else (place,)
        marks = product(self._trees, prefixes, ("pyvenv.cfg", "conda-meta"))
        return any(os.path.lexists(f"{tree}/{prefix}/{mark}") for tree, prefix, mark in marks)

    @cached_property
    def _programs(self) -> frozenset[str]:
        python = [
            Path(prefix, part)
            for prefix in {sys.prefix, sys.base_prefix}
            for part in ("bin", "lib", "Scripts", "pyvenv.cfg")
        ]
        return self._places([*python, *reserved("program", self.root), *self._kept]) - {""}

    @cached_property
    def _imported(self) -> frozenset[str]:
        return self._places([*importable_in(self.root), *reserved("modules", self.root)])

    def _places(self, paths: Iterable[Path]) -> frozenset[str]:
        """Those that lie in the folder, and the links in it that lead to any of them."""
        root = _folded(self.root.as_posix()).rstrip("/") + "/"
        found = (_folded(it.as_posix()) + "/" for path in paths for it in _route(path))
        return frozenset(it[len(root) : -1] for it in found if it.startswith(root))


def _route(path: Path, links: int = 0) -> Iterator[Path]:
    """Where a path really leads, and each link that it goes through."""
    real = Path(path.anchor)
    for depth, part in enumerate(path.parts[1:], 2):
        real = real.parent if part == ".." else real / part
        if os.path.islink(real) and links < 40:
            yield real
            yield from _route(real.parent.joinpath(real.readlink(), *path.parts[depth:]), links + 1)
            return
    yield real


def _within(place: str, places: frozenset[str]) -> bool:
    while place and place not in places:
        place = place.rpartition("/")[0]
    return place in places


def _folded(place: str) -> str:
    """Equal for the names that macOS or Windows takes for the same."""
    # Windows drops the dots and spaces that end a name.
    parts = normalize("NFC", place.casefold()).split("/")
    return "/".join(part.rstrip(". ") or part for part in parts)
