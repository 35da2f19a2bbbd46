"""What the provider and every driver agree on. It imports no runtime, so peers can use it."""

import json
import random
import re
import struct
import zlib
from dataclasses import asdict, dataclass, field
from functools import lru_cache

from pydantic import BaseModel

FOUND = "Found"
WORDS = [
    *re.findall(r"\w+", "the order was charged twice as checkout retried with no key so we refund"),
    *('"kettle"', "Zürich", "配送", "49.00", "a<b", "[1]", "it's", "C:\\tmp", "done.\n"),
]


@lru_cache(maxsize=64)
def prose(characters: int, seed: int = 0) -> str:
    """Text with quotes, line breaks, brackets and letters beyond ASCII."""
    words = random.Random(seed).choices(WORDS, k=characters // 3 + 1)
    return " ".join(words)[: characters - 1] + "."


def picture(kilobytes: int, seed: int) -> bytes:
    """A valid PNG of noise, which does not compress."""
    side, noise = int((kilobytes * 1000) ** 0.5), random.Random(seed)
    pixels = b"".join(b"\0" + noise.randbytes(side) for _ in range(side))
    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(pixels, 0), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


class Line(BaseModel):
    sku: str
    cents: int
    note: str


class Invoice(BaseModel):
    lines: list[Line]


@dataclass(frozen=True)
class Plan:
    """What the provider is to do. It travels in the prompt, so the provider keeps no state."""

    steps: int = 5
    """Replies with calls, before the answer."""
    calls: int = 1
    """Calls in each of them."""
    tool: str = "find_0"
    """A pattern for its name, which may differ on the wire."""
    arguments: dict = field(default_factory=lambda: {"query": prose(60), "limit": 3})
    expect: str = FOUND
    """Every result must hold this, or the request is refused."""
    answer: int = 400
    """Its characters, which stream four at a time."""
    rows: int = 0
    """If any, the answer is an `Invoice` with this many lines."""
    markup: str = "native"
    fails: bool = False
    """Whether the request for the answer is refused."""

    @property
    def prompt(self) -> str:
        return f"Follow this plan: {json.dumps(asdict(self))}\n"

    @classmethod
    def within(cls, text: str) -> "Plan | None":
        found = re.search(r"Follow this plan: (.*)", text)
        return found and cls(**json.loads(found[1]))

    @property
    def text(self) -> str:
        if not self.rows:
            return prose(self.answer)
        lines = [{"sku": f"s{n}", "cents": n, "note": prose(40)} for n in range(self.rows)]
        return json.dumps({"lines": lines})

    def check(self, output: object) -> None:
        if len(output.lines) != self.rows if self.rows else output != self.text:
            raise AssertionError(f"Wrong answer: {output!r:.200}")


@dataclass(frozen=True)
class Job:
    """Work that Treadle and its peers can all do."""

    plan: Plan = field(default_factory=Plan)
    protocol: str = "openai-chat"
    stream: bool = True
    tls: bool = False
    run_sync: bool = False
    sync_tools: bool = False
    tools: int = 10
    result: int = 500
    """Characters in each tool result."""
    image: int = 0
    """Kilobytes in each of the prompt's three images."""
    store: str | None = None
    turns: int = 1

    @property
    def model(self) -> str:
        names = {"anthropic": "claude-sonnet-4-6", "gemini": "gemini-2.5-flash"}
        return names.get(self.protocol, "gpt-4.1")

    def images(self) -> list[bytes]:
        return [picture(self.image, seed) for seed in range(3 if self.image else 0)]

    def functions(self) -> list:
        return [self._function(f"find_{number}") for number in range(self.tools)]

    def _function(self, name: str):
        text = f"{FOUND} {prose(self.result)}"

        def blocking(query: str, limit: int = 10, tags: list[str] | None = None) -> str:
            return text

        async def awaited(query: str, limit: int = 10, tags: list[str] | None = None) -> str:
            return text

        function = blocking if self.sync_tools else awaited
        function.__name__ = function.__qualname__ = name
        function.__doc__ = (
            "Search the orders.\n\nArgs:\n    query: What to look for.\n"
            "    limit: The most rows to give.\n    tags: Only orders with these tags.\n"
        )
        return function
