"""The audit trail: a record of every call, refused ones too."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from treadle.errors import ConfigError
from treadle.plugins.kit import call_maybe_async, reserve
from treadle.runtime import Host
from treadle.types import AuditRecord


class Audit:
    """Sends each `AuditRecord` to a JSON Lines file or to a callback, sync or async.

    Args:
        to: The file's path, or the callback.
    """

    def __init__(self, to: str | os.PathLike[str] | Callable[[AuditRecord], object]) -> None:
        self._to = to if callable(to) else Path(to).expanduser().absolute()

    def setup(self, host: Host) -> None:
        if callable(self._to):
            host.on_audit(self._to)
            return
        reserve(self._to)
        host.on_start(self._check)
        host.on_audit(self._write)

    async def _check(self) -> None:
        """No call runs unless its record has somewhere to go."""
        try:
            await call_maybe_async(self._append, b"")
        except OSError as error:
            raise ConfigError(f"The audit file cannot be written: {error}") from error

    async def _write(self, record: AuditRecord) -> None:
        await call_maybe_async(self._append, msgspec.json.encode(record) + b"\n")

    def _append(self, line: bytes) -> None:
        # Opened anew and written at once, so that the file can be rotated and shared.
        assert isinstance(self._to, Path)
        with open(self._to, "ab", opener=partial(os.open, mode=0o600)) as file:
            file.write(line)
