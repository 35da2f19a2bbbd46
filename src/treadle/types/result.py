"""What a run gives back."""

from typing import Any, Generic, Literal, TypeVar

from treadle.types.data import Data, SessionId
from treadle.types.events import CallFinished, Pending
from treadle.types.messages import HostedCall, Image, Part
from treadle.types.reply import Charge, FinishReason, Reply, Source, Usage, total_cost

Output = TypeVar("Output")
Status = Literal["completed", "waiting", "cancelled", "failed"]
"""`failed` is seen only on the `result` of an error."""


class Step(Data, frozen=True):
    """One reply, and the results of its calls."""

    reply: Reply
    calls: tuple[CallFinished, ...]
    seq: int
    """The reply's place in the log."""
    at: float

    @property
    def usage(self) -> Usage:
        """The tokens of its request and reply."""
        return self.reply.usage

    @property
    def cost(self) -> float | None:
        """USD, or `None` if the price is unknown."""
        return self.reply.charge(self.at).cost


class Result(Data, Generic[Output], frozen=True, kw_only=True, gc=True):
    """One turn, from its input on: a turn that waited for approval counts as a whole."""

    status: Status
    text: str
    output: Output
    """The typed answer, or `text` if the agent has no type. `None` until it has completed."""
    session: SessionId
    agent: str = ""
    """The agent that has the conversation, which a handoff changes."""
    pending: tuple[Pending, ...] = ()
    """The requests that someone must decide or answer."""
    waiting_for: tuple[Pending, ...] = ()
    """Those, and a workflow's timers, signals and unknown outcomes."""
    steps: tuple[Step, ...] = ()
    calls: tuple[CallFinished, ...] = ()
    """Those that a script or a tool has made come ahead of its own."""
    charges: tuple[Charge, ...] = ()
    """One for each request, those of sub-agents and plugins included."""
    left_out: tuple[Part, ...] = ()
    """The parts of your message that the provider refused, or that were clipped to fit."""

    def __repr__(self) -> str:
        return f"Result(status={self.status!r}, text={self.text!r}, steps={len(self.steps)})"

    @property
    def usage(self) -> Usage:
        """The sum over the turn, sub-agents and compaction included."""
        return sum((charge.usage for charge in self.charges), Usage())

    @property
    def cost(self) -> float | None:
        """USD, or `None` if any price is unknown."""
        return total_cost(self.charges)

    @property
    def sources(self) -> list[Source]:
        """The pages that its replies and calls used, each once."""
        by_url: dict[str, Source] = {}
        for step in self.steps:
            for found in (step.reply.sources, *(call.sources for call in step.calls)):
                for source in found:
                    by_url.setdefault(source.url, source)
        return list(by_url.values())

    @property
    def hosted_calls(self) -> list[HostedCall]:
        """The calls that the provider made itself."""
        return [call for step in self.steps for call in step.reply.hosted_calls]

    @property
    def images(self) -> list[Image]:
        """Those that the model made."""
        return [image for step in self.steps for image in step.reply.images]

    @property
    def reply(self) -> Reply:
        """The last reply, which is empty if there was none."""
        return self.steps[-1].reply if self.steps else Reply()

    @property
    def reasoning(self) -> str:
        """The model's thinking in the last reply."""
        return self.reply.reasoning

    @property
    def refusal(self) -> str | None:
        """The model's words, if the last reply is a refusal."""
        return self.reply.refusal

    @property
    def finish_reason(self) -> FinishReason:
        """Why the last reply ended."""
        return self.reply.finish_reason

    @property
    def raw_finish_reason(self) -> str | None:
        """Why the last reply ended, in the provider's own word."""
        return self.reply.raw_finish_reason

    @property
    def model_id(self) -> str:
        """The model that gave the last reply."""
        return self.reply.model_id

    @property
    def provider_metadata(self) -> dict[str, Any]:
        """What else the provider said of the last reply."""
        return self.reply.provider_metadata
