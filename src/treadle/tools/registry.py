"""A set of tools, by name."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from treadle.errors import ConfigError, ToolError, unknown_name
from treadle.tools.base import Arguments, Tool
from treadle.tools.context import Context
from treadle.tools.function import as_tool
from treadle.types.settings import ToolSpec


class ToolRegistry:
    """Tools in the order in which they were added."""

    def __init__(self, tools: Iterable[object] = ()) -> None:
        self._tools: dict[str, Tool] = {}
        self.version = 0
        """Changes whenever the contents do."""
        for source in tools:
            self.add(source)

    def __iter__(self) -> Iterator[Tool]:
        return iter(tuple(self._tools.values()))

    def __len__(self) -> int:
        return len(self._tools)

    def __contains__(self, name: object) -> bool:
        return name in self._tools

    def add(self, source: object) -> Callable[[], None]:
        """Add a function or a tool. Returns a function that takes it out again."""
        tool = as_tool(source)
        name = tool.name
        if not isinstance(name, str) or not name.strip():
            raise ConfigError(f"{tool.origin} needs a name, and has {name!r}.")
        if name in self._tools:
            raise ConfigError(
                f"Two tools are named {name!r}: {self._tools[name].origin} and {tool.origin}. "
                "Rename one, as in tool(function, name=...)."
            )
        self._tools[name] = tool
        self.version += 1

        def undo() -> None:
            if self._tools.get(name) is tool:
                del self._tools[name]
                self.version += 1

        return undo

    def get(self, name: str) -> Tool | None:
        """The tool with this name, or `None`."""
        return self._tools.get(name)

    def definitions(self) -> list[ToolSpec]:
        """Each tool as a model sees it."""
        return [tool.spec for tool in self]

    async def execute(self, name: str, arguments: Arguments, context: Context | None = None) -> Any:
        """Validate and run one call. Scopes, approvals and the log are an agent's work."""
        if (tool := self.get(name)) is None:
            raise ToolError(unknown_name("tool", name, self._tools))
        return await tool.execute(tool.validate(arguments), context or Context())
