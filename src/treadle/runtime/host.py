"""What a plugin can do. Each registration is undone when the plugin is unloaded."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from treadle import models
from treadle.concurrency.callbacks import Maybe, without
from treadle.errors import ConfigError, ContextOverflow
from treadle.models import Request
from treadle.runtime.hooks import AroundCall, Command, Policy, Registrations
from treadle.runtime.session.session import Session
from treadle.runtime.turn.turn import Turn
from treadle.types import AuditRecord, CallId, Event, LiveEvent, Pending, Reminded, Reply, SessionId

T = TypeVar("T")
Section = str | Callable[[Turn], Maybe[str | None]]
AroundTurn = Callable[[Turn, Callable[[], Awaitable[None]]], Awaitable[None]]
AroundRequest = Callable[[Turn, Request, Callable[[Request], Awaitable[Reply]]], Awaitable[Reply]]


def plugin(*, needs: Sequence[str]) -> Callable[[T], T]:
    """Declare the services that a function plugin needs."""

    def declare(function: T) -> T:
        function.needs = needs  # type: ignore[attr-defined]
        return function

    return declare


class Host:
    """One plugin's handle on its agent. Each hook method also works as a decorator.

    A hook may be sync or async. Either way it runs on the event loop.
    """

    def __init__(self, name: str, needs: tuple[str, ...], shared: Registrations) -> None:
        self.name = name
        self.needs = needs
        self.provides: list[str] = []
        self.disposers: list[Callable[[], Maybe[object]]] = []
        self._shared = shared
        self._undo: list[Callable[[], object]] = []

    def tool(self, tool: Any) -> Callable[[], None]:
        """Add a tool. The function that is returned takes it away early."""
        return self._undoable(self._shared.tools.add(tool))

    def model(self, name: str, adapter: models.ModelAdapter) -> None:
        """`register_model`, until the plugin is unloaded."""
        self._undoable(models.register_model(name, adapter))

    def provider(self, provider: models.Provider) -> None:
        """`register_provider`, until the plugin is unloaded."""
        self._undoable(models.register_provider(provider))

    def strategy(self, name: str, strategy: models.Strategy) -> None:
        """`register_strategy`, until the plugin is unloaded."""
        self._undoable(models.register_strategy(name, strategy))

    def provide(self, name: str, service: Any) -> None:
        """Offer a service to the plugins that list `name` in their `needs`."""
        self._put("service", self._shared.services, name, service)
        self.provides.append(name)

    def service(self, name: str) -> Any:
        """A service that this plugin `needs`. The service `agent` is always there."""
        if name != "agent" and name not in (*self.needs, *self.provides):
            raise ConfigError(f"Plugin {self.name} uses the service {name!r}: add it to its needs.")
        return self._shared.services[name]

    def command(
        self, name: str, run: Callable[[Session[Any], str], Maybe[str | None]], help: str = ""
    ) -> None:
        """Add `/name` to chats. `run` gets the session and the rest of the line."""
        self._put("command", self._shared.commands, name, Command(run, help))

    def prompt(self, section: Section) -> Section:
        """Add to the system prompt. A function is asked once a turn."""
        return self._hook("prompt", section)

    def policy(self, policy: Policy) -> Policy:
        """Judge each call. Only `True` allows it; a string is the reason for refusing it."""
        return self._hook("policy", policy)

    def before_step(self, hook: Callable[[Turn], Maybe[None]]) -> object:
        """Run before each request is built."""
        return self._hook("before_step", hook)

    def around_turn(self, hook: AroundTurn, *, below: bool = False) -> AroundTurn:
        """Wrap a turn, from its start or resumption to its end or pause: `await run()`.

        With `below`, a wrapper also holds in sub-agents, and in agents that a tool or check runs.
        """
        return self._hook("around_turn", hook, below)

    def around_request(self, hook: AroundRequest, *, below: bool = False) -> AroundRequest:
        """Wrap each request: `return await send(request)`."""
        return self._hook("around_request", hook, below)

    def around_call(self, hook: AroundCall, *, below: bool = False) -> AroundCall:
        """Wrap each tool's body: `return await run()`."""
        return self._hook("around_call", hook, below)

    def on_clip(self, hook: Callable[[Turn, CallId], str]) -> object:
        """Give a sentence that tells the model how to read the rest of a clipped result."""
        return self._hook("on_clip", hook)

    def on_overflow(self, hook: Callable[[Turn, ContextOverflow], Maybe[bool]]) -> object:
        """Make room in a request that did not fit, and return whether to try again."""
        return self._hook("on_overflow", hook)

    def on_stop(self, hook: Callable[[Turn], Maybe[str | Reminded | None]]) -> object:
        """Run when a turn wants to end. A string is told to the model, and the turn goes on."""
        return self._hook("on_stop", hook)

    def on_event(self, listener: Callable[[SessionId, Event], None]) -> object:
        """Hear each event that this agent appends, once it is committed. Sync only."""
        return self._hook("on_event", listener)

    def on_stream(self, listener: Callable[[SessionId, LiveEvent], None]) -> object:
        """Hear each live event. Sync only."""
        return self._hook("on_stream", listener)

    def on_approval(self, listener: Callable[[Pending], Maybe[object]]) -> object:
        """Hear of each request, once it is logged."""
        return self._hook("on_approval", listener)

    def on_audit(self, listener: Callable[[AuditRecord], Maybe[object]]) -> object:
        """Hear of each call that asks for approval, starts, ends, is refused or is resolved."""
        return self._hook("on_audit", listener)

    def on_flush(self, listener: Callable[[], Maybe[object]]) -> object:
        """Write out what is buffered: before a run returns, and when the agent closes."""
        return self._hook("on_flush", listener)

    def on_start(self, hook: Callable[[], Maybe[object]]) -> object:
        """Do slow or async set-up, before the next turn. If it raises, so does that run."""
        return self._hook("on_start", hook)

    def on_dispose(self, hook: Callable[[], Maybe[object]]) -> object:
        """Clean up when the plugin is unloaded or the agent closes."""
        self.disposers.append(hook)
        return hook

    def _unregister(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _undoable(self, undo: Callable[[], object]) -> Callable[[], None]:
        def undo_early() -> None:
            if undo in self._undo:
                self._undo.remove(undo)
                undo()

        self._undo.append(undo)
        return undo_early

    def _put(self, kind: str, table: dict[str, Any], name: str, value: Any) -> None:
        if name in table:
            raise ConfigError(f"Plugin {self.name} adds the {kind} {name!r}, which already exists.")
        table[name] = value
        self._undo.append(lambda: table.pop(name))

    def _hook(self, kind: str, hook: T, below: bool = False) -> T:
        if below:
            self._hook("passed_down", (self.name, kind, hook))
        hooks = self._shared.hooks
        setattr(hooks, kind, (*getattr(hooks, kind), hook))
        self._undo.append(lambda: setattr(hooks, kind, without(getattr(hooks, kind), hook)))
        return hook
