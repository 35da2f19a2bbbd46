"""`treadle create`."""

import os
import re
from pathlib import Path

from treadle.agent.locate import BUILT_IN, tools_root
from treadle.cli.text import quoted
from treadle.errors import ConfigError

SYSTEM = "You are a helpful assistant. Use your tools when they help, and answer briefly.\n"
TOOLS = '''\
"""Every public function here is a tool. The model reads its signature and its docstring."""

from datetime import datetime

from treadle import tool


def count_words(text: str) -> int:
    """Count the words in a text.

    Args:
        text: The text whose words to count.
    """
    return len(text.split())


# @tool adds facts. With approval=True, you would be asked before each call.
@tool(read_only=True)
def current_time() -> str:
    """Find out the date and the time."""
    return f"{datetime.now().astimezone():%A %Y-%m-%d %H:%M %Z}"
'''


def create(name: str, /) -> None:
    """Make a folder agent to edit.

    Args:
        name: A name, for a folder under TOOLS_ROOT in your data folder, or a path such as ./desk.
    """
    is_path = bool(os.path.dirname(name))
    folder = Path(name).expanduser().absolute() if is_path else tools_root() / name
    if not re.fullmatch(r"\w[\w-]{0,63}", folder.name if is_path else name):
        raise ConfigError(
            f"{name!r:.80} cannot name an agent. Use up to 64 letters, digits, _ or -."
        )
    if not is_path and (BUILT_IN / name.lower()).exists():
        raise ConfigError(f"{name} is a built-in agent. Choose another name.")
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        raise ConfigError(f"{folder} already exists. Edit it, or choose another name.") from None
    (folder / "system.md").write_text(SYSTEM, encoding="utf-8")
    (folder / "tools.py").write_text(TOOLS, encoding="utf-8")
    print(f"Made {folder}")
    print("Edit its system.md and tools.py, or try it as it is:")
    print(f'  treadle run {quoted(name)} "What time is it?"')
