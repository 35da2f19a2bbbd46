"""Limits on a sandbox. The kernel holds each process to them, and the totals are looked at."""

import os
import platform
import re
import shutil
import time
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import NamedTuple

from treadle.plugins.workspace import size_of

_RECOUNT_SECONDS = 30


class Limits(NamedTuple):
    memory: int
    processes: int
    disk: int

    def script(self, *, full: bool) -> str:
        """For a bash that sets them, and then becomes the command's. `$1` is the command."""
        limits = [f"-d {self.memory // 1024}", f"-f {0 if full else self.disk // 1024}", "-c 0"]
        # An older kernel would count all the user's processes, not only the sandbox's.
        if [int(it) for it in re.findall(r"\d+", platform.release())[:2]] >= [5, 14]:
            limits.append(f"-u {self.processes}")
        return "".join(f"ulimit {it} 2>&-; " for it in limits) + 'exec "$0" -c -- "$1"'

    def passed_by(self, reaper: int) -> str:
        """Which limit the processes below that one have passed together, or nothing."""
        pids, waiting, threads = [], [str(reaper)], 0
        while waiting and threads <= self.processes:
            pids.append(pid := waiting.pop())
            for path in glob(f"/proc/{pid}/task/*/children"):
                threads += 1
                with suppress(OSError):
                    waiting += Path(path).read_text().split()
        if threads > self.processes:
            return f"It ran more than {self.processes:,} processes and threads"
        # The first sum is quick, but counts shared memory once for each process.
        if all(
            _memory(pids[1:], *it) > self.memory
            for it in (("status", "VmRSS"), ("smaps_rollup", "Pss"))
        ):
            return f"It used more than {self.memory:,} bytes of memory"
        return ""


class DiskUse:
    """What one folder holds. It is counted again only if it may have passed the limit."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._size = self._free = 0
        self._counted_at = -float("inf")

    def is_over(self, *, idle: bool = False) -> bool:
        free = shutil.disk_usage(self._folder).free
        # Others may have freed as much as the folder took, so a count does not hold for ever.
        is_old = not idle and time.monotonic() - self._counted_at > _RECOUNT_SECONDS
        if is_old or not self._free or self._size + max(self._free - free, 0) > self._limit:
            self._size, self._free = size_of(self._folder, self._limit), free
            self._counted_at = time.monotonic()
        return self._size > self._limit


def _memory(pids: list[str], file: str, field: str) -> int:
    total = 0
    for pid in pids:
        with suppress(OSError):
            sizes = re.findall(
                rf"(?m)^{field}:\s*(\d+)", os.fsdecode(Path("/proc", pid, file).read_bytes())
            )
            total += 1024 * sum(map(int, sizes))
    return total
