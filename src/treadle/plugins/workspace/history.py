"""A repository as commands see it: its whole history, less what private files ever held.

The user's objects are never copied. Git packs those that a branch, a tag or the index leads to, so
what an amended commit or an unstaged file has left behind stays out too.
"""

import os
import re
import shutil
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treadle.plugins.workspace.entries import reach
from treadle.plugins.workspace.gate import Gate
from treadle.plugins.workspace.git import git

_HARMLESS = re.compile(
    r"(core)\.(repositoryformatversion|bare|filemode|symlinks|ignorecase|autocrlf|eol|worktree)"
    r"|(extensions)\.(objectformat|refstorage)"
)
_NOTICE = b"[This file is private, so commands cannot see it.]\n"
_STAND_IN = zlib.compress(b"blob %d\0%b" % (len(_NOTICE), _NOTICE))
"""It is stored under a private file's id, since `git log -p` would stop at a missing one."""
_MAX_KEY_BYTES = 20_000
"""A larger file of the past is judged by its name alone."""
_BATCH = 2000
_NEW = ("--all", "--ignore-missing", "--stdin")
"""All commits but those that the input rules out."""
_LIST_OBJECTS = ("rev-list", "--objects", "--indexed-objects", "--no-object-names")
_LIST_CHANGES = ("diff-tree", "-r", "-c", "-z", "--root", "--no-commit-id", "--stdin")


class History:
    """Keeps one git folder of the copy up to date.

    Args:
        root: The user's folder.
        copy: Its copy, in a folder that no command can reach.
        place: Where the git folder is in each.
    """

    def __init__(self, root: Path, copy: Path, place: str) -> None:
        self._folder, self._copy, self._place = root / place, copy, place
        self._tips: list[str] = []
        self._withheld: dict[str, bool] = {}
        """For each object that has been judged."""

    def update(self, gate: Gate) -> None:
        """Add the objects that are new."""
        tips = self._git("rev-parse", "--all", "--revs-only", "HEAD").split()
        known = [f"^{it}" for it in self._tips]
        listed = self._git(*_LIST_OBJECTS, "--missing=allow-any", *_NEW, lines=known).split()
        new = [id for id in listed if id not in self._withheld]
        if verdicts := dict(self._judged(new, self._paths(known), gate) if new else ()):
            self._write(verdicts)
        self._tips, self._withheld = tips, self._withheld | verdicts

    def rewritten(self, name: str, gate: Gate) -> bytes | None:
        """What the copy has in place of that file of the git folder, if it has another."""
        if name == "config":
            return self._settings()
        return self._index(gate) if name == "index" and any(self._withheld.values()) else None

    def _paths(self, known: list[str]) -> dict[str, set[Path]]:
        """Each path that a content has had, since `.env` may have been renamed `.env.example`."""
        commits = self._git("rev-list", *_NEW, lines=known).split()
        changes = self._git(*_LIST_CHANGES, lines=commits).split("\0")
        pairs = [*zip(changes[::2], changes[1::2], strict=False), *self._staged()]
        top, paths = self._top(), defaultdict(set)
        for about, path in pairs:
            paths[about.split()[-2]].add(top / path)
        return paths

    def _top(self) -> Path:
        return (self._folder / (self._git("config", "core.worktree").strip() or "..")).resolve()

    def _staged(self) -> list[tuple[str, str]]:
        """The mode, id and stage of each entry of the index, and its path."""
        return re.findall(r"([^\t]+)\t([^\0]+)\0", self._git("ls-files", "-sz"))

    def _judged(
        self, ids: list[str], paths: dict[str, set[Path]], gate: Gate
    ) -> Iterator[tuple[str, bool]]:
        """Each object, and whether to withhold it, as content with no path always is."""
        # A committed file may since have been moved to a private name that git does not track.
        private = set(map(_content_now, gate.private_paths())) - {b""}
        for start in range(0, len(ids), _BATCH):
            listed = self._git("cat-file", "--batch-check", lines=ids[start : start + _BATCH])
            rows = re.findall(r"(\w+) (\w+) (\d+)\n", listed)
            blobs = {id: int(size) for id, kind, size in rows if kind == "blob" and size != "0"}
            heads = self._contents({id: it for id, it in blobs.items() if it <= _MAX_KEY_BYTES})
            for id, _, _ in rows:
                head, places = heads.get(id, b""), paths.get(id, ())
                public = [it for it in places if not gate.was_secret(it, head)]
                is_secret = head in private or len(public) < len(places) or not places
                # What a public file holds now is in plain sight, as when it was copied to `.env`.
                in_sight = is_secret and head and head in map(_content_now, public)
                yield id, id in blobs and is_secret and not in_sight

    def _contents(self, sizes: dict[str, int]) -> dict[str, bytes]:
        data = os.fsencode(self._git("cat-file", "--batch=", lines=list(sizes)))
        contents, at = {}, 0
        for id, size in sizes.items():  # Each has a line end before it, and one after.
            contents[id], at = data[at + 1 : at + 1 + size], at + size + 2
        return contents

    def _write(self, verdicts: dict[str, bool]) -> None:
        """Git works beside the copy, since a command could swap a link in under it there."""
        with tempfile.TemporaryDirectory(dir=self._copy.parent) as name:
            objects = Path(name)
            for folder in ("info", "pack"):
                (objects / folder).mkdir()
            (objects / "info/alternates").write_bytes(os.fsencode(self._folder / "objects"))
            shown = [id for id, withheld in verdicts.items() if not withheld]
            pack = ("pack-objects", "--window=0", f"{name}/pack/pack")
            self._git(*pack, lines=shown, GIT_OBJECT_DIRECTORY=name)
            for id in filter(verdicts.__getitem__, verdicts):
                (objects / id[:2]).mkdir(exist_ok=True)
                (objects / id[:2] / id[2:]).write_bytes(_STAND_IN)
            for file in sorted({*objects.glob("*/*")} - {objects / "info/alternates"}):
                parts = Path(self._place, "objects", file.relative_to(objects)).parts
                with reach(self._copy, parts, create=True) as entry:
                    os.replace(file, entry.name, dst_dir_fd=entry.folder)

    def _settings(self) -> bytes:
        """As much of `config` as git needs to read the repository."""
        # A copy's files have other inodes, so git would otherwise read them all for each status.
        lines = ["[core]", "checkStat = minimal", "trustctime = false"]
        for entry in self._git("config", "-lz", "--file", "config").split("\0"):
            key, _, value = entry.partition("\n")
            if _HARMLESS.fullmatch(key) and re.fullmatch(r"[\w./ -]+", value):
                section, _, name = key.partition(".")
                lines += [f"[{section}]", f"{name} = {value}"]
        return os.fsencode("\n".join([*lines, ""]))

    def _index(self, gate: Gate) -> bytes:
        """With the private files marked, so that git takes none of them for deleted."""
        with tempfile.TemporaryDirectory() as folder:
            index = shutil.copyfile(self._folder / "index", f"{folder}/index")
            held = [path for about, path in self._staged() if self._withheld.get(about.split()[1])]
            top = self._top()
            paths = [it for it in held if gate.was_secret(top / it, _content_now(top / it))]
            mark = ("update-index", "--no-split-index", "--skip-worktree", "--stdin")
            self._git(*mark, lines=paths, GIT_INDEX_FILE=index)
            return Path(index).read_bytes()

    def _git(self, *words: str, lines: list[str] | None = None, **env: str) -> str:
        where = ("--git-dir=.", "--work-tree=.", "--no-replace-objects")
        no_hooks = ("-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
        return git(self._folder, *where, *no_hooks, *words, lines=lines or (), **env)


def _content_now(path: Path) -> bytes:
    """Nothing, unless it is a file small enough to be judged by its content."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= _MAX_KEY_BYTES:
            return path.read_bytes()
    return b""
