"""What a tool is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

from treadle.tools.context import Context
from treadle.types.settings import ToolSpec

Target = Literal["tool", "bash", "background_bash"]
Arguments = dict[str, Any]


class Tool(ABC):
    """The facts about a tool, and the methods by which the pipeline uses it."""

    name: str
    description: str
    read_only: bool = False
    """It changes nothing, so it may be repeated, and run beside its like."""
    idempotent: bool = False
    """Running it again with the same `idempotency_key` has no further effect."""
    approval: bool | Callable[..., Any] = False
    """Always ask, or ask when this function of the arguments is true."""
    timeout: float | None = None
    """Seconds. `None` is the agent's `tool_timeout`, and `math.inf` is no limit."""
    redact: Sequence[str] = ()
    """Fields of the arguments that are hidden from approvers and the audit trail."""
    redact_result: Sequence[str] = ()
    """Fields of the result that are hidden from the model and the log."""
    target: Target = "tool"
    granted: bool = False
    """It needs no scope, because it touches only its own session."""
    deferred: bool = False
    """It is not offered until `Turn.reveal` names it."""
    remember: Callable[[str], str] | None = None
    """Picks what a compaction keeps of a result's text."""

    @property
    @abstractmethod
    def spec(self) -> ToolSpec:
        """Derived on first use, and then the same object."""

    @property
    def output_schema(self) -> dict[str, Any] | None:
        """A JSON Schema of the result, where it is known."""
        return None

    @abstractmethod
    def validate(self, arguments: Arguments) -> Arguments:
        """Typed arguments, with defaults filled in. A `ToolError` says what to correct."""

    @abstractmethod
    def plain(self, arguments: Arguments) -> Arguments:
        """Validated arguments as plain JSON. Equal calls give equal results, in any process."""

    @abstractmethod
    async def needs_approval(self, arguments: Arguments, context: Context) -> bool: ...

    @abstractmethod
    async def execute(self, arguments: Arguments, context: Context) -> Any:
        """Run the body on validated arguments."""

    @abstractmethod
    async def find_outcome(self, arguments: Arguments, context: Context) -> Any:
        """Ask `reconcile` what came of a call that never finished.

        Gives its result, `NOT_DONE` if it had no effect, or `None` if nobody knows.
        """

    async def withdraw(self, context: Context) -> None:  # noqa: B027
        """A parked call of this tool will not be taken up again."""
