"""`treadle run`."""

import mimetypes
import sys
from io import BytesIO, TextIOWrapper
from pathlib import Path
from threading import Timer
from typing import Annotated

from cyclopts import Parameter

from treadle.cli.conversation import NO_FLAGS, Flags
from treadle.cli.launches import Launch
from treadle.cli.options import NO_OPTIONS, AgentName, AgentOptions
from treadle.cli.problems import note
from treadle.cli.turns import Output
from treadle.errors import ConfigError
from treadle.types import Content, File, Image, Text

MAX_INPUT_BYTES = 32 * 2**20


async def run(
    agent: AgentName,
    /,
    *message: str,
    attach: Annotated[tuple[Path, ...], Parameter(alias="-a", show_default=False)] = (),
    tool: str | None = None,
    json: bool = False,
    flags: Flags = NO_FLAGS,
    options: AgentOptions = NO_OPTIONS,
) -> int:
    """Send an agent one message.

    Args:
        message: What to say. Piped input comes before it.
        attach: Add a file to the message: text, an image or a PDF. It may be repeated.
        tool: Make the model call this tool first.
        json: Print each event as a line of JSON, and then the result.
    """
    async with options.load(agent) as loaded:
        conversation = await flags.open(loaded, Launch.of(agent, options))
        conversation.check_principal(loaded.runtime.demanding_tools())
        content = [*map(attachment, attach)]
        if text := "\n\n".join(filter(str.strip, (_piped(), " ".join(message).lstrip(" ")))):
            content.append(Text(text))
        if not content:
            raise ConfigError(f"There is no message. Give one, or use `treadle chat {agent}`.")
        conversation.remember()
        output = Output(loaded.store if conversation.saved else None, json=json)
        session, run_options = conversation.session, flags.options
        run_options["force_tool"] = tool
        return await output.finish(session, session.stream(content, **run_options))


def attachment(path: Path) -> Content:
    try:
        with path.expanduser().open("rb") as file:
            data = _within_limit(file.read(MAX_INPUT_BYTES + 1), str(path))
    except OSError as error:
        raise ConfigError(f"Cannot attach {path}: {error.strerror}.") from error
    kind = mimetypes.guess_type(path)[0] or ""
    if kind in ("image/png", "image/jpeg", "image/gif", "image/webp"):
        return Image(data, kind, name=path.name)
    if kind == "application/pdf":
        return File(data, kind, name=path.name)
    return Text(f"The file {path.name}:\n\n{_as_text(data, str(path))}")


def _piped() -> str:
    if sys.stdin.isatty():
        return ""
    hint = Timer(5, note, ["Waiting for piped input to end. If there is none, add </dev/null."])
    hint.start()
    try:
        data = _within_limit(sys.stdin.buffer.read(MAX_INPUT_BYTES + 1), "The piped input")
    finally:
        hint.cancel()
    return _as_text(data, "The piped input")


def _within_limit(data: bytes, name: str) -> bytes:
    if len(data) > MAX_INPUT_BYTES:
        raise ConfigError(f"{name} is over {MAX_INPUT_BYTES >> 20} MB. Send a part of it.")
    return data


def _as_text(data: bytes, name: str) -> str:
    try:
        return TextIOWrapper(BytesIO(data), encoding="utf-8-sig").read().rstrip("\n")
    except UnicodeDecodeError:
        raise ConfigError(
            f"{name} is not UTF-8 text. Convert it, or use --attach for an image or a PDF."
        ) from None
