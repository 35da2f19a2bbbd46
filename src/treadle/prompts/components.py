"""The pieces that a prompt is made of. A component is any function that returns some."""

from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import msgspec

from treadle.errors import ConfigError, unknown_name
from treadle.types.messages import Content, Message
from treadle.types.settings import Settings

if TYPE_CHECKING:
    from treadle.models.model import Model
    from treadle.prompts.skills import Skill
    from treadle.tools.base import Tool

Node: TypeAlias = Union[
    str,
    bool,
    Content,
    Message,
    "Prompt",
    "System",
    "Skill",
    "UseSkillTool",
    "Tool",
    Callable[..., Any],
    Mapping[str, Any],
    Iterable["Node"],
    None,
]
"""Anything that can stand in a prompt. A function is a tool, and a mapping is a message."""

MAX_DEPTH = 100


class Prompt:
    """A group of components. `settings` are the fields of `Settings`, such as `temperature`.

    What an outer prompt sets overrides what the prompts inside it set.
    """

    __slots__ = ("children", "model", "settings", "strategy")

    def __init__(
        self,
        *children: Node,
        model: "Model | str | None" = None,
        strategy: str | None = None,
        **settings: Any,
    ) -> None:
        self.children = flatten(children)
        self.model = model
        self.strategy = strategy
        self.settings = as_settings(settings)


class System:
    """System text. Each string is a paragraph, and skills and tools may stand among them."""

    __slots__ = ("children",)

    def __init__(self, *children: Node) -> None:
        self.children = flatten(children)


class UseSkillTool:
    """Declares `use_skill(skill_name)` for the skills of the prompt that it stands in."""


def as_settings(options: Mapping[str, Any]) -> Settings:
    for name in options:
        if name not in Settings.__struct_fields__:
            raise ConfigError(unknown_name("setting", name, Settings.__struct_fields__))
    if isinstance(options.get("stop"), str):
        options = {**options, "stop": [options["stop"]]}
    try:
        return msgspec.convert(options, Settings)
    except msgspec.ValidationError as error:
        raise ConfigError(f"A setting is wrong: {error}") from None


def flatten(nodes: Iterable[Any]) -> tuple[Any, ...]:
    """Open nested lists and generators, and drop what `condition and component` leaves."""
    return tuple(_leaves(nodes, 0))


def _leaves(nodes: Iterable[Any], depth: int) -> Iterator[Any]:
    if depth > MAX_DEPTH:
        raise ConfigError(f"A prompt nests lists over {MAX_DEPTH} deep. Does one hold itself?")
    for node in nodes:
        if isinstance(node, list | tuple | Iterator | ValuesView):
            yield from _leaves(node, depth + 1)
        elif node:
            yield node
