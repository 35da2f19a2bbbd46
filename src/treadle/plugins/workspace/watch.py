"""What has changed in a folder, told by Linux's inotify, so that nobody need look at every file.

The kernel queues an event before the change returns, so `changes` is complete when it is asked.
The libraries for this deliver on a thread of their own, which gives no such moment.
"""

import ctypes
import os
import re
import struct
import sys
from contextlib import suppress
from pathlib import Path

from treadle.plugins.workspace.entries import Folder

_MOVED_SELF, _OVERFLOW, _IGNORED = 0x800, 0x4000, 0x8000
_EVENTS = _MOVED_SELF | 0x3CE  # And an entry is written, touched, moved, made or removed.
_HEADER = struct.Struct("iIII")
# On any other, such as NFS or a virtual machine's share, changes can come unannounced.
_LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay")


class Watch:
    """Where it cannot know, it says that everything has changed."""

    def __init__(self, root: Path) -> None:
        self._places: dict[int, str] = {}
        self._handle = -1
        self._libc: ctypes.CDLL
        if sys.platform == "linux" and _is_local(root):
            self._libc = ctypes.CDLL(None)
            self._handle = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def add(self, place: str, folder: Folder) -> None:
        """Watch a folder's own entries. Call it before listing them."""
        if self._handle >= 0:
            path = f"/proc/self/fd/{folder.handle}".encode()
            if (number := self._libc.inotify_add_watch(self._handle, path, _EVENTS)) < 0:
                self.close()  # The user's limit on watches is reached.
            self._places[number] = place

    def changes(self) -> set[str]:
        """The places that have changed since it was last asked. A folder stands for all in it."""
        changed = set()
        with suppress(BlockingIOError):
            while self._handle >= 0:
                events, at = os.read(self._handle, 1 << 16), 0
                while at < len(events):
                    number, mask, _, length = _HEADER.unpack_from(events, at)
                    at += _HEADER.size + length
                    name = os.fsdecode(events[at - length : at].rstrip(b"\0"))
                    if mask & _OVERFLOW:
                        changed.add("")
                    elif mask & _IGNORED:
                        changed.add(self._places.pop(number, ""))
                    elif mask & _MOVED_SELF:
                        changed.add(self._places.get(number, ""))
                    elif name:
                        changed.add(f"{self._places.get(number, '')}/{name}".lstrip("/"))
        return changed if self._handle >= 0 else {""}

    def close(self) -> None:
        handle, self._handle = self._handle, -1
        if handle >= 0:
            os.close(handle)

    __del__ = close


def _is_local(root: Path) -> bool:
    """Whether the file system that holds it, and each that is mounted in it, is this machine's."""
    kinds = {}
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).split("\n")[:-1]:
        _, point, kind = line.split(" ")[:3]
        kinds[Path(re.sub(r"\\(\d{3})", lambda code: chr(int(code[1], 8)), point))] = kind
    holder = [kinds[it] for it in (root, *root.parents) if it in kinds][:1]
    return all(it in _LOCAL for it in holder + [kinds[it] for it in kinds if root in it.parents])
