"""The short conversations of `treadle models check`. Each returns what fell short, if anything."""

import re
from base64 import b64decode
from typing import Any
from uuid import uuid4

from treadle import Message, Model, Reply, Request, Settings, Text, types
from treadle.cli.text import one_line

NAMES = ("text", "stream", "tools", "parallel_calls", "typed_output", "image", "thinking", "cache")

_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOLS = (types.ToolSpec("temperature", "The temperature in one city, in Celsius.", _CITY),)
_RED_SQUARE = b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQMAAACQp+OdAAAAA1BMVEX/AAAZ4gk3AAAAD0"
    "lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
)


class Check:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.replies: list[Reply] = []
        self.events: list[object] = []

    async def _ask(self, content: Any, *later: Message, **fields: Any) -> Reply:
        request = Request(messages=[Message("user", content), *later], **fields)
        self.replies.append(await self.model.complete(request, self.events.append))
        return self.replies[-1]

    async def text(self) -> str:
        self.model = self.model.replace(stream=False)
        return _lacks(await self._ask("What is the capital of France?"), "Paris")

    async def stream(self) -> str:
        await self._ask("Count from one to thirty, in words.")
        pieces = [*map(type, self.events)].count(types.TextDelta)
        return "" if pieces > 1 else "The text did not come in pieces."

    async def tools(self, cities: tuple[str, ...] = ("Oslo",), **fields: Any) -> str:
        question = f"Use the tool, once for each city. How warm is it in {' and '.join(cities)}?"
        reply = await self._ask(question, tools=_TOOLS, **fields)
        calls = reply.tool_calls
        if len(calls) < len(cities):
            return f"It made {len(calls)} of {len(cities)} calls in its reply."
        results = tuple(types.ToolResult(it.id, it.name, (Text("17 degrees"),)) for it in calls)
        later = (Message("assistant", reply.parts, reply.origin), Message("tool", results))
        return _lacks(await self._ask(question, *later, tools=_TOOLS, **fields), "17")

    async def parallel_calls(self) -> str:
        return await self.tools(("Lima", "Cairo"))

    async def typed_output(self) -> str:
        reply = await self._ask("Which city is the capital of Japan?", output_schema=_CITY)
        return _lacks(reply, r'\{\s*"city"\s*:\s*"[^"]+"\s*\}')

    async def image(self) -> str:
        parts = (types.Image(_RED_SQUARE), Text("Which colour is this image? Answer in one word."))
        return _lacks(await self._ask(parts), r"\bred\b")

    async def thinking(self) -> str:
        # It goes through a call, since that is where reasoning must be sent back intact.
        problem = await self.tools(settings=Settings(thinking="high"))
        thought = any(types.Reasoning in map(type, reply.parts) for reply in self.replies)
        return problem or ("" if thought else "It showed no reasoning.")

    async def cache(self) -> str:
        # Some models cache nothing under 4,096 tokens.
        system = f"{uuid4()} " + "A shelf holds seven blue boxes and one red. " * 500
        for question in ("How many are blue?", "How many are red?"):
            reply = await self._ask(question, system=system, settings=Settings(cache=True))
        return "" if reply.usage.cache_read_tokens else "A repeated prompt was not read from it."


def _lacks(reply: Reply, pattern: str) -> str:
    return (
        "" if re.search(f"(?i){pattern}", reply.text) else f"It said {one_line(reply.text, 60)!r}."
    )
