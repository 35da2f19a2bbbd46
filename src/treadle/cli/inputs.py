"""Files and piped input, as parts of a message."""

import sys
from collections.abc import AsyncIterator
from io import BytesIO, TextIOWrapper
from pathlib import Path
from threading import Timer

from msgspec.structs import replace

from treadle.cli.stderr import note
from treadle.errors import ConfigError
from treadle.tools.calling import call_maybe_async
from treadle.tools.results import media_in
from treadle.types import Content, Text

MAX_BYTES = 32 * 2**20
_PIPED = "The piped input"


def attachment(path: Path) -> Content:
    """An image or a PDF is known by its bytes, whatever its name."""
    try:
        with path.expanduser().open("rb") as file:
            data = _within_limit(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise ConfigError(f"Cannot attach {path}: {error.strerror}.") from error
    if media := media_in(data):
        return replace(media, name=path.name)
    return Text(f"The file {path.name}:\n\n{_as_text(data, str(path))}")


def piped_text() -> str:
    if sys.stdin.isatty():
        return ""
    hint = Timer(5, note, ["Waiting for piped input to end. If there is none, add </dev/null."])
    hint.start()
    try:
        data = sys.stdin.buffer.read(MAX_BYTES + 1)
    finally:
        hint.cancel()
    return _as_text(_within_limit(data, _PIPED), _PIPED)


async def piped_lines() -> AsyncIterator[str]:
    """Read on a daemon thread, with no buffer to lock, so that Ctrl-C can end the process."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        while data := await call_maybe_async(stdin.readline, MAX_BYTES + 1):
            for line in _as_text(_within_limit(data, _PIPED), _PIPED).split("\n"):
                yield line.strip()


def _within_limit(data: bytes, name: str) -> bytes:
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{name} is over {MAX_BYTES >> 20} MB. Send a part of it.")
    return data


def _as_text(data: bytes, name: str) -> str:
    try:
        return TextIOWrapper(BytesIO(data), encoding="utf-8-sig").read().rstrip("\n")
    except UnicodeDecodeError:
        raise ConfigError(
            f"{name} is not UTF-8 text. Convert it, or attach an image or a PDF as a file."
        ) from None
