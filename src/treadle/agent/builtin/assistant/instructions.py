"""Who the assistant is, and how it works."""

import platform
from pathlib import Path

from treadle import Host
from treadle.plugins import identity, working_rules


def instructions(host: Host) -> None:
    host.prompt(identity("Treadle", "an assistant for code and files, in the user's terminal"))
    host.prompt(f"The workspace is {Path.cwd()}, on {platform.system()}.")
    host.prompt(
        working_rules(
            "The user is asked before each command, write and edit. Reading, listing and "
            "searching files need no approval, so use those tools and not the shell to look. "
            "Leave files of secrets, such as .env, alone unless the task needs them.",
            "Keep todos for work of more than a few steps.",
            "Answer briefly, in Markdown.",
        )
    )
