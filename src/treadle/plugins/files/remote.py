"""The file tools with an executor: fetch what a call needs, work on it here, and send it back.

So the tools behave the same everywhere. The other side needs bash, find, tar and base64.
"""

import asyncio
import base64
import io
import os
import posixpath
import secrets
import tarfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from shlex import quote

from treadle.errors import OutcomeUnknown, ToolError
from treadle.plugins.files.view import OUTSIDE, as_spelled
from treadle.plugins.workspace import Command, Executor

_MAX_FETCHED = 100_000_000
_PIECE = 60_000  # As base64, it must fit in a command.
_RESOLVE = """p=%s; rest=
until [ -e "$p" ] || [ -L "$p" ]; do rest="/${p##*/}$rest"; p=$(dirname "$p"); done
p=$(realpath "$p") && printf '%%s\\0%%s' "$(pwd -P)" "$p$rest"
"""


class Remote:
    """Made on the event loop. Its methods block, and are for the tool's thread."""

    def __init__(self, executor: Executor, command: Command) -> None:
        self._executor, self._command = executor, command
        self._loop = asyncio.get_running_loop()

    def locate(self, path: str) -> str:
        """Where a path really leads, from the workspace's root."""
        if len(path) > 4096 or "\0" in path or path.startswith("~/"):
            raise ToolError("That is not a valid path.")
        spelled = posixpath.join(".", *as_spelled(PurePosixPath(path).parts, self._names))
        root, _, real = os.fsdecode(self._output(_RESOLVE % quote(spelled))).partition("\0")
        if not PurePosixPath(real := posixpath.normpath(real)).is_relative_to(root):
            raise ToolError(f"{path[:300]}: {OUTSIDE}")
        return posixpath.relpath(real, root)

    def fetch(self, place: str, into: Path, *, deep: bool) -> None:
        """Copy its files and folders, and nothing that could lead out of `into`."""
        below = "-name .git -prune -o" if deep else "-maxdepth 1"
        find = f'find "$p" {below} \\( -type f -o -type d \\) -print0'
        pack = "tar -c --no-recursion --null -T - -f -"
        ignores = " ".join(quote(f"./{it}/.gitignore") for it in PurePosixPath(place).parents)
        script = f'p={quote(f"./{place}")}; [ -e "$p" ] || exit 0; {{ {find}; '
        script += (
            f"find {ignores} -type f -print0; :; }} | {pack}" if ignores else f":; }} | {pack}"
        )
        if not (data := self._output(script)):
            return
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
            for member in archive:
                if not (path := (into / member.name).resolve()).is_relative_to(into):
                    continue
                (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if not (member.isdir() or path.exists()) and (file := archive.extractfile(member)):
                    path.write_bytes(file.read())
                    path.chmod(member.mode & 0o200 | 0o400)

    def send(self, place: str, data: bytes) -> None:
        """The file is either as it was or wholly new."""
        path, folder = quote(f"./{place}"), quote(f"./{posixpath.dirname(place)}")
        draft = f"{folder}/.treadle-draft-{secrets.token_hex(8)}"
        try:  # The copy gives the draft the file's permissions.
            self._output(f"mkdir -p {folder} && {{ cp -p {path} {draft}; : >{draft}; }}")
            for at in range(0, len(data), _PIECE):
                piece = base64.b64encode(data[at : at + _PIECE]).decode()
                self._output(f"echo {piece} | base64 -d >>{draft}")
        except ToolError:
            with suppress(ToolError):
                self._output(f"rm -f {draft}")
            raise
        try:
            self._output(f"mv -f {draft} {path}")
        except ToolError as error:
            raise OutcomeUnknown(str(error)) from error

    def _names(self, parts: Sequence[str]) -> list[str]:
        folder = quote(posixpath.join(".", *parts, ""))
        found = self._output(f"find {folder} -mindepth 1 -maxdepth 1 -print0; :")
        return [posixpath.basename(it) for it in os.fsdecode(found).split("\0")]

    def _output(self, script: str) -> bytes:
        output = bytearray()

        def write(data: bytes) -> None:
            output.extend(data[: _MAX_FETCHED + 1 - len(output)])

        async def run() -> int:
            async with asyncio.timeout(60):
                return await self._executor.run(replace(self._command, text=text), write)

        text = f"set -o pipefail; (\n{script}\n) 2>/dev/null | base64 | head -c {_MAX_FETCHED + 1}"
        code = asyncio.run_coroutine_threadsafe(run(), self._loop).result()
        if len(output) > _MAX_FETCHED:
            raise ToolError("Too much lies there to fetch. Narrow the path, or use a command.")
        if code:
            raise ToolError(f"That cannot be done where the commands run (exit code {code}).")
        return base64.b64decode(output)
