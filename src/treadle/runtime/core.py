"""What all the runs of one agent share."""

import asyncio
from collections import deque
from collections.abc import Coroutine, Iterator
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

from treadle.errors import ConfigError
from treadle.models import Model
from treadle.models.model import as_model
from treadle.prompts.render import Rendered, render_instructions
from treadle.runtime.access import scope_problems
from treadle.runtime.config import Config
from treadle.runtime.host import tell
from treadle.runtime.output import TypedOutput
from treadle.runtime.stack import Stack
from treadle.runtime.turn import Caller
from treadle.sessions import Store, open_store
from treadle.sessions.log import Log
from treadle.sessions.stores.memory import MemoryStore
from treadle.tools import Tool
from treadle.types import Event, Principal, SessionId, ToolSpec


class OpenSession:
    """What this process keeps of a session between turns. All of it is a cache."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.memo: dict[Any, Any] = {}
        self.lock = asyncio.Lock()
        """Lines local writers up, in order, ahead of the store's claim."""
        self.holder: asyncio.Task[Any] | None = None
        self.waker: Caller | None = None
        """The background writer that is waiting for the claim, if any."""
        self.senders: dict[str, Caller] = {}
        """The handles behind the inputs that are to run in the background."""


class Delegate(Tool):
    """A tool that is another agent."""

    runtime: "Runtime"


class Runtime:
    def __init__(self, config: Config[Any]) -> None:
        self.config = config
        self.store = None if config.store is None else open_store(config.store)
        self.stack = Stack(config)
        self.hooks = self.stack.shared.hooks
        self.tools = self.stack.shared.tools
        self.output = None if config.output in (None, str) else TypedOutput(config.output)
        self.instructions: Rendered | None = (
            None
            if callable(config.instructions)
            else render_instructions(config.instructions or "")
        )
        """`None` where they depend on the run."""
        self.first_tools: list[Tool] = []
        """Those that it was built with, which its scopes must grant. Later ones are just hidden."""
        self.offers: dict[object, tuple[ToolSpec, ...]] = {}
        """Equal offers are one object, which the models layer then encodes once."""
        self.closing = False
        self.closed = False
        self._models: dict[object, Model] = {}
        self._demanding: tuple[int, list[Tool]] = (-1, [])
        self._checked: set[object] = set()
        self._open: WeakValueDictionary[object, OpenSession] = WeakValueDictionary()
        self._recent: deque[OpenSession] = deque(maxlen=64)
        self._background: set[asyncio.Task[None]] = set()

    def model(self, chosen: Any = None) -> Model:
        """The agent's model, or the one that a run has chosen."""
        chosen = chosen or self.config.model or (self.instructions and self.instructions.model)
        if not isinstance(chosen, str | None):
            return as_model(chosen)
        return self._models.get(chosen) or self._models.setdefault(chosen, as_model(chosen))

    @cached_property
    def counters(self) -> Store:
        """Where rate limits and `once_per` are counted, also for runs that have no session."""
        return self.store or MemoryStore()

    def reachable_tools(self, seen: tuple["Runtime", ...] = ()) -> Iterator[Tool]:
        """Its own tools, and those of its sub-agents."""
        for tool in self.tools:
            yield tool
            if isinstance(tool, Delegate) and tool.runtime not in (self, *seen):
                yield from tool.runtime.reachable_tools((self, *seen))

    def reachable_tool(self, name: str) -> Tool | None:
        return next((tool for tool in self.reachable_tools() if tool.name == name), None)

    def demanding_tools(self) -> list[Tool]:
        """Those that need something of a run: a principal, or someone to approve them."""
        if self._demanding[0] != self.tools.version:
            found = [t for t in self.reachable_tools() if t.approval or t.needs_principal]
            self._demanding = self.tools.version, found
        return self._demanding[1]

    def check_open(self) -> None:
        if self.closed:
            raise ConfigError("This agent has been closed. Open it again with `async with agent:`.")

    def check_scopes(self, principal: Principal | None) -> None:
        """Report every mistake in the agent's and the principal's scopes at once."""
        declared, held = self.config.scopes, principal.scopes if principal else ()
        complete = self.instructions is not None and not self.hooks.on_start
        key = (held, self.tools.version, complete)
        limits = self.config.rate_limits
        if (declared is None and not held and not limits) or key in self._checked:
            return
        reachable = list(self.reachable_tools()) if complete else None
        if problems := scope_problems(declared, held, self.first_tools, reachable, limits):
            raise ConfigError("\n".join([f"Agent {self.config.name!r} cannot run:", *problems]))
        if len(self._checked) < 1024:
            self._checked.add(key)

    def open(self, store: Store, id: SessionId, *, keep: bool) -> OpenSession:
        key = (asyncio.get_running_loop(), store, id)
        if (session := self._open.get(key)) is None:
            session = self._open[key] = OpenSession(Log(store, id, partial(self._appended, id)))
        if keep and session not in self._recent:
            self._recent.append(session)
        return session

    def hands_over(self, store: Store) -> bool:
        """Whether workers run the sessions of a store. They see only the agent's own."""
        return self.config.dispatcher is not None and store is self.store

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def aclose(self, grace: float) -> None:
        self.closing, loop = True, asyncio.get_running_loop()
        deadline = loop.time() + grace
        while tasks := [task for task in tuple(self._background) if task.get_loop() is loop]:
            _, late = await asyncio.wait(tasks, timeout=max(deadline - loop.time(), 0))
            for task in late:
                task.cancel()
            await asyncio.wait(tasks)
        self.closed = True
        await self.stack.aclose()
        for model in (*self._models.values(), self.config.model):
            if isinstance(model, Model):
                await model.aclose()
        if self.store and self.store is not self.config.store:
            await self.store.aclose()
        self._recent.clear()

    def _appended(self, session: SessionId, event: Event) -> None:
        if self.hooks.on_event:
            tell(self.hooks.on_event, session, event)
