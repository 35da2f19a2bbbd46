"""A chat's slash commands."""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from treadle.cli.conversation import Conversation
from treadle.cli.inputs import attachment
from treadle.cli.text import tool_list
from treadle.cli.turns import OVER, charges_of, spending, status_of
from treadle.concurrency.callbacks import resolved
from treadle.errors import ConfigError, unknown_name
from treadle.models.providers import provider_named
from treadle.types import Content, Text
from treadle.types.data import new_id

_COMMAND = re.compile(r"/([\w:-]+)(?:\s+(.*))?", re.DOTALL)


class LeaveChat(Exception):
    """The user wants to end the chat."""


class Commands:
    """Each built-in command takes the rest of its line, and returns what to print."""

    def __init__(
        self, conversation: Conversation, resume: Callable[[], Awaitable[None] | None]
    ) -> None:
        self.chat = conversation
        self._carry_on = resume
        self._attached: list[Content] = []
        self._built_in = {
            "new": (self._new, "Start a new session."),
            "undo": (self._undo, "Go on in a copy of the session without its last turn."),
            "model": (self._model, "Show the model, or switch: /model NAME [BASE_URL]."),
            "tools": (self._tools, "List the tools."),
            "attach": (self._attach, "Add a file to the next message: /attach PATH."),
            "cost": (self._cost, "Show the session's id, tokens and cost."),
            "resume": (self._resume, "Carry on a turn that crashed or failed."),
            "help": (self._help, "List the commands."),
            "exit": (self._exit, "Leave the chat."),
        }

    @property
    def summaries(self) -> dict[str, str]:
        added = {name: command.help for name, command in self.chat.agent.commands.items()}
        return {name: summary for name, (_, summary) in self._built_in.items()} | added

    @staticmethod
    def is_command(line: str) -> bool:
        """Whether a line is a command, which `/etc/hosts is missing` is not."""
        return bool(_COMMAND.fullmatch(line))

    async def run(self, line: str) -> str:
        match = _COMMAND.fullmatch(line)
        assert match
        name, rest = match[1], (match[2] or "").strip()
        if added := self.chat.agent.commands.get(name):
            return await resolved(added.run(self.chat.session, rest)) or ""
        if name not in self._built_in:
            raise ConfigError(unknown_name("command", name, self.summaries))
        return await self._built_in[name][0](rest)

    def message(self, text: str) -> str | list[Content]:
        """The text, with the files that were attached for it."""
        attached, self._attached = self._attached, []
        self.chat.remember()
        return [*attached, Text(text)] if attached else text

    async def _new(self, _: str) -> str:
        chat = self.chat
        id = None if chat.flags.no_save else new_id()
        chat.session = chat.agent.session(id, principal=chat.launch.principal)
        return "This is a new session."

    async def _undo(self, _: str) -> str:
        old = self.chat.session
        if not (await old.state()).turns:
            return "There is nothing to undo."
        self.chat.session = await old.fork(-1)
        self.chat.remember()
        kept = f" It is still in session {old.id}." if self.chat.saved else ""
        return f"The last turn is forgotten, though what its tools did stands.{kept}"

    async def _model(self, rest: str) -> str:
        if rest:
            name, _, url = rest.partition(" ")
            elsewhere = ":" in name and provider_named(name.partition(":")[0])
            self.chat.use_model(
                name, url.strip() or (None if elsewhere else self.chat.launch.base_url)
            )
        ref = self.chat.agent.current_model.ref
        return f"The model is {ref.name}{f', at {ref.base_url}' if ref.base_url else ''}."

    async def _tools(self, _: str) -> str:
        return tool_list(await self.chat.agent.available_tools(self.chat.launch.principal))

    async def _attach(self, path: str) -> str:
        if not path:
            raise ConfigError("Name the file: /attach PATH.")
        self._attached.append(attachment(Path(path.strip("'\""))))
        return "It will go with your next message."

    async def _cost(self, _: str) -> str:
        session = self.chat.session
        spent = spending(charges_of(await session.state())) or "no tokens were reported"
        return f"Session {session.id}: {spent}."

    async def _resume(self, _: str) -> str:
        if status_of(await self.chat.session.state()) in OVER:
            return "There is no turn to resume."
        await resolved(self._carry_on())
        return ""

    async def _help(self, _: str) -> str:
        return "\n".join(f"/{name:<10}{summary}" for name, summary in self.summaries.items())

    async def _exit(self, _: str) -> str:
        raise LeaveChat
