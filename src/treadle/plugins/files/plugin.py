"""The `Files` plugin and its five tools."""

import os
import threading

from treadle.plugins.files import text
from treadle.plugins.files.workspace import MAX_BYTES, Workspace
from treadle.plugins.kit import to_content
from treadle.runtime import Host
from treadle.tools import tool
from treadle.types import Content, Text

_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".pdf")
_MAX_MEDIA_BYTES = 5_000_000


class Files:
    """Lets the model read, write, edit, list and search the files of one folder, and no others.

    Args:
        workspace: The folder.
        approval: Ask before each write and edit.
        read_only: Offer no tool that writes.
    """

    def __init__(
        self, workspace: str | os.PathLike[str], *, approval: bool = False, read_only: bool = False
    ) -> None:
        self._workspace = Workspace(workspace)
        self._approval = approval
        self._read_only = read_only
        self._changing = threading.Lock()  # Or one of two edits at once would be lost.

    def setup(self, host: Host) -> None:
        for reader in (self.read_file, self.list_files, self.search_files):
            host.tool(tool(reader, read_only=True))
        if not self._read_only:
            for writer in (self.write_file, self.edit_file):
                host.tool(tool(writer, approval=self._approval))

    def read_file(self, path: str, offset: int = 1, limit: int = 2000) -> str | Content:
        """Read a text file, with line numbers, or look at an image or a PDF.

        Args:
            path: From the root of the workspace.
            offset: The first line.
            limit: The most lines.
        """
        with self._workspace.reach(path) as (entry, _):
            data = entry.read()
            if path.lower().endswith(_MEDIA) and len(data) <= _MAX_MEDIA_BYTES:
                media = to_content(data)[0]
                if not isinstance(media, Text):
                    return media
            return text.page(text.require_text(data), offset or 1, limit)

    def write_file(self, path: str, content: str) -> str:
        """Create a file, with its folders, or replace all of one.

        Args:
            path: From the root of the workspace.
            content: All of its text.
        """
        with self._changing, self._workspace.reach(path, change=True, create=True) as (entry, _):
            status = entry.status()
            old = entry.read() if status and status.st_size <= MAX_BYTES else b""
            entry.write(data := text.rewritten(old, content))
        return f"{'Replaced' if status else 'Created'} {path} ({len(data):,} bytes)."

    def edit_file(self, path: str, old_text: str, new_text: str, replace_all: bool = False) -> str:
        """Replace exact text in a file.

        Args:
            path: From the root of the workspace.
            old_text: Text that is in the file exactly once, without line numbers.
            new_text: What to put in its place.
            replace_all: Replace it wherever it is.
        """
        with self._changing, self._workspace.reach(path, change=True) as (entry, _):
            old = text.require_text(entry.read())
            data, count = text.edited(old, old_text, new_text, replace_all)
            entry.write(data)
        return f"Edited {path} in {count} place{'s' * (count > 1)}."

    def list_files(self, path: str = ".", glob: str = "") -> str:
        """List a folder or, with a glob, find files at any depth, except those that git ignores.

        Args:
            path: The folder, from the root of the workspace.
            glob: Such as `*.py` or `src/**/test_*`.
        """
        from treadle.plugins.files.search import listing

        return listing(self._workspace, path, glob)

    def search_files(
        self, pattern: str, path: str = ".", glob: str = "", ignore_case: bool = False
    ) -> str:
        """Find the lines that match a regular expression, except in files that git ignores.

        Args:
            pattern: In RE2 syntax.
            path: A folder or file, from the root of the workspace.
            glob: Only files like this, such as `*.py`.
            ignore_case: Match upper and lower case alike.
        """
        from treadle.plugins.files.search import matches

        return matches(self._workspace, pattern, path, glob, ignore_case)
