"""Plugins for what an AG-UI client brings: its own tools, and a state that both sides change.

Both are in the log, so a turn has them wherever it goes on.
"""

from collections.abc import Collection, Iterator
from typing import Annotated, Any, Generic, TypeVar, Unpack

import msgspec

from treadle.models.schemas import wire_name
from treadle.runtime import Host, Turn
from treadle.tools import Context, ProxyTool
from treadle.tools.base import Facts
from treadle.tools.libraries import Reader
from treadle.tools.lossless import lossless
from treadle.tools.shapes import Shape
from treadle.types import PluginEvent, ToolSpec
from treadle.types.schemas import Schema, rewritten

T = TypeVar("T")
TOOLS, STATE = "client tools", "shared state"
"""Each names a service, and the events that log it."""


class _Declared(msgspec.Struct):
    name: Annotated[str, msgspec.Meta(pattern=r"^[A-Za-z][A-Za-z0-9_.-]{0,63}$")]
    description: str = ""
    parameters: dict[str, Any] | None = None


class ClientTools:
    """Offers the model the tools that the client declares, and has the client run them.

    Args:
        names: The only ones to take. By default, any that is not named as a server's tool is.
        checked: Whether their declarations meet the agent's `check_input`, as JSON.
        facts: Those of any tool, such as `approval`. A client cannot set them.
    """

    def __init__(
        self, names: Collection[str] | None = None, *, checked: bool = True, **facts: Unpack[Facts]
    ) -> None:
        self._names = [names] if isinstance(names, str) else names
        self.checked, self._facts = checked, facts
        ProxyTool("of the client", "", {}, **facts)  # Refuses facts that are not valid.

    def setup(self, host: Host) -> None:
        host.provide(TOOLS, self)
        host.prompt(lambda turn: turn.add_tools(*self._offered(turn)))

    def accept(self, data: Any) -> Any:
        """A client's declarations as they are logged, if they are valid."""
        for tool in (tools := msgspec.convert(data, list[_Declared])):
            tool.parameters = {"properties": {}, **(tool.parameters or {}), "type": "object"}
        return msgspec.to_builtins(tools)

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


class _OpenShape(Shape):
    """A page keeps fields of its own in its state. The type's library says what becomes of them."""

    def _use(self, reader: Reader) -> None:
        def opened(part: Schema) -> Schema:
            return dict(pair for pair in part.items() if pair != ("additionalProperties", False))

        super()._use(reader._replace(schema=rewritten(reader.schema, opened)))


class SharedState(Generic[T]):
    """A value of this type that the client shows and edits, and that tools read and set."""

    def __init__(self, kind: type[T], *, checked: bool = True) -> None:
        """If `checked`, a client's state meets the agent's `check_input`, as JSON."""
        self.checked, self._shape = checked, _OpenShape(kind)

    def setup(self, host: Host) -> None:
        host.provide(STATE, self)

    def get(self, context: Context) -> T:
        """A copy of the session's state. Until one is set, it has its type's defaults."""
        data = Turn.of(context).lineage[-1].state.plugin_data.get(STATE, {})
        return self._shape.convert(data)  # type: ignore[no-any-return]

    async def set(self, context: Context, state: T) -> None:
        """Log a new state, which the client is then sent."""
        data = self.accept(lossless(state, in_order=True))
        await Turn.of(context).lineage[-1].record(PluginEvent(STATE, data))

    def accept(self, data: Any) -> Any:
        """A state as it is logged. A `ToolError` says what does not fit."""
        self._shape.convert(data)
        return data
