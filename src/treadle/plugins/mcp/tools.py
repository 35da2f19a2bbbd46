"""A server's tool, and the tool that finds those which are not offered at first."""

import heapq
import math
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.plugins.mcp.remote import Remote
from treadle.runtime import Turn
from treadle.tools import Context, ProxyTool, Tool

if TYPE_CHECKING:
    import mcp_types

_FOUND = 5


class RemoteTool(ProxyTool):
    """Policies judge a call with its defaults. The server is sent only what was given."""

    def __init__(self, remote: Remote, listed: "mcp_types.Tool", **facts: Any) -> None:
        description = listed.description or listed.title or ""
        super().__init__(
            f"{remote.server.name}.{listed.name}", description, listed.input_schema, **facts
        )
        self.remote, self.listed, self.facts = remote, listed, facts

    @property
    def origin(self) -> str:
        return repr(self.remote.server)

    def plain(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return super().plain(_given(arguments))

    async def execute(self, arguments: dict[str, Any], context: Context) -> Any:
        return await self.remote.call(self.listed.name, _given(arguments), context.output)

    @cached_property
    def words(self) -> dict[str, int]:
        """What a search can match, and how much a match counts."""
        return dict.fromkeys(_words(self.description), 1) | dict.fromkeys(_words(self.name), 3)


class SearchMcpTools(Tool):
    """Find more tools by keywords or by name. Those that are found can then be called."""

    read_only = granted = True

    async def run(self, query: str, context: Context) -> str:
        """
        Args:
            query: A few words on what the tool should do, such as "create issue".
        """
        turn = Turn.of(context)
        tools = [tool for tool in turn.tools() if isinstance(tool, RemoteTool) and tool.deferred]
        if not (found := _best(query, tools)):
            names = ", ".join(tool.name for tool in tools[:100]) or "none"
            return f"No tool matches. Try other words, or one of these names: {names}."
        await turn.reveal(*(tool.name for tool in found))
        lines = [f"- {tool.name}: {' '.join(tool.description.split())[:200]}" for tool in found]
        return "\n".join(["You can now call these tools:", *lines])


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """A default that nobody gave would turn a partial update into an erasure."""
    return getattr(arguments, "sent", arguments)


def _best(query: str, tools: list[RemoteTool]) -> list[RemoteTool]:
    names = set(re.findall(r"[^\s,]+", query))
    if named := [tool for tool in tools if tool.name in names]:
        return named
    scores: dict[RemoteTool, float] = {}
    for word in sorted(_words(query)):
        matches = [tool for tool in tools if word in tool.words]
        for tool in matches:  # A rare word says more.
            rarity = math.log(1 + len(tools) / len(matches))
            scores[tool] = scores.get(tool, 0) + tool.words[word] * rarity
    return heapq.nsmallest(_FOUND, scores, key=lambda it: (-scores[it], len(it.name), it.name))


def _words(text: str) -> set[str]:
    """Less their commonest endings. Scripts that have no spaces match by the character."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", text).lower()
    words = re.findall(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+", spaced)
    return {re.sub(r"(?<=\w{3})(ies|ing|ed|es|e|y|(?<!s)s)$", "", word) for word in words}
