"""Requests in which tools, past calls and results are text, for APIs that are told of none."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec.structs import replace

from treadle.models.history import readable
from treadle.models.request import Request
from treadle.models.strategies import Strategy, remembered
from treadle.models.strategies.prose import as_json
from treadle.models.toolset import ToolSet
from treadle.types.messages import Message, Part, Text, ToolCall, ToolResult, text_of
from treadle.types.schemas import Schema
from treadle.types.settings import ToolSpec

P = TypeVar("P", bound=Part)
MARK = "\N{MIDDLE DOT}"


class Quoting:
    """Marks the markup that a user or a tool wrote, so that it cannot pass for a call or a result.

    The mark goes after each `bracket` that `rest` follows, and is taken out of arguments again.
    Marked text gets one more mark, so whatever a model copies into a call arrives as it was.
    """

    def __init__(self, bracket: str, rest: str) -> None:
        opening, ahead = re.escape(bracket), f"(?={MARK}*+(?:{rest}))"
        self._bracket = bracket
        self._any = re.compile(opening + ahead, re.I)
        self._marked = re.compile(opening + MARK + ahead, re.I)

    def mark(self, value: Any) -> Any:
        return _in_strings(value, lambda text: self._any.sub(self._bracket + MARK, text))

    def unmark(self, value: Any) -> Any:
        return _in_strings(value, lambda text: self._marked.sub(self._bracket, text))


def _in_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON data with each string changed. A loop, since a model chooses the depth."""
    holder = [value]
    waiting: list[tuple[Any, Any]] = [(holder, 0)]
    while waiting:
        parent, key = waiting.pop()
        node = parent[key]
        if isinstance(node, str):
            parent[key] = change(node)
        elif isinstance(node, list):
            parent[key] = copy = list(node)
            waiting += [(copy, place) for place in range(len(copy))]
        elif isinstance(node, dict):
            parent[key] = fields = {change(name): item for name, item in node.items()}
            waiting += [(fields, name) for name in fields]
    return holder[0]


@dataclass(slots=True)
class _Encoded:
    """What was made of a conversation's last request. The next one reuses the same objects."""

    system: str
    originals: list[Message] = field(default_factory=list)
    rewritten: list[Message] = field(default_factory=list)


class TextStrategy(Strategy):
    """A subclass says how things are worded, and this class rewrites each message once.

    Messages map one to one, so `stale_before` keeps its meaning.
    """

    reminder = ""
    """Follows the results of a reply that had an unreadable call."""
    quoting: Quoting | None = None
    """Marks the text of a user or a tool that would pass for a call or a result."""

    def instructions(self, tools: Sequence[ToolSpec]) -> str:
        """System text that lists the tools and says how to call them."""
        raise NotImplementedError

    def write_call(self, call: ToolCall, schema: Schema) -> str:
        """A past call, as the model should have written it. Its arguments may be `None`."""
        raise NotImplementedError

    def result_frame(self, result: ToolResult) -> tuple[str, str]:
        """The text before and after a result's content."""
        raise NotImplementedError

    def defuse(self, text: str) -> str:
        """Text from a user or a tool, changed so that none of it passes for a call or result."""
        return self.quoting.mark(text) if self.quoting else text

    def encode(self, request: Request) -> Request:
        encoded = self._encoded(request)
        messages = list(encoded.rewritten)
        if request.forced_tool:
            # The order to call goes last, where it leaves the cached prefix alone.
            messages.append(Message("user", f"Call the tool {request.forced_tool} now."))
        return replace(
            request,
            system=encoded.system,
            messages=messages,
            tools=(),
            forced_tool=None,
            # Decoding that is held to the answer's schema could never write a call.
            output_schema=None if request.tools else request.output_schema,
        )

    def system_text(self, request: Request) -> str:
        """The system prompt, with the instructions for calling tools."""
        paragraphs = [request.system]
        if request.tools:
            paragraphs.append(self.instructions(request.tools))
            if request.output_schema is not None:
                paragraphs.append(
                    "When you call no tool, reply with nothing but JSON that matches this schema:\n"
                    + as_json(request.output_schema)
                )
        return "\n\n".join(filter(None, paragraphs))

    def rewrite(self, message: Message, schemas: dict[str, Schema]) -> Message:
        """One message in this encoding. `schemas` has the parameters of each tool."""
        if message.role == "assistant":
            return self._with_written_calls(message, schemas)
        parts: list[Part] = []
        given = merged(map(readable, message.parts))
        for part in given:
            if type(part) is ToolResult:
                before, after = self.result_frame(part)
                parts.append(Text(f"\n{before}" if parts else before))
                parts += map(self.defused, merged(part.content))
                parts.append(Text(after))
            else:
                parts.append(self.defused(part))
        if message.role == "tool":
            return Message("user", merged(parts))
        return message if parts == list(given) else Message("user", tuple(parts))

    def defused(self, part: P) -> P | Text:
        """A part, with `defuse` applied if it is text."""
        return Text(self.defuse(part.text)) if isinstance(part, Text) else part

    def _with_written_calls(self, message: Message, schemas: dict[str, Schema]) -> Message:
        if not any(type(part) is ToolCall for part in message.parts):
            return message
        parts: list[Part] = []
        for part in message.parts:
            if type(part) is ToolCall:
                if self.quoting:
                    part = replace(part, arguments=self.quoting.mark(part.arguments))
                last = parts[-1] if parts else None
                gap = "\n" if type(last) is Text and last.text[-1:] not in "\n" else ""
                part = Text(gap + self.write_call(part, schemas.get(part.name, {})))
            parts.append(part)
        return replace(message, content=merged(parts))

    def _encoded(self, request: Request) -> _Encoded:
        basis = (request.system, request.tools, request.output_schema)
        encoded = remembered(request, self, basis, lambda: _Encoded(self.system_text(request)))
        messages = list(request.messages)
        kept = len(encoded.originals)
        if messages[:kept] != encoded.originals:
            pairs = enumerate(zip(messages, encoded.originals, strict=False))
            kept = next((place for place, (new, old) in pairs if new != old), len(messages))
        schemas = ToolSet.of(request.tools).schemas
        encoded.rewritten[kept:] = [
            self._rewritten_at(place, messages, schemas) for place in range(kept, len(messages))
        ]
        encoded.originals = messages
        return encoded

    def _rewritten_at(
        self, place: int, messages: list[Message], schemas: dict[str, Schema]
    ) -> Message:
        message = self.rewrite(messages[place], schemas)
        is_written_result = place and messages[place].role == "tool" and message.role == "user"
        if is_written_result and self.reminder and any(map(_garbled, messages[place - 1].parts)):
            return Message("user", merged((*message.parts, Text(f"\n{self.reminder}"))))
        return message


def _garbled(part: Part) -> bool:
    return type(part) is ToolCall and part.arguments is None and not part.cut_off


def merged(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Join neighbouring texts. One that has a provider's state starts a new part."""
    runs: list[list[Any]] = []
    for part in parts:
        if runs and type(part) is Text and part.state is None and type(runs[-1][0]) is Text:
            runs[-1].append(part)
        else:
            runs.append([part])
    return tuple(
        Text(text_of(tuple(run)), run[0].state) if len(run) > 1 else run[0] for run in runs
    )
