"""What a tool may know of the run that calls it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic

from treadle.types.data import CallId, SessionId
from treadle.types.principal import Principal

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Deps = TypeVar("Deps", default=Any)
else:
    from typing import TypeVar

    Deps = TypeVar("Deps")

_NO_SESSION, _NO_CALL = SessionId(""), CallId("")


@dataclass(slots=True, kw_only=True)
class Context(Generic[Deps]):
    """A parameter of this type is filled in by the runtime, and hidden from the model."""

    principal: Principal | None = None
    deps: Deps = None  # type: ignore[assignment]
    session: SessionId = _NO_SESSION
    call_id: CallId = _NO_CALL
    idempotency_key: str = ""
    """The same for every attempt at one call. Hand it to the system that you change."""
    on_output: Callable[[str], None] | None = field(default=None, repr=False)
    turn: Any = field(default=None, repr=False)
    """The running `Turn`, for plugins' tools. `Turn.of(context)` gives it typed."""

    def output(self, text: str) -> None:
        """Show output while the tool still runs, from any thread. The model does not see it."""
        if self.on_output:
            self.on_output(text)
