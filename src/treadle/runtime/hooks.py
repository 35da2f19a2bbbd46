"""What an agent's plugins have registered. `Host` gives each hook's exact signature."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from treadle.concurrency.callbacks import Maybe
from treadle.tools import Context, Tool, ToolRegistry
from treadle.types import Principal

Policy = Callable[[Principal | None, Tool, dict[str, Any]], Maybe[bool | str]]
Hook = Callable[..., Any]


class PluginObject(Protocol):
    """It may also have `needs`, the names of the services that must be there before it."""

    def setup(self, host: Any) -> None: ...


Plugin = PluginObject | Callable[[Any], None]


class Call(NamedTuple):
    """A call that has passed every check, and is logged as started."""

    tool: Tool
    arguments: dict[str, Any]
    context: Context


AroundCall = Callable[[Call, Callable[[], Awaitable[Any]]], Awaitable[Any]]


class Command(NamedTuple):
    run: Callable[[Any, str], Maybe[str | None]]
    """Takes the `Session` and the rest of the line."""
    help: str


@dataclass(slots=True)
class Hooks:
    prompt: tuple[str | Hook, ...] = ()
    policy: tuple[Policy, ...] = ()
    before_step: tuple[Hook, ...] = ()
    around_turn: tuple[Hook, ...] = ()
    around_request: tuple[Hook, ...] = ()
    around_call: tuple[AroundCall, ...] = ()
    on_clip: tuple[Hook, ...] = ()
    on_overflow: tuple[Hook, ...] = ()
    on_stop: tuple[Hook, ...] = ()
    on_event: tuple[Hook, ...] = ()
    on_stream: tuple[Hook, ...] = ()
    on_approval: tuple[Hook, ...] = ()
    on_audit: tuple[Hook, ...] = ()
    on_flush: tuple[Hook, ...] = ()
    on_start: tuple[Hook, ...] = ()
    passed_down: tuple[tuple[str, str, Hook], ...] = ()
    """Wrappers that agents below get too: the plugin's name, the kind of hook, and the hook."""

    def under(self, above: "Hooks") -> "Hooks":
        """These, with what is passed down by plugins that this agent does not have itself."""
        hooks, own = self, {plugin for plugin, _, _ in self.passed_down}
        for plugin, kind, hook in above.passed_down:
            if plugin not in own:
                more = {kind: (hook,), "passed_down": ((plugin, kind, hook),)}
                hooks = replace(hooks, **{key: more[key] + getattr(hooks, key) for key in more})
        return hooks


@dataclass(slots=True)
class Registrations:
    tools: ToolRegistry = field(default_factory=ToolRegistry)
    hooks: Hooks = field(default_factory=Hooks)
    services: dict[str, Any] = field(default_factory=dict)
    commands: dict[str, Command] = field(default_factory=dict)
