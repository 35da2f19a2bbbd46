"""Tools as an XML schema in the system text, and calls as XML in the reply.

Values are raw text, not escaped XML, because that is how models write code.
"""

import re
from collections.abc import Iterator, Sequence
from html import escape, unescape
from typing import Any

from treadle.models.arguments import read_arguments
from treadle.models.strategies.history import Quoting
from treadle.models.strategies.markup import MarkupStrategy
from treadle.models.strategies.parameters import parameter_types, read_value, reads_as_itself
from treadle.models.strategies.prose import Parameter, as_json, parameters_of
from treadle.models.strategies.scanner import LABELS, MixedScanner, Openings, Reading
from treadle.models.toolset import ToolSet
from treadle.types.messages import ToolCall, ToolResult
from treadle.types.schemas import Schema
from treadle.types.settings import ToolSpec

HOW_TO_CALL = """\
<tool_call name="TOOL">
<parameter name="NAME">VALUE</parameter>
</tool_call>

Write strings as they are, with no quotes or escapes, and other values as JSON. \
Wrap a value that holds parameter tags in <![CDATA[ ]]>. You may write several calls. \
Then stop: each result will come in a tool_result element. \
If no tool is needed, just answer."""

_ATTRIBUTES = r"\s[^<>\\]{0,300}"
_NAME = re.compile(r"""\bname\s*=\s*(?:"([^"]*)"|'([^']*)'|([\w.-]+))""", re.I)
_ATTRIBUTE = re.compile(r"""([\w.-]++)\s*+=\s*+(?:"[^"]*+"|'[^']*+')?""")
_TAG = re.compile(r"<(/?)([\w.-]{1,64})(\s[^<>]{0,300}?)??(/?)>")
_CALL_END = re.compile(r"</tool_call\s{0,16}>", re.I)
_CDATA_END = re.compile(r"\]\]>")
_BLOCK_LAYOUT = re.compile(r"\A\r?\n|\r?\n[ \t]*\Z")
_NEEDS_CDATA = re.compile(r"\A\r?\n|\A\s*<!\[CDATA\[|</?parameter|</tool_call", re.I)


class XMLScanner(MixedScanner):
    openings = Openings(
        rf"<tool_call(?:(?P<attributes>{_ATTRIBUTES})>|>\s{{0,16}}(?=[{{<]))",
        ("<tool_call", "<tool_result"),
        rf"(?:{_ATTRIBUTES}|>\s{{0,16}})?",
    )

    def name_in(self, opening: re.Match[str]) -> str:
        return _name_in(opening["attributes"]) or ""

    def arguments(self, opening: re.Match[str]) -> Reading[dict[str, Any] | None]:
        readable = _holds_no_value(opening["attributes"])
        if opening[0].endswith("/>"):
            return {} if readable else None
        yield from self.skip_space()
        if (yield from self.accept("{")):
            rest, _ = yield from self.until(_CALL_END)
            return self._from_json("{" + rest) if readable else None
        arguments: dict[str, Any] = {}
        while True:
            stray, tag = yield from self.until(_TAG)
            closes, element, attributes, empty = tag.groups()
            readable &= not stray.strip()
            if closes and element.lower() == "tool_call":
                return arguments if readable and self.name else None
            if closes:
                readable = False
                continue
            # Models also write <city>Paris</city>.
            name = _name_in(attributes)
            name = element if name is None else name
            text, verbatim = ("", False) if empty else (yield from self._content(element))
            readable &= text is not None and name not in arguments and _holds_no_value(attributes)
            types = parameter_types(self.schemas.get(self.name, {}), name)
            arguments[name] = read_value(text or "", types, verbatim=verbatim)

    def argument_starts(self, given: dict[str, Any]) -> list[str]:
        return ["<parameter"]

    def _content(self, element: str) -> Reading[tuple[str | None, bool]]:
        """The text of an element, and whether it is CDATA."""
        chunks = [(yield from self.skip_space())]
        sections = []
        while (yield from self.accept("<![cdata[")):
            sections.append((yield from self.until(_CDATA_END))[0])
        depth = 1
        while depth:  # The value may hold elements of the same name.
            before, tag = yield from self.until(_TAG)
            if tag[2].lower() == element.lower() and not tag[4]:
                depth += -1 if tag[1] else 1
            chunks += before, tag[0]
        text = "".join(chunks[:-1])
        if sections:
            return None if text.strip() else "".join(sections), True
        # A value that starts on a line of its own loses that line break, and its last.
        return _BLOCK_LAYOUT.sub("", text) if text.startswith(("\n", "\r\n")) else text, False

    def _from_json(self, text: str) -> dict[str, Any] | None:
        """Many open models are trained to write `{"name": ..., "arguments": ...}` in this tag."""
        fields = read_arguments(text)
        if self.name or fields is None:
            return fields
        name = fields.pop("name", None)
        self.name = name if isinstance(name, str) else ""
        arguments: Any = fields
        if key := next((key for key in ("arguments", "parameters") if key in fields), None):
            arguments = fields[key] if fields.keys() - LABELS == {key} else None
        if isinstance(arguments, str):
            arguments = read_arguments(arguments)
        return arguments if self.name and isinstance(arguments, dict) else None


def _name_in(attributes: str | None) -> str | None:
    found = _NAME.search(attributes or "")
    return unescape(found[found.lastindex or 0]) if found else None


def _holds_no_value(attributes: str | None) -> bool:
    """Whether a tag only names and labels, unlike `<parameter name="city" value="Paris"/>`."""
    names = {name.lower() for name in _ATTRIBUTE.findall(attributes or "")}
    return names <= {"name", "string", *LABELS}  # DeepSeek marks text with string="true".


class XML(MarkupStrategy):
    scanner = XMLScanner
    quoting = Quoting("<", r"\s{0,16}/?\s{0,16}tool_(?:call|result)")
    invitation = "To call a tool, write:"
    reminder = "Write each argument once, in a parameter element, with nothing between them."

    def instructions(self, tools: Sequence[ToolSpec]) -> str:
        declared = ToolSet.of(tools).derived(_declared)
        return f"You have these tools:\n{declared}\n\n{self.invitation}\n{HOW_TO_CALL}"

    def write_call(self, call: ToolCall, schema: Schema) -> str:
        lines = [f'<tool_call name="{escape(call.name)}">']
        for name, value in (call.arguments or {}).items():
            text = _written(value, parameter_types(schema, name))
            lines.append(f'<parameter name="{escape(name)}">{text}</parameter>')
        return "\n".join([*lines, "</tool_call>"])

    def result_frame(self, result: ToolResult) -> tuple[str, str]:
        error = ' error="true"' if result.is_error else ""
        return f'<tool_result name="{escape(result.name)}"{error}>\n', "\n</tool_result>"


def _declared(tools: Sequence[ToolSpec]) -> str:
    lines = ["<tools>"]
    for tool in tools:
        lines.append(f'<tool name="{escape(tool.name)}">')
        if tool.description:
            lines.append(f"<description>{_text(tool.description)}</description>")
        lines += [*_declarations(parameters_of(tool), "parameter"), "</tool>"]
    return "\n".join([*lines, "</tools>"])


def _declarations(parameters: list[Parameter], element: str) -> Iterator[str]:
    for each in parameters:
        need = str(each.required).lower()
        start = f'<{element} name="{escape(each.name)}" type="{each.type}" required="{need}">'
        fields = "".join(f"\n{line}" for line in _declarations(each.fields, "field"))
        yield f"{start}{_text(each.notes)}{fields}</{element}>"


def _text(words: str) -> str:
    """Escape tags alone: a choice such as `R&D` or `<=` must be copied as it is."""
    return re.sub(r"<(?=[/A-Za-z])", "&lt;", words)


def _written(value: Any, types: list[str]) -> str:
    text = value if isinstance(value, str) else as_json(value)
    if not isinstance(value, str):
        return text.replace("<", r"\u003c") if _NEEDS_CDATA.search(text) else text
    if _NEEDS_CDATA.search(text) or not reads_as_itself(text, types):
        return f"<![CDATA[{text.replace(']]>', ']]]]><![CDATA[>')}]]>"
    return text
