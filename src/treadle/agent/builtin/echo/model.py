"""A scripted model. It calls the tool for `echo TEXT`, and repeats anything else."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterator
from itertools import takewhile

from treadle import (
    ArgumentsDelta,
    BlockEnd,
    BlockStart,
    Host,
    LiveEvent,
    ModelAdapter,
    Request,
    TextDelta,
    ToolResult,
)


class EchoModel(ModelAdapter):
    def __init__(self, delay: float = 0.0) -> None:
        self.delay = delay

    def setup(self, host: Host) -> None:
        host.model("echo", self)

    async def stream(self, request: Request) -> AsyncIterator[LiveEvent]:
        for event in blocks(request):
            yield event
            await asyncio.sleep(self.delay)


def blocks(request: Request) -> Iterator[LiveEvent]:
    """One block for each thing that has come in since the last reply."""
    news = list(takewhile(lambda it: it.role != "assistant", reversed(request.messages)))
    for index, part in enumerate(part for message in reversed(news) for part in message.parts):
        text = getattr(part, "text", "a file")
        if not isinstance(part, ToolResult) and text.startswith("echo "):
            yield BlockStart(index, "call", "echo")
            yield ArgumentsDelta(json.dumps({"text": text.removeprefix("echo ")}), index)
        else:
            who = "The tool" if isinstance(part, ToolResult) else "You"
            yield BlockStart(index, "text")
            for word in re.findall(r"\S+\s*", f"{who} said: {text}\n"):
                yield TextDelta(word, index)
        yield BlockEnd(index)
