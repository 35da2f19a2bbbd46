"""Tools in prose, and calls as action blocks with a line for each argument."""

import re
from collections.abc import Sequence
from typing import Any

from treadle.models.strategies.history import Quoting
from treadle.models.strategies.markup import MarkupStrategy
from treadle.models.strategies.parameters import (
    declarations,
    parameter_types,
    read_value,
    reads_as_itself,
    unquoted,
)
from treadle.models.strategies.prose import as_json, describe_tools
from treadle.models.strategies.scanner import MixedScanner, Openings, Reading
from treadle.types.messages import ToolCall, ToolResult
from treadle.types.schemas import Schema
from treadle.types.settings import ToolSpec

HOW_TO_CALL = """\
To use a tool, write an action block with a line for each argument:
[action: TOOL]
NAME: VALUE
[/action]

Write lists and objects as JSON. Put text of several lines in a code fence below its name. \
You may write several blocks. Then stop: each result will come in a result block. \
If no tool is needed, just answer."""

_END = "[/action]"
_STRING = r'"(?:[^"\\]|\\.)*+"'
_ARGUMENT = re.compile(rf'(?:[-*] )?({_STRING}|[^\s:"][^:]*+)[ \t]*+:(.*)', re.S)
_PLAIN_NAME = re.compile(r"\w[\w.-]*")
_STRINGS = re.compile(rf"{_STRING}|\".*")
_FENCE = re.compile(r" {0,3}(`{3,}+)([^`\s]*+)\s*+")
_LINE_END = re.compile(r"\n")


class ActionScanner(MixedScanner):
    openings = Openings(
        r"\[action:(?P<name>[^\[\]\n]{1,300})\]", ("[action:", "[result:"), r"[^\[\]\n]{0,300}"
    )

    def name_in(self, opening: re.Match[str]) -> str:
        return opening["name"].strip()

    def arguments(self, opening: re.Match[str]) -> Reading[dict[str, Any] | None]:
        arguments: dict[str, Any] = {}
        schema, readable = self.schemas.get(self.name, {}), True
        line = yield from self._next_line()
        while line is not None:
            if not (entry := _ARGUMENT.match(line)):
                readable = False
                line = yield from self._next_line()
                continue
            name, text = _dequoted(entry[1].strip()), entry[2].strip()
            # An unknown name may be the second line of a text that lacks its fence.
            unknown = arguments and schema.get("properties") and not declarations(schema, name)
            readable &= not unknown and name not in arguments
            types = parameter_types(schema, name)
            if not text:
                line = yield from self._next_line()
                if line is None or not (_FENCE.fullmatch(line) or _opens_json(line, types)):
                    arguments[name] = ""
                    continue
                text = line
            if fence := _FENCE.fullmatch(text):
                value = read_value((yield from self._fenced(fence[1])), types, verbatim=True)
                line = yield from self._next_line()
            else:
                text, line = yield from self._continued(text, types)
                string = unquoted(text)
                verbatim = string is not None
                value = read_value(text if string is None else string, types, verbatim=verbatim)
            arguments[name] = value
        return arguments if readable else None

    def argument_starts(self, given: dict[str, Any]) -> list[str]:
        declared = self.schemas.get(self.name, {}).get("properties", ())
        return [f"{name.lower()}:" for name in declared if name not in given]

    def _next_line(self) -> Reading[str | None]:
        """The next line that is not blank, or `None` at the end of the block."""
        yield from self.skip_space()
        if (yield from self.accept(_END)):
            return None
        return (yield from self.until(_LINE_END))[0]

    def _fenced(self, opening: str) -> Reading[str]:
        lines, depth = [], 1
        while depth:
            line, _ = yield from self.until(_LINE_END)
            lines.append(line)
            # Models nest fences of one length. An inner one that names a language opens.
            if (fence := _FENCE.fullmatch(line)) and len(fence[1]) >= len(opening):
                depth += 1 if fence[2] else -1
        return "\n".join(lines[:-1])

    def _continued(self, text: str, types: list[str]) -> Reading[tuple[str, str | None]]:
        """A value, with the further lines of JSON that is laid out, and the line after it."""
        lines, depth = [text], _nesting(text) if _opens_json(text, types) else 0
        while (line := (yield from self._next_line())) is not None and depth > 0:
            lines.append(line)
            depth += _nesting(line)
        return "\n".join(lines), line


def _dequoted(name: str) -> str:
    string = unquoted(name)
    return name if string is None else string


def _opens_json(text: str, types: list[str]) -> bool:
    return text.startswith(("[", "{")) and (not types or "array" in types or "object" in types)


def _nesting(line: str) -> int:
    bare = _STRINGS.sub("", line)
    return bare.count("[") + bare.count("{") - bare.count("]") - bare.count("}")


class Natural(MarkupStrategy):
    scanner = ActionScanner
    quoting = Quoting("[", r"\s{0,16}(?:(?:action|result)\s?:|/\s?(?:action|result)\s?\])")
    reminder = (
        "Write each argument once, as NAME: VALUE, with only the names that the tool has. "
        "Put text of several lines in a code fence that is longer than any fence inside it."
    )

    def instructions(self, tools: Sequence[ToolSpec]) -> str:
        return f"You have these tools:\n\n{describe_tools(tools)}\n\n{HOW_TO_CALL}"

    def write_call(self, call: ToolCall, schema: Schema) -> str:
        lines = [f"[action: {call.name}]"]
        for name, value in (call.arguments or {}).items():
            label = name if _PLAIN_NAME.fullmatch(name) else as_json(name)
            lines.append(f"{label}:{_written(value, parameter_types(schema, name))}")
        return "\n".join([*lines, _END])

    def result_frame(self, result: ToolResult) -> tuple[str, str]:
        return f"[result: {result.name}{', failed' if result.is_error else ''}]\n", "\n[/result]"


def _written(value: Any, types: list[str]) -> str:
    if isinstance(value, str):
        if "\n" in value:
            fence = "`" * max([2, *map(len, re.findall("`+", value))]) + "`"
            return f"\n{fence}\n{value}\n{fence}"
        is_plain = value == value.strip() and value[:1] not in '"`[{'
        if is_plain and reads_as_itself(value, types):
            return f" {value}"
    return f" {as_json(value)}"
