"""Plugins for what an AG-UI client brings: its own tools, and a state that both sides change.

Both are in the log, so a turn has them wherever it goes on.
"""

from collections.abc import Collection, Iterator
from typing import Any, Generic, TypeVar, Unpack

from treadle.models.schemas import wire_name
from treadle.runtime import Host, Turn
from treadle.tools import Context, ProxyTool
from treadle.tools.base import Facts
from treadle.tools.lossless import lossless
from treadle.tools.shapes import Shape
from treadle.types import PluginEvent, ToolSpec

T = TypeVar("T")
TOOLS, STATE = "client tools", "shared state"
"""Each names a service, and the events that log it."""


class ClientTools:
    """Offers the model the tools that the client declares, and has the client run them.

    Args:
        names: The only ones to take. By default, any that is not named as a server's tool is.
        facts: Those of any tool, such as `approval`. A client cannot set them.
    """

    def __init__(self, names: Collection[str] | None = None, **facts: Unpack[Facts]) -> None:
        self._names = [names] if isinstance(names, str) else names
        self._facts = facts
        ProxyTool("of the client", "", {}, **facts)  # Refuses facts that are not valid.

    def setup(self, host: Host) -> None:
        host.provide(TOOLS, self)
        host.prompt(lambda turn: turn.add_tools(*self._offered(turn)))

    def _offered(self, turn: Turn) -> Iterator[ProxyTool]:
        # A model calls a tool by its name on the wire, so that is what must not be taken.
        team = turn.lineage[-1].runtime
        taken = {
            wire_name(it.name) for it in (*(team.lead or team).reachable_tools(), *turn.tools())
        }
        for declared in turn.lineage[-1].state.plugin_data.get(TOOLS, ()):
            spec = ToolSpec(**declared)
            wanted = self._names is None or spec.name in self._names
            if wanted and wire_name(spec.name) not in taken and not turn.find(spec.name):
                # The model gets the schema, but the server runs no pattern that a client wrote.
                tool = ProxyTool(spec.name, spec.description, {"type": "object"}, **self._facts)
                tool.spec = spec
                yield tool


class SharedState(Generic[T]):
    """A value of this type that the client shows and edits, and that tools read and set."""

    def __init__(self, kind: type[T]) -> None:
        self._shape = Shape(kind)

    def setup(self, host: Host) -> None:
        host.provide(STATE, self)

    def get(self, context: Context) -> T:
        """A copy of the session's state. Until one is set, it has its type's defaults."""
        return self.read(Turn.of(context).lineage[-1].state.plugin_data.get(STATE, {}))

    async def set(self, context: Context, state: T) -> None:
        """Log a new state, which the client is then sent."""
        self.read(data := lossless(state, in_order=True))
        await Turn.of(context).lineage[-1].record(PluginEvent(STATE, data))

    def read(self, data: Any) -> T:
        """The typed state for some JSON. A `ToolError` says what does not fit."""
        state: T = self._shape.convert(data)
        return state
