"""Loading and unloading an agent's plugins."""

from collections.abc import Callable, Iterable
from inspect import iscoroutinefunction
from typing import Any

from treadle.concurrency.callbacks import Maybe, notify
from treadle.errors import ConfigError
from treadle.runtime import Host, Plugin
from treadle.runtime.hooks import Registrations


class Stack:
    def __init__(self, shared: Registrations) -> None:
        self.shared = shared
        self._loaded: list[tuple[Plugin, Host]] = []
        self._undisposed: list[Callable[[], Maybe[object]]] = []

    def load(self, plugins: Iterable[Plugin]) -> None:
        """Load each plugin once the services that it needs are there: all of them, or none."""
        waiting, before = list(plugins), len(self._loaded)
        try:
            while waiting:
                self._set_up(waiting.pop(self._first_ready(waiting)))
        except BaseException:
            while len(self._loaded) > before:
                _, host = self._loaded.pop()
                host._unregister()
                self._undisposed += host.disposers  # They may be async, and this is not.
            raise

    async def unload(self, plugin: Plugin) -> None:
        """Unload a plugin, and first those that need its services."""
        host = next((host for loaded, host in self._loaded if loaded is plugin), None)
        if not host:
            raise ConfigError(f"Plugin {_name(plugin)} is not loaded.")
        for other, theirs in self._loaded[::-1]:
            if (other, theirs) in self._loaded and set(theirs.needs) & set(host.provides):
                await self.unload(other)
        self._loaded = [entry for entry in self._loaded if entry[1] is not host]
        host._unregister()
        await notify(tuple(reversed(host.disposers)))

    async def aclose(self) -> None:
        await notify(self.shared.hooks.on_flush)
        undisposed, self._undisposed = self._undisposed, []
        await notify(tuple(undisposed))
        while self._loaded:
            await self.unload(self._loaded[-1][0])

    def _first_ready(self, waiting: list[Plugin]) -> int:
        lacking = []
        for place, plugin in enumerate(waiting):
            missing = [need for need in _needs(plugin) if need not in self.shared.services]
            if not missing:
                return place
            lacking.append(f"{_name(plugin)} needs {', '.join(map(repr, missing))}")
        raise ConfigError(
            f"Plugins cannot load: {'; '.join(lacking)}. "
            "Add a plugin that provides what is missing, or break the cycle between them."
        )

    def _set_up(self, plugin: Any) -> None:
        setup = getattr(plugin, "setup", plugin)
        if isinstance(plugin, type) or not callable(setup):
            raise ConfigError(
                f"{plugin!r} is not a plugin. Give a function of the host, or an instance of a "
                "class with a setup(host) method."
            )
        if iscoroutinefunction(setup):
            raise ConfigError(f"Plugin {_name(plugin)} is async. Move that part to host.on_start.")
        host = Host(_name(plugin), _needs(plugin), self.shared)
        self._loaded.append((plugin, host))
        setup(host)


def _name(plugin: Plugin) -> str:
    return getattr(plugin, "__name__", type(plugin).__name__)


def _needs(plugin: Plugin) -> tuple[str, ...]:
    needs = getattr(plugin, "needs", ())
    return (needs,) if isinstance(needs, str) else tuple(needs)
