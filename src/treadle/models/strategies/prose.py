"""Tools described in plain words."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from treadle.models.schemas import choices
from treadle.models.strategies.parameters import branches, types_of
from treadle.models.toolset import ToolSet
from treadle.types.schemas import Schema
from treadle.types.settings import ToolSpec

_NOTED = {
    "minimum": "At least {}.",
    "maximum": "At most {}.",
    "exclusiveMinimum": "Above {}.",
    "exclusiveMaximum": "Below {}.",
    "multipleOf": "A multiple of {}.",
    "minLength": "At least {} characters.",
    "maxLength": "At most {} characters.",
    "minItems": "At least {} items.",
    "maxItems": "At most {} items.",
    "format": "Format: {}.",
    "pattern": "Pattern: {}.",
    "default": "Default: {}.",
}
_MAX_DEPTH = 20


class Parameter(NamedTuple):
    name: str
    type: str
    required: bool
    notes: str
    """Its description, choices and bounds."""
    fields: list["Parameter"]
    """Those of the object that it is, or of the objects that it holds."""


def as_json(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()


def describe_tools(tools: Sequence[ToolSpec]) -> str:
    """A paragraph for each tool, with a line for each parameter."""
    return ToolSet.of(tools).derived(_paragraphs)


def _paragraphs(tools: Sequence[ToolSpec]) -> str:
    return "\n\n".join(
        "\n".join([_joined(tool.name, tool.description), *_lines(parameters_of(tool))])
        for tool in tools
    )


def _lines(parameters: list[Parameter], indent: str = "") -> Iterator[str]:
    for each in parameters:
        need = "required" if each.required else "optional"
        yield _joined(f"{indent}- {each.name} ({each.type}, {need})", each.notes)
        yield from _lines(each.fields, indent + "  ")


def _joined(subject: str, words: str) -> str:
    return f"{subject}: {words}" if words else subject


def parameters_of(tool: ToolSpec) -> list[Parameter]:
    return _Outline(tool.parameters).fields(list(branches(tool.parameters, tool.parameters)), ())


class _Outline:
    """Spells out each object once, so that shared and cyclic references stay short."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self.places: dict[int, tuple[str, ...]] = {}

    def fields(self, nodes: list[Schema], path: tuple[str, ...]) -> list[Parameter]:
        objects = [node for node in nodes if node.get("properties") and id(node) not in self.places]
        self.places |= {id(node): path for node in objects}
        declared: dict[str, list[Any]] = {}
        for node in objects:
            for name, schema in node["properties"].items():
                declared.setdefault(name, []).append(schema)
        # Of alternative objects, a field is required only if they all require it.
        needs = [set(node.get("required", ())) for node in objects] or [set()]
        is_choice = any("anyOf" in node or "oneOf" in node for node in nodes)
        required = set.intersection(*needs) if is_choice else set.union(*needs)
        return [
            self.parameter({"anyOf": schemas}, (*path, name), name in required)
            for name, schemas in declared.items()
        ]

    def parameter(self, schema: Schema, path: tuple[str, ...], required: bool) -> Parameter:
        nodes: list[Schema] = []
        levels, seen, layer = [], set[int](), [schema]
        while found := [node for each in layer for node in branches(each, self.root, seen)]:
            nodes += found
            levels.append(" or ".join(types_of({"anyOf": layer}, self.root)))
            layer = [inner for node in found for inner in _contents(node)]
        notes = list(dict.fromkeys(self.notes(nodes)))
        fields = self.fields(nodes, path) if len(path) < _MAX_DEPTH else []
        return Parameter(path[-1], _type_words(levels), required, " ".join(notes), fields)

    def notes(self, nodes: list[Schema]) -> Iterator[str]:
        yield from (" ".join(str(n["description"]).split()) for n in nodes if n.get("description"))
        if options := [as_json(option) for node in nodes for option in choices(node)]:
            yield f"One of: {', '.join(dict.fromkeys(options))}."
        for node in nodes:
            for keyword, words in _NOTED.items():
                if node.get(keyword) is not None:
                    yield words.format(as_json(node[keyword]))
            if id(node) in self.places:
                yield f"Same fields as {'.'.join(self.places[id(node)]) or 'the arguments'}."


def _contents(node: Schema) -> list[Schema]:
    """The schemas of what an array or a free dictionary holds."""
    found = [*node.get("prefixItems", ()), node.get("items"), node.get("additionalProperties")]
    return [schema for schema in found if isinstance(schema, dict)]


def _type_words(levels: list[str]) -> str:
    """`["array or null", "string"]` gives `array of string or null`."""
    words = ""
    for level in reversed(levels):
        holder = "array" if "array" in level else "object"
        words = level.replace(holder, f"{holder} of {words}") if words else level
    return words or "any"
