"""Makes any history valid for its target, and encodes each message once."""

import re
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from treadle.models.arguments import to_json
from treadle.models.protocols.base import WireProtocol
from treadle.models.providers.target import Target
from treadle.models.request import Request
from treadle.models.schemas import renamed, wire_name
from treadle.types.messages import (
    File,
    HostedCall,
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
)

LARGE = 1 << 16
"""An item of this many bytes is sent as it stands, and never copied into a body."""
ONE_OFF = " (one-off prefix)"
"""Ends the origin of a reply to a request that later ones do not extend."""
NO_RESULT = "No result was recorded for this call, so whether it ran is unknown."
OPENING = Text("(The conversation begins.)")
MADE = Text("(An image, which follows.)")
SHOWN = Text("(This is the image from your last reply. The user did not send it.)")
BLANK = Text("(empty message)")

_Names = dict[str, str] | None
_Entry = tuple[Role, list[Part]]
_MISSING = ToolResult("", "", (Text(NO_RESULT),), is_error=True)
_TEXT_TYPE = r"(?i)text/|application/(.*\+)?(x-)?((nd)?json|xml|yaml|toml)\b"


class History:
    """A conversation as one target takes it.

    Every call is followed by its result, and has a valid id of its own. Opaque state is kept
    only where it still holds. Nothing is empty, and only the start has system messages.
    """

    def __init__(
        self, target: Target, protocol: WireProtocol, stale_before: int, real_names: _Names
    ) -> None:
        self.target = target
        self.real_names = real_names
        """Of the properties that go by another on the wire."""
        self.protocol = protocol
        self.stale_before = stale_before
        self.system: list[str] = []
        self.items: list[Raw] = []
        self.has_large_items = False
        self._seen: list[Message] = []
        self._ids: set[str] = set()
        self._last_role = ""
        self._merges = protocol.alternating_roles or target.quirks.alternating_roles

    @classmethod
    def of(
        cls, request: Request, target: Target, protocol: WireProtocol, names: _Names = None
    ) -> "History":
        messages = list(request.messages)
        memo = {} if request.memo is None else request.memo
        key = (cls, target.origin)
        history: History | None = memo.pop(key, None)  # If encoding fails, nothing half-done stays.
        is_alike = history and (history.target, history.real_names) == (target, names)
        if not (history and is_alike and history._extend(messages, request.stale_before)):
            history = cls(target, protocol, request.stale_before, names)
            history._extend(messages, request.stale_before)
        memo[key] = history
        return history

    def _extend(self, messages: list[Message], stale_before: int) -> bool:
        """Encode what is new. `False` if that could change what has been encoded."""
        count = len(self._seen)
        if stale_before != self.stale_before or messages[:count] != self._seen:
            return False
        if len(messages) == count:
            return True
        if count and (messages[count].role != "assistant" or self._last_role == "assistant"):
            return False  # Only a new reply is sure to leave what came before it as it was.
        repaired = self._repair(messages, count)
        if count and not (self.items and repaired and repaired[0][0] == "assistant"):
            return False
        if not self.items and repaired and repaired[0][0] == "assistant" and self._merges:
            repaired.insert(0, ("user", [OPENING]))
        for role, parts in repaired:
            for item in self.protocol.message(Message(role, tuple(parts)), self.target):
                place = len(self.items)
                self.items.append(encoded := Raw(to_json(self.protocol.placed(item, place))))
                self.has_large_items |= len(encoded) >= LARGE
            self._last_role = role
        self._seen = messages
        return True

    def _repair(self, messages: list[Message], start: int) -> list[_Entry]:
        repaired: list[_Entry] = []
        calls: list[tuple[str, ToolCall]] = []
        results: list[ToolResult] = []
        said: list[list[Part]] = []  # The user's messages since the last reply.
        begun = bool(self.items)
        for place in range(start, len(messages)):
            message = messages[place]
            if message.role == "system" and not begun:
                self.system.append(message.text)
                continue
            begun = True
            parts = self._usable_parts(message, place)
            if message.role != "assistant":
                content = []
                for part in parts:
                    if type(part) is ToolResult:
                        results.append(part)
                    else:
                        content.append(part)
                if content or (message.role == "user" and not parts):
                    said.append(content)
            elif _has_substance(parts):
                if calls or results or said:
                    self._answer(repaired, calls, results, said)
                    calls, results, said = [], [], []
                for index, part in enumerate(parts):
                    if type(part) is ToolCall:
                        parts[index] = sent = self._for_wire(part, message)
                        calls.append((part.id, sent))
                    elif type(part) is Image and not self._stays(part, message.origin, place):
                        parts[index] = MADE  # Providers take images only from the user.
                        said.append([SHOWN, replace(part, state=None)])
                self._add(repaired, "assistant", parts)
        self._answer(repaired, calls, results, said)
        return repaired

    def _answer(
        self,
        repaired: list[_Entry],
        calls: list[tuple[str, ToolCall]],
        results: list[ToolResult],
        said: list[list[Part]],
    ) -> None:
        """What follows a reply: one result for each of its calls, in order, and then the rest."""
        by_id: dict[str, list[ToolResult]] = {}
        for result in reversed(results):
            by_id.setdefault(result.call_id, []).append(result)
        paired: list[Part] = []
        for id, call in calls:
            result = found.pop() if (found := by_id.get(id)) else _MISSING
            paired.append(ToolResult(call.id, call.name, result.content, result.is_error))
        if paired:
            repaired.append(("tool", paired))
        for orphans in by_id.values():
            while orphans:
                result = orphans.pop()
                heading = Text(f"Result of an earlier call to {result.name}:")
                self._add(repaired, "user", [heading, *result.content])
        for parts in said:
            self._add(repaired, "user", parts if _has_substance(parts) else [BLANK])

    def _add(self, repaired: list[_Entry], role: Role, parts: list[Part]) -> None:
        last = repaired[-1][0] if repaired else None
        if last == "assistant" and role == "user":
            repaired[-1] = ("assistant", self.protocol.abandoned(repaired[-1][1]))
        if (last == "tool" and role == "user") or (last == role and self._merges):
            repaired[-1][1].extend(parts)
        else:
            repaired.append((role, parts))

    def _usable_parts(self, message: Message, place: int) -> list[Part]:
        parts: list[Part] = []
        for part in message.parts:
            if type(part) is ToolCall and not part.state:
                pass  # Most steps have one, and it needs none of the slower tests.
            elif isinstance(part, (ToolResult, Image, File)):
                part = readable(part)
            elif isinstance(part, HostedCall):
                continue
            elif not part.state or not self._holds(part, message.origin, place):
                if isinstance(part, Reasoning) or (isinstance(part, Opaque) and part.state):
                    continue
                if isinstance(part, Text) and not part.text:
                    continue
                if part.state:
                    part = replace(part, state=None)
            parts.append(part)
        return parts

    def _holds(self, part: Part, origin: str, place: int) -> bool:
        """Whether the target can still read a part's state."""
        if origin.removesuffix(ONE_OFF) != self.target.origin:
            return False
        is_stale = place < self.stale_before or origin != self.target.origin
        return not (is_stale and (self.target.quirks.bound_state or self.protocol.is_bound(part)))

    def _stays(self, image: Image, origin: str, place: int) -> bool:
        return self.protocol.takes_own_images and self._holds(image, origin, place)

    def _for_wire(self, call: ToolCall, message: Message) -> ToolCall:
        quirks, id, name = self.target.quirks, call.id, wire_name(call.name)
        is_valid = message.origin == self.target.origin or re.fullmatch(quirks.call_id_pattern, id)
        number = len(self._ids)
        while not (id and is_valid) or id in self._ids:
            id, is_valid = quirks.call_id_format.format(name=name, number=number), True
            number += 1
        self._ids.add(id)
        # Many servers parse the arguments in history, so unreadable ones go back as none.
        arguments = call.arguments or {}
        if self.real_names:
            arguments = renamed(arguments, {real: wire for wire, real in self.real_names.items()})
        return ToolCall(id, name, arguments, state=call.state)


def readable(part: Any) -> Any:
    """The part with its text files as text, since most providers take no file but a PDF."""
    if type(part) is ToolResult and File in map(type, part.content):
        return replace(part, content=tuple(map(readable, part.content)))
    if type(part) is File and not (part.url or part.id) and re.match(_TEXT_TYPE, part.media_type):
        return Text(f"[File: {part.label}]\n{part.data.decode('utf-8-sig', 'replace')}")
    return part


def _has_substance(parts: list[Part]) -> bool:
    for part in parts:
        if part.text.strip() if type(part) is Text else type(part) is not Reasoning:
            return True
    return False
