"""Lists skills in the system prompt, and lets the model load one when it needs it."""

import os

from treadle.prompts.skills import Catalogue, Skill, load_skills
from treadle.runtime.host import Host


class Skills:
    """A body arrives as a tool's result, so the cached prefix of the conversation holds.

    Args:
        folder: A folder of skills, one skill's path, or a `Skill`.
        more: Further ones.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | Skill, *more: str | os.PathLike[str] | Skill
    ) -> None:
        self.skills = Catalogue(
            skill
            for source in (folder, *more)
            for skill in ([source] if isinstance(source, Skill) else load_skills(source))
        )

    def setup(self, host: Host) -> None:
        if self.skills:
            resolved = {name for name, skill in self.skills.items() if skill.resolve}
            host.prompt(self.skills.section(resolved, has_tool=True))
            for tool in self.skills.tools():
                host.tool(tool)
