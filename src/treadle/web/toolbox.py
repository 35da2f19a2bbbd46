"""What a chat must know of a tool, given only the name that a log has for it."""

from typing import Any, Literal

from treadle.runtime.core import Delegate, Runtime
from treadle.tools import ProxyTool, Tool
from treadle.tools.redaction import redacted


class Toolbox:
    """An agent's tools and its sub-agents', as they are now. Several may share a name."""

    def __init__(self, runtime: Runtime) -> None:
        self._named: dict[str, list[Tool]] = {}
        for tool in (*runtime.tools, *runtime.reachable_tools()):
            if tool not in (namesakes := self._named.setdefault(tool.name, [])):
                namesakes.append(tool)

    def kind(self, name: str) -> Literal["tool", "agent", "client"]:
        tool = self._named.get(name, [None])[0]
        if isinstance(tool, Delegate):
            return "agent"
        return "client" if isinstance(tool, ProxyTool) and not tool.callback else "tool"

    def is_repeatable(self, name: str) -> bool:
        tools = self._named.get(name)
        return tools is not None and all(tool.read_only or tool.idempotent for tool in tools)

    def redacted(self, name: str, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        """`None` if it is not known which of them to hide."""
        if arguments is None or name not in self._named:
            return None
        for tool in self._named[name]:
            arguments = redacted(arguments, tool.redact)
        return arguments
