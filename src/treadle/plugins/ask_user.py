"""A tool with which the model puts a question to the user."""

from treadle.plugins.kit import Parked
from treadle.runtime import Host
from treadle.tools import tool


class AskUser:
    """Adds `ask_user(question)`. The turn waits, and the user's next message is the result."""

    def setup(self, host: Host) -> None:
        host.tool(ask_user)


@tool(read_only=True, granted=True, on_message="answer")
async def ask_user(question: str) -> str:
    """Ask the user something that you need to know before you can go on."""
    raise Parked
