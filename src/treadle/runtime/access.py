"""Scopes and rate limits."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from treadle.errors import ConfigError
from treadle.tools import Tool

_SCOPE = re.compile(r"tool:[^\s*]+|tools:(?:read|\*|[^\s*]+\.\*)")


def grants(scopes: tuple[str, ...], tool: Tool) -> bool:
    return tool.granted or _cover(scopes, tool)


def _cover(scopes: tuple[str, ...], tool: Tool) -> bool:
    names, prefixes, reads = _parse(scopes)
    return tool.name in names or tool.name.startswith(prefixes) or (reads and tool.read_only)


@lru_cache(1024)
def _parse(scopes: tuple[str, ...]) -> tuple[frozenset[str], tuple[str, ...], bool]:
    """The names and the prefixes that they grant, and whether they grant reading."""
    if problems := _malformed(scopes):
        raise ConfigError("\n".join(problems))
    names = [scope.removeprefix("tool:") for scope in scopes if scope.startswith("tool:")]
    prefixes = [scope[len("tools:") : -1] for scope in scopes if scope.endswith("*")]
    return frozenset(names), tuple(prefixes), "tools:read" in scopes


def _malformed(scopes: Iterable[object]) -> list[str]:
    return [
        f"The scope {scope!r} is malformed. Write tool:NAME, tools:PREFIX.*, tools:read or tools:*."
        for scope in scopes
        if not (isinstance(scope, str) and _SCOPE.fullmatch(scope))
    ]


def scope_problems(
    declared: Sequence[str] | None,
    held: Iterable[str],
    own: Sequence[Tool],
    reachable: Sequence[Tool] | None,
    limits: Iterable["RateLimit"] = (),
) -> list[str]:
    """All that is wrong with an agent's `declared` scopes, and with those `held` by a principal.

    `reachable` adds sub-agents' tools to its `own`, or is `None` if more may yet appear.
    """
    problems = _malformed([*(declared or ()), *held])
    valid = tuple(scope for scope in declared or () if not _malformed([scope]))
    if reachable is not None:
        known = ", ".join(tool.name for tool in reachable) or "none"
        problems += [
            f"The scope {scope!r} matches no tool. The tools are: {known}."
            for scope in (*valid, *(limit.scope for limit in limits))
            if scope not in ("tools:read", "tools:*")
            and not any(_cover((scope,), tool) for tool in reachable)
        ]
    if declared is not None:
        problems += [
            f"The agent's scopes do not grant its tool {tool.name!r}. Add 'tool:{tool.name}'."
            for tool in own
            if not grants(valid, tool)
        ]
    return problems


@dataclass(frozen=True, slots=True)
class RateLimit:
    """At most `calls` in any `seconds`, for each principal, of the tools that `scope` covers."""

    calls: int
    seconds: float = 60
    scope: str = "tools:*"

    def __post_init__(self) -> None:
        if problems := _malformed([self.scope]):
            raise ConfigError(problems[0])
        if self.calls < 1 or self.seconds <= 0:
            raise ConfigError(f"{self} allows nothing. Use a scope or a policy to forbid a tool.")
        if not isinstance(self.calls, int) or not math.isfinite(self.seconds):
            raise ConfigError(f"{self} needs a whole number of calls, and finite seconds.")

    def covers(self, tool: Tool) -> bool:
        """Whether calls of this tool count against the limit."""
        return _cover((self.scope,), tool)
