"""The copy of a shared workspace that sandboxed commands see, for as long as the agent is open."""

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import lock_descriptor

from treadle.errors import ToolError
from treadle.plugins.kit import remove_tree
from treadle.plugins.workspace import Gate, Mirror, Workspace

_PREFIX = "treadle-copy-"


class WorkingCopy:
    """All the commands of one `Shell` share it. Its methods block, and any thread may call them."""

    def __init__(
        self, workspace: Workspace, gate: Callable[[Path], Gate], outside: Sequence[Path]
    ) -> None:
        """It is kept `outside` all the folders that commands can change."""
        workspace.require_room()
        # Not /tmp, which is often kept in memory.
        places = (os.environ.get("TMPDIR"), "/var/tmp", tempfile.gettempdir())
        parent = next(
            Path(it).resolve()
            for it in places
            if it
            and os.access(it, os.W_OK)
            and not any(map(Path(it).resolve().is_relative_to, outside))
        )
        _remove_abandoned(parent)
        home = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        handle = os.open(home, os.O_RDONLY)
        lock_descriptor(handle)  # The system's own cleaner spares a locked folder too.
        self.pid, self.folder = os.getpid(), workspace.folder
        self.remove = weakref.finalize(self, _remove, home, handle, self.pid)
        self.path = path = home / "files"
        path.mkdir()
        self._mirror = Mirror(workspace.folder, path, lambda: gate(path), workspace.disk)
        git = workspace.folder / ".git"
        self.has_git = git.is_dir() and not git.is_symlink()
        """Decided once, so that no command is ever free to swap that folder for a link."""
        if self.has_git:
            self._mirror.pinned = (".git",)
            (path / ".git").mkdir()
        self._lock = threading.Lock()
        self._running: dict[object, dict[str, str]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._running

    def begin(self, command: object) -> None:
        with self._lock:
            try:  # What has changed while nothing ran is no command's work.
                self._mirror.sync("in" if self._running else "reset")
            except OSError as error:
                raise ToolError(f"The command could not be started: {error}") from error
            self._running[command] = {}

    def sync(self, *, back: bool) -> None:
        """Show the user's changes to the running commands and, with `back`, theirs to the user."""
        with self._lock:
            try:
                held = self._mirror.sync("both" if back else "in") if self._running else {}
            except (OSError, ToolError) as error:
                held = {".": str(error)} if back else {}
            self.report(held)

    def report(self, held: dict[str, str]) -> None:
        """Tell all the running commands, since any of them may have made those changes."""
        for its_own in self._running.copy().values():
            its_own |= held

    def end(self, command: object) -> dict[str, str]:
        """The places that did not come back while it ran, and why."""
        with self._lock:
            return self._running.pop(command, {})


def _remove(home: Path, handle: int, pid: int) -> None:
    if os.getpid() == pid:  # A fork must leave its parent's.
        remove_tree(home)
    os.close(handle)


def _remove_abandoned(parent: Path) -> None:
    """Those of processes that were killed."""
    for files in parent.glob(f"{_PREFIX}*/files"):
        with suppress(OSError):
            handle = os.open(files.parent, os.O_RDONLY)
            try:
                is_ours = sys.platform != "win32" and os.fstat(handle).st_uid == os.geteuid()
                is_ours = is_ours and not files.parent.is_symlink()
                if is_ours and lock_descriptor(handle, blocking=False):
                    remove_tree(files.parent)
            finally:
                os.close(handle)
