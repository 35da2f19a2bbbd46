"""Scopes and rate limits."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from treadle.errors import ConfigError
from treadle.tools import Tool

_SCOPE = re.compile(r"tool:[^\s*]+|tools:(?:read|\*|[^\s*]+\.\*)")


class Scope:
    """`tool:NAME`, `tools:PREFIX.*`, `tools:read` or `tools:*`."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or not _SCOPE.fullmatch(text):
            raise ConfigError(
                f"The scope {text!r} is malformed. "
                "Write tool:NAME, tools:PREFIX.*, tools:read or tools:*."
            )
        self.text = text
        self.names_tools = text not in ("tools:read", "tools:*")

    def covers(self, tool: Tool) -> bool:
        if self.text == "tools:read":
            return tool.read_only
        if self.text.endswith("*"):
            return tool.name.startswith(self.text[len("tools:") : -1])
        return tool.name == self.text[len("tool:") :]


@lru_cache(1024)
def parse_scopes(scopes: tuple[str, ...]) -> tuple[Scope, ...]:
    return tuple(map(Scope, scopes))


def grants(scopes: tuple[str, ...], tool: Tool) -> bool:
    return tool.granted or any(scope.covers(tool) for scope in parse_scopes(scopes))


def scope_problems(
    declared: Sequence[str] | None,
    held: Iterable[str],
    own: Sequence[Tool],
    reachable: Sequence[Tool] | None,
) -> list[str]:
    """All that is wrong with an agent's `declared` scopes, and with those `held` by a principal.

    `reachable` adds sub-agents' tools to its `own`, or is `None` if more may yet appear.
    """
    problems, valid = [], []
    for place, text in enumerate([*(declared or ()), *held]):
        try:
            scope = Scope(text)
        except ConfigError as error:
            problems.append(str(error))
            continue
        if place < len(declared or ()):
            valid.append(text)
            if (
                reachable is not None
                and scope.names_tools
                and not any(map(scope.covers, reachable))
            ):
                known = ", ".join(tool.name for tool in reachable) or "none"
                problems.append(f"The scope {text!r} matches no tool. The tools are: {known}.")
    if declared is not None:
        problems += [
            f"The agent's scopes do not grant its tool {tool.name!r}. Add 'tool:{tool.name}'."
            for tool in own
            if not grants(tuple(valid), tool)
        ]
    return problems


@dataclass(frozen=True, slots=True)
class RateLimit:
    """At most `calls` in any `seconds`, for each principal, of the tools that `scope` covers."""

    calls: int
    seconds: float = 60
    scope: str = "tools:*"

    def __post_init__(self) -> None:
        Scope(self.scope)
        if self.calls < 1 or self.seconds <= 0:
            raise ConfigError(f"{self} allows nothing. Use a scope or a policy to forbid a tool.")

    def covers(self, tool: Tool) -> bool:
        return parse_scopes((self.scope,))[0].covers(tool)
