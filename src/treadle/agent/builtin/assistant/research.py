"""Ways to find things out: a sub-agent that only reads, and web search where a key is set."""

from contextlib import suppress
from pathlib import Path

from treadle import Agent, ConfigError, Host
from treadle.plugins import Files, WebSearch, working_rules


def research(host: Host) -> None:
    explorer = Agent(
        name="explore",
        description="Answer a question that takes reading many files, and keep them out of your "
        "own context. It changes nothing, and knows only what you tell it.",
        instructions=working_rules("Answer with what you found, and its files and lines."),
        plugins=[Files(Path.cwd(), read_only=True)],
    )
    host.tool(explorer.as_tool())
    host.on_dispose(explorer.aclose)
    with suppress(ConfigError):  # No key is set.
        WebSearch().setup(host)
