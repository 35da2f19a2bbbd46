"""The `Files` plugin and its five tools."""

import os
import threading
from collections.abc import Sequence

from treadle.errors import ToolError
from treadle.plugins.files import text
from treadle.plugins.files.workspace import HEAD_BYTES, MAX_BYTES, Workspace, require_size
from treadle.plugins.kit import PRIVATE, Private, to_content
from treadle.runtime import Host, Turn
from treadle.tools import Context, tool
from treadle.types import Content, Text

_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_MAX_MEDIA_BYTES, _MAX_READ_BYTES = 5_000_000, 10_000_000_000


class Files:
    """Lets the model read, write, edit, list and search the files of one folder, and no others.

    Args:
        workspace: The folder.
        approval: Ask before each write and edit, and before a private file is read.
        read_only: Offer no tool that writes.
        private: Files that hold secrets, as in .gitignore. With no approval, they are refused.
    """

    def __init__(
        self,
        workspace: str | os.PathLike[str],
        *,
        approval: bool = False,
        read_only: bool = False,
        private: Sequence[str] = PRIVATE,
    ) -> None:
        self._workspace = Workspace(workspace, guard_imports=not approval)
        self._private = Private(private)
        self._approval = approval
        self._read_only = read_only
        self._changing = threading.Lock()  # Or one of two edits at once would be lost.

    def setup(self, host: Host) -> None:
        asks = self._approval and self._is_private
        host.tool(tool(self.read_file, read_only=True, approval=asks))
        for reader in (self.list_files, self.search_files):
            host.tool(tool(reader, read_only=True))
        if not self._read_only:
            for writer in (self.write_file, self.edit_file):
                host.tool(tool(writer, approval=self._approval))

    def read_file(
        self, context: Context, path: str, offset: int = 1, limit: int = 2000
    ) -> str | Content:
        """Read a text file, with line numbers, or look at an image or a PDF.

        Args:
            path: From the root of the workspace.
            offset: The first line.
            limit: The most lines.
        """
        with self._view(context).reach(path) as (entry, parts), entry.file() as (file, size):
            head = file.read(HEAD_BYTES)
            self._require_allowed(path, parts, head)
            file.seek(0)
            if path.lower().endswith(_MEDIA) and size <= _MAX_MEDIA_BYTES:
                media = to_content(file.read(size))[0]
                if not isinstance(media, Text):
                    return media
                file.seek(0)
            text.require_text(head, size)
            require_size(size, _MAX_READ_BYTES)
            return text.page(file, size, offset or 1, limit)

    def write_file(self, context: Context, path: str, content: str) -> str:
        """Create a file, with its folders, or replace all of one.

        Args:
            path: From the root of the workspace.
            content: All of its text.
        """
        with self._changing, self._view(context).reach(path, "create") as (entry, parts):
            status = entry.status()
            old = entry.read() if status and status.st_size <= MAX_BYTES else b""
            if status:
                self._require_allowed(path, parts, old)
            entry.write(data := text.rewritten(old, content))
        return f"{'Replaced' if status else 'Created'} {path} ({len(data):,} bytes)."

    def edit_file(
        self, context: Context, path: str, old_text: str, new_text: str, replace_all: bool = False
    ) -> str:
        """Replace exact text in a file.

        Args:
            path: From the root of the workspace.
            old_text: Text that is in the file exactly once, without line numbers.
            new_text: What to put in its place.
            replace_all: Replace it wherever it is.
        """
        with self._changing, self._view(context).reach(path, "change") as (entry, parts):
            self._require_allowed(path, parts, old := entry.read())
            text.require_text(old, len(old))
            data, count = text.edited(old, old_text, new_text, replace_all)
            entry.write(data)
        return f"Edited {path} in {count} place{'s' * (count > 1)}."

    def list_files(self, context: Context, path: str = ".", glob: str = "") -> str:
        """List a folder or, with a glob, find files at any depth, except those that git ignores.

        Args:
            path: The folder, from the root of the workspace.
            glob: Such as `*.py` or `src/**/test_*`.
        """
        from treadle.plugins.files.search import listing

        return listing(self._view(context), path, glob)

    def search_files(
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

        return matches(self._view(context), self._private, pattern, path, glob, ignore_case)

    def _view(self, context: Context) -> Workspace:
        # The store has other people's sessions, and even opening a SQLite file drops its locks.
        return self._workspace.hiding(Turn.of(context).store.files)

    async def _is_private(self, path: str) -> bool:
        return self._private.names(path)

    def _require_allowed(self, path: str, parts: Sequence[str], content: bytes) -> None:
        """A person has agreed only if the path that they saw, and not a link, says what it is."""
        if self._approval and self._private.names(path):
            return
        is_key = self._private.patterns and text.holds_key(content[:HEAD_BYTES])
        if is_key or self._private.names("/".join(parts)):
            raise ToolError("It is private, since it may hold secrets. Ask the user what you need.")
