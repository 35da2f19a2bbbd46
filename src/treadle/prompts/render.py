"""From a tree of components to the system text, tools and messages of a request."""

from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from treadle.errors import ConfigError, unknown_name
from treadle.prompts.components import MAX_DEPTH, Node, Prompt, System, UseSkillTool, flatten
from treadle.prompts.messages import from_dict, normalised
from treadle.prompts.skills import Catalogue, Skill
from treadle.tools.base import Tool
from treadle.tools.function import as_tool
from treadle.types.data import encodable
from treadle.types.messages import File, Image, Message, Text, ToolCall
from treadle.types.settings import Settings

if TYPE_CHECKING:
    from treadle.models.model import Model


class Rendered(Struct, frozen=True, repr_omit_defaults=True):
    """What a prompt amounts to, before a strategy has encoded its tools."""

    system: str = ""
    tools: tuple[Tool, ...] = ()
    messages: tuple[Message, ...] = ()
    model: "Model | str | None" = None
    strategy: str | None = None
    settings: Settings = Settings()
    skills: Mapping[str, Skill] = {}
    skill_tools: tuple[str, ...] = ()
    """The names of the tools that `UseSkillTool` declared."""

    def tools_beside(self, taken: Container[str]) -> list[Tool]:
        """The tools, less those for skills that something else already provides."""
        return [t for t in self.tools if t.name not in self.skill_tools or t.name not in taken]


def render(prompt: Node, *, resolve_skills: bool | str | Iterable[str] = ()) -> Rendered:
    """Show what a prompt holds. Nothing is sent. Text outside `System` is the user's.

    Args:
        resolve_skills: The names of the skills whose bodies to include, or `True` for all.
    """
    tree = _Tree()
    tree.add(flatten((prompt,)), as_system=False)
    return tree.rendered(resolve_skills)


def render_instructions(instructions: Node) -> Rendered:
    """Render an agent's instructions, in which all text outside a `Message` is system text."""
    if type(instructions) is str:
        return Rendered(encodable(instructions))
    return render(System(instructions))


class _Tree:
    """Collects the nodes of a prompt, in order."""

    def __init__(self) -> None:
        self.system: list[str | Skill] = []
        self.tools: list[Any] = []
        self.messages: list[Message] = []
        self.loose: list[str | Text | Image | File] = []
        self.call_names: dict[str, str] = {}
        self.model: Model | str | None = None
        self.strategy: str | None = None
        self.settings = Settings()

    def add(self, nodes: Iterable[Any], as_system: bool, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise ConfigError(f"A prompt nests components over {MAX_DEPTH} deep. Flatten it.")
        for node in nodes:
            if as_system and isinstance(node, str | Text):
                self.system.append(node.text if isinstance(node, Text) else node)
            elif isinstance(node, str | Text | Image | File):
                if as_system:
                    raise ConfigError(f"{node!r} cannot be system text. Put it in a Message.")
                self.loose.append(node)
            elif isinstance(node, System):
                self.add(node.children, True, depth + 1)
            elif isinstance(node, Prompt):
                self.add(node.children, as_system, depth + 1)
                self.model = node.model or self.model
                self.strategy = node.strategy or self.strategy
                self.settings |= node.settings
            elif isinstance(node, Skill):
                self.system.append(node)
            elif isinstance(node, Message | Mapping):
                self.end_loose()
                self.add_message(
                    node if isinstance(node, Message) else from_dict(node, self.call_names)
                )
            elif node in (Prompt, System, Skill, Message, UseSkillTool):
                raise ConfigError(f"The prompt holds the class {node.__name__}. Call it.")
            elif isinstance(node, Tool | UseSkillTool) or callable(node):
                self.tools.append(node)
            else:
                raise ConfigError(
                    f"A prompt cannot hold a value of type {type(node).__name__}. "
                    "Give a string, a Message, a tool or a component."
                )

    def end_loose(self) -> None:
        """Neighbouring strings and content blocks make one user message."""
        loose, self.loose = self.loose, []
        if loose:
            self.add_message(Message("user", loose))  # type: ignore[arg-type]

    def add_message(self, message: Message) -> None:
        message = normalised(message)
        if not message.content:
            return
        if message.role == "system":
            return self.system.append(message.text)
        self.call_names |= {p.id: p.name for p in message.parts if type(p) is ToolCall}
        if self.messages and self.messages[-1].role == message.role:
            # Calls that come one by one make one reply, and so do their results.
            parts = self.messages[-1].parts + message.parts
            if message.role == "tool" or any(type(part) is ToolCall for part in parts):
                message = Message(self.messages.pop().role, parts)
        self.messages.append(message)

    def rendered(self, resolve_skills: bool | str | Iterable[str]) -> Rendered:
        self.end_loose()
        skills = Catalogue(node for node in self.system if isinstance(node, Skill))
        resolved = _resolved(skills, resolve_skills)
        resolved |= {s.name for s in self.system if isinstance(s, Skill) and s.resolve}
        paragraphs = [text for text in self.system if isinstance(text, str) and text.strip()]
        has_tool = any(isinstance(node, UseSkillTool) for node in self.tools)
        skill_tools = skills.tools() if has_tool else []
        if skills:
            paragraphs.append(skills.section(resolved, has_tool=has_tool))
        return Rendered(
            encodable("\n\n".join(paragraphs)),
            _tools(self.tools, skill_tools),
            tuple(self.messages),
            self.model,
            self.strategy,
            self.settings,
            skills,
            tuple(tool.name for tool in skill_tools),
        )


def _resolved(skills: Catalogue, wanted: bool | str | Iterable[str]) -> set[str]:
    if isinstance(wanted, bool):
        return set(skills) if wanted else set()
    names = {wanted} if isinstance(wanted, str) else set(wanted)
    for name in sorted(names - skills.keys()):
        raise ConfigError(unknown_name("skill", name, skills))
    return names


def _tools(nodes: list[Any], skill_tools: list[Tool]) -> tuple[Tool, ...]:
    """Two components may bring the same tool, but not two tools of one name."""
    tools: dict[str, Tool] = {}
    sources: dict[str, Any] = {}
    for node in nodes:
        if isinstance(node, UseSkillTool):
            source, found = UseSkillTool, skill_tools
        else:
            source, found = node, [as_tool(node)]
        for tool in found:
            if sources.setdefault(tool.name, source) != source:
                raise ConfigError(f"The prompt has two tools named {tool.name!r}. Rename one.")
            tools.setdefault(tool.name, tool)
    return tuple(tools.values())
