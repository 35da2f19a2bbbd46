"""A tool that returns its text in capitals."""

from treadle import Host, tool


@tool(read_only=True)
def echo(text: str) -> str:
    """Say the text back in capitals."""
    return text.upper()


def echo_tool(host: Host) -> None:
    host.tool(echo)
