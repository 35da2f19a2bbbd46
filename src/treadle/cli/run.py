"""`treadle run`."""

from pathlib import Path
from types import NoneType
from typing import Annotated

from cyclopts import Parameter

from treadle.cli.conversation import SessionOptions
from treadle.cli.inputs import attachment, piped_text
from treadle.cli.options import AgentName, AgentOptions
from treadle.errors import ConfigError
from treadle.types import Text


async def run(
    agent: AgentName,
    /,
    *message: str,
    attach: Annotated[tuple[Path, ...], Parameter(alias="-a", show_default=False)] = (),
    tool: str | None = None,
    json: bool = False,
    flags: SessionOptions = SessionOptions(),
    options: AgentOptions = AgentOptions(),
) -> int:
    """Send an agent one message.

    Args:
        message: What to say. Piped input comes before it. For a workflow, its input.
        attach: Add a file to the message: text, an image or a PDF. It may be repeated.
        tool: Make the model call this tool first.
        json: Print each event as a line of JSON, and then the result.
    """
    async with options.load(agent) as loaded:
        conversation = await flags.open(loaded, agent, options)
        conversation.check_principal(loaded.all_tools(below=True))
        content = [*map(attachment, attach)]
        if text := "\n\n".join(filter(str.strip, (piped_text(), " ".join(message).lstrip(" ")))):
            content.append(Text(text))
        if not content and loaded._driver.input_type is not NoneType:
            raise ConfigError(f"There is no message. Give one, or use `treadle chat {agent}`.")
        conversation.remember()
        session, asked = conversation.session, flags.options
        asked["force_tool"] = tool
        run = session.stream(content if attach else text, **asked)
        return await conversation.printer(json=json).finish(session, run)
