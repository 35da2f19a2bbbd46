"""`treadle chat`."""

import sys
from contextlib import suppress

from treadle.cli.app import COMPLETED
from treadle.cli.conversation import Conversation, SessionOptions
from treadle.cli.inputs import piped_lines
from treadle.cli.options import AgentName, AgentOptions
from treadle.cli.slash_commands import Commands, LeaveChat
from treadle.concurrency.callbacks import resolved


async def chat(
    agent: AgentName = "assistant",
    /,
    *,
    flags: SessionOptions = SessionOptions(),
    options: AgentOptions = AgentOptions(),
) -> int:
    """Talk with an agent."""
    loaded = options.load(agent)
    try:
        conversation = await flags.open(loaded, agent, options)
        conversation.check_principal(loaded.all_tools(below=True))
        if own_chat := loaded.services.get("chat"):
            conversation.remember()
            await resolved(own_chat(conversation.session))
        elif sys.stdin.isatty() and sys.stdout.isatty():
            from treadle.cli.terminal_chat import TerminalChat

            await TerminalChat(conversation, await conversation.typed_before()).run()
        else:
            with suppress(LeaveChat):
                return await _piped(conversation)
    finally:
        await loaded.aclose(grace=0)
    return COMPLETED


async def _piped(chat: Conversation) -> int:
    """Each line is a message or a command. It stops at the first turn that does not complete."""
    output, code = chat.printer(), COMPLETED

    async def resume() -> None:
        nonlocal code
        code = await output.finish(chat.session)

    commands = Commands(chat, resume)
    async for line in piped_lines():
        if commands.is_command(line):
            output.display.line(await commands.run(line))
        elif line:
            run = chat.session.stream(commands.message(line), **chat.flags.options)
            code = await output.finish(chat.session, run)
        if code != COMPLETED:
            break
    return code
