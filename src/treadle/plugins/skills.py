"""Lists skills in the system prompt, and lets the model load one when it needs it."""

import os
from contextlib import suppress
from typing import Any

from treadle.errors import ConfigError
from treadle.plugins.kit import unknown_name
from treadle.prompts import Prompt, Skill, UseSkillTool, load_skills, render
from treadle.runtime import Host, Session


class Skills:
    """A body arrives as a tool's result, so the cached prefix of the conversation holds.

    Args:
        folder: A folder of skills, one skill's path, or a `Skill`.
        more: Further ones.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | Skill, *more: str | os.PathLike[str] | Skill
    ) -> None:
        skills = [
            skill
            for source in (folder, *more)
            for skill in ([source] if isinstance(source, Skill) else load_skills(source))
        ]
        self._rendered = render(Prompt(*skills, UseSkillTool()))
        self.skills = self._rendered.skills

    def setup(self, host: Host) -> None:
        if self.skills:
            host.prompt(self._rendered.system)
            for tool in self._rendered.tools:
                host.tool(tool)
            with suppress(ConfigError):  # The app has a command of that name.
                host.command("skill", self._invoke, "Use a skill: NAME, and what it is for.")

    async def _invoke(self, session: Session[Any], line: str) -> str | None:
        name, _, task = line.strip().partition(" ")
        if name not in self.skills:
            return unknown_name("skill", name, self.skills)
        await session.send(f"{self.skills[name].instructions}\n\n{task}".rstrip())
        return None
