"""What live events add up to, until the log has the whole of it."""

from treadle.types import (
    CallStarted,
    ChildEvent,
    Event,
    LiveEvent,
    OutputDelta,
    ReasoningDelta,
    Retrying,
    TextDelta,
)

_KEPT_OUTPUT = 20_000


class Preview:
    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.retry = 0
        self.output: dict[str, str] = {}
        """Has a key for each call that is running, so that a stopped one can add nothing."""

    def add(self, event: LiveEvent) -> None:
        if type(event) is TextDelta:
            self.text.append(event.text)
        elif type(event) is ReasoningDelta:
            self.reasoning.append(event.text)
        elif type(event) is Retrying:
            self.discard_reply()
            self.retry = event.attempt
        elif isinstance(event, OutputDelta | ChildEvent) and event.call_id in self.output:
            text = self.output[event.call_id] + _as_output(event)
            # Cutting in large steps lets nearly every change be sent as an addition.
            self.output[event.call_id] = (
                text[-_KEPT_OUTPUT:] if len(text) > 2 * _KEPT_OUTPUT else text
            )

    def discard_reply(self) -> None:
        self.text, self.reasoning, self.retry = [], [], 0

    def reply(self) -> tuple[str, str]:
        """The text and the reasoning so far."""
        self.text, self.reasoning = ["".join(self.text)], ["".join(self.reasoning)]
        return self.text[0], self.reasoning[0]


def _as_output(event: Event | LiveEvent) -> str:
    if isinstance(event, OutputDelta):
        return event.text
    if isinstance(event, ChildEvent):
        if isinstance(event.event, TextDelta):
            return event.event.text
        if isinstance(event.event, CallStarted):
            return f"\n→ {event.event.name}\n"
        if isinstance(event.event, ChildEvent):
            return _as_output(event.event)
    return ""
