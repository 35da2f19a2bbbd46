"""The `Files` plugin and its five tools."""

import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar
from weakref import WeakValueDictionary

from treadle.errors import ToolError
from treadle.plugins.files import text
from treadle.plugins.files.view import MAX_BYTES, View, read_all, require_size
from treadle.plugins.kit import PRIVATE, call_maybe_async, to_content
from treadle.plugins.workspace import HEAD_BYTES, Command, Entry, Gate, Workspace, as_workspace
from treadle.runtime import Host
from treadle.tools import Context, tool
from treadle.types import Content, Text

T = TypeVar("T")
_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_MAX_MEDIA_BYTES, _MAX_READ_BYTES = 5_000_000, 10_000_000_000


class Files:
    """Lets the model read, write, edit, list and search the files of one folder, and no others.

    Args:
        workspace: The folder, or a `Workspace`.
        shared: Let different principals use the folder. Otherwise it is the first one's.
        approval: Ask before each write and edit, and before a private file is read.
        read_only: Offer no tool that writes.
        private: Files that hold secrets, as in .gitignore. With no approval, they are refused.
    """

    def __init__(
        self,
        workspace: str | os.PathLike[str] | Workspace,
        *,
        shared: bool = False,
        approval: bool = False,
        read_only: bool = False,
        private: Sequence[str] = PRIVATE,
    ) -> None:
        self.workspace = as_workspace("Files", workspace, private, shared=shared)
        self._private = self.workspace.private
        self._approval = approval
        self._read_only = read_only
        # One for each workspace, or one of two edits at once would be lost.
        self._changing: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()

    def setup(self, host: Host) -> None:
        self.workspace.setup(host)
        asks = self._approval and self._is_private
        host.tool(tool(self.read_file, read_only=True, approval=asks))
        for reader in (self.list_files, self.search_files):
            host.tool(tool(reader, read_only=True))
        if not self._read_only:
            for writer in (self.write_file, self.edit_file):
                host.tool(tool(writer, approval=self._approval))

    async def read_file(
        self, context: Context, path: str, offset: int = 1, limit: int = 2000
    ) -> str | Content:
        """Read a text file, with line numbers, or look at an image or a PDF.

        Args:
            path: From the root of the workspace.
            offset: The first line.
            limit: The most lines.
        """

        def read(view: View, where: str) -> str | Content:
            with view.reach(where) as (entry, parts), entry.file() as (file, size):
                head = file.read(HEAD_BYTES)
                self._require_allowed(view, path, parts, entry, head)
                file.seek(0)
                if path.lower().endswith(_MEDIA) and size <= _MAX_MEDIA_BYTES:
                    media = to_content(file.read(size))[0]
                    if not isinstance(media, Text):
                        return media
                    file.seek(0)
                text.require_text(head, size)
                require_size(size, _MAX_READ_BYTES)
                return text.page(file, size, offset or 1, limit)

        return await self._do(read, context, path, "read")

    async def write_file(self, context: Context, path: str, content: str) -> str:
        """Create a file, with its folders, or replace all of one.

        Args:
            path: From the root of the workspace.
            content: All of its text.
        """

        def write(view: View, where: str) -> str:
            with view.reach(where, "create") as (entry, parts):
                status = entry.status()
                old = read_all(entry) if status and status.st_size <= MAX_BYTES else b""
                if status:
                    self._require_allowed(view, path, parts, entry, old)
                require_size(len(data := text.rewritten(old, content)))
                entry.write(data)
            return f"{'Replaced' if status else 'Created'} {path} ({len(data):,} bytes)."

        return await self._do(write, context, path, "change")

    async def edit_file(
        self, context: Context, path: str, old_text: str, new_text: str, replace_all: bool = False
    ) -> str:
        """Replace exact text in a file.

        Args:
            path: From the root of the workspace.
            old_text: Text that is in the file exactly once, without line numbers.
            new_text: What to put in its place.
            replace_all: Replace it wherever it is.
        """

        def edit(view: View, where: str) -> str:
            with view.reach(where, "change") as (entry, parts):
                self._require_allowed(view, path, parts, entry, old := read_all(entry))
                text.require_text(old, len(old))
                data, count = text.edited(old, old_text, new_text, replace_all)
                entry.write(data)
            return f"Edited {path} in {count} place{'s' * (count > 1)}."

        return await self._do(edit, context, path, "change")

    async def list_files(self, context: Context, path: str = ".", glob: str = "") -> str:
        """List a folder or, with a glob, find files at any depth, except those that git ignores.

        Args:
            path: The folder, from the root of the workspace.
            glob: Such as `*.py` or `src/**/test_*`.
        """
        from treadle.plugins.files.search import listing

        return await self._do(
            partial(listing, glob=glob), context, path, "walk" if glob else "read"
        )

    async def search_files(
        self,
        context: Context,
        pattern: str,
        path: str = ".",
        glob: str = "",
        ignore_case: bool = False,
    ) -> str:
        """Find the lines that match a regular expression, except in files that git ignores.

        Args:
            pattern: In RE2 syntax, within one line.
            path: A folder or file, from the root of the workspace.
            glob: Only files like this, such as `*.py`, or `!*.md` for all others.
            ignore_case: Match upper and lower case alike.
        """
        from treadle.plugins.files.search import matches

        def search(view: View, where: str) -> str:
            return matches(view, pattern, where, glob, ignore_case)

        return await self._do(search, context, path, "walk")

    async def _do(
        self,
        work: Callable[[View, str], T],
        context: Context,
        path: str,
        use: Literal["read", "walk", "change"],
    ) -> T:
        """Do a tool's work on a thread, in the place where the caller's commands act."""
        workspace = self.workspace
        name = await workspace.enter(context)
        changing = self._changing.setdefault(name, threading.Lock())

        def here() -> T:
            root = workspace.path_of(name)
            gate = workspace.own_gate(root) if name else workspace.gate()
            with changing if use == "change" else nullcontext():
                return work(View(root, gate, approval=self._approval), path)

        def elsewhere() -> T:
            with (
                changing if use == "change" else nullcontext(),
                tempfile.TemporaryDirectory() as folder,
            ):
                root, place = Path(folder).resolve(), remote.locate(path)
                remote.fetch(place, root, deep=use == "walk")
                view = View(root, Gate(root, self._private, None), approval=self._approval)
                result = work(view, place + "/" * path.endswith("/"))
                if use == "change":
                    remote.send(place, (root / place).read_bytes())
                return result

        if workspace.executor:
            from treadle.plugins.files.remote import Remote

            remote = Remote(workspace.executor, Command("", context, workspace=name))
        result: T = await call_maybe_async(elsewhere if workspace.executor else here)
        return result

    async def _is_private(self, path: str) -> bool:
        return self._private.names(path)

    def _require_allowed(
        self, view: View, path: str, parts: Sequence[str], entry: Entry, content: bytes
    ) -> None:
        """A person has agreed only if the path that they saw, and not a link, says what it is."""
        if self._approval and self._private.names(path):
            return
        if view.gate.is_private("/".join(parts), entry.status(), content):
            raise ToolError("It is private, since it may hold secrets. Ask the user what you need.")
