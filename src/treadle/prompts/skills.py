"""Skills: instructions that cost one line of a prompt until they are needed."""

import os
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from pathlib import Path, PureWindowsPath

from msgspec.structs import replace

from treadle.errors import ConfigError, ToolError, logger, unknown_name
from treadle.tools.base import Tool
from treadle.tools.context import Context
from treadle.tools.function import tool
from treadle.tools.reserved import reserve
from treadle.tools.results import media_in
from treadle.types.messages import File, Image

MAX_SKILL_BYTES = 1_000_000
MAX_RESOURCE_BYTES = 5_000_000
MAX_LISTED_RESOURCES = 100


class Skill:
    """A Markdown file with YAML front matter, or a folder with a `SKILL.md` and resources.

    Args:
        resolve: Put its body in the prompt, in place of its line in the catalogue.
    """

    def __init__(self, path: str | os.PathLike[str], *, resolve: bool = False) -> None:
        from treadle.prompts.front_matter import read_front_matter

        file = Path(path).expanduser().absolute()
        if file.is_dir():
            file = _main_file(file) or file / "SKILL.md"
        self.path = file
        self.resolve = resolve
        self.folder = file.parent.resolve() if _is_main(file) else None
        """Where its resources are. A single file has none: its neighbours are not its own."""
        reserve(file, file.parent if self.folder else file)
        try:
            text = _read(file, MAX_SKILL_BYTES).decode("utf-8-sig")
            self.metadata, self.body = read_front_matter(text)
        except UnicodeError:
            raise ConfigError(f"Cannot read the skill {file}: save it as UTF-8.") from None
        except (OSError, ValueError) as error:
            raise ConfigError(f"Cannot read the skill {file}: {_reason(error)}.") from None
        self.name: str = self.metadata.get("name") or (
            self.folder.name if self.folder else file.stem
        )
        self.description: str = self.metadata["description"]
        flag = str(self.metadata.get("disable-model-invocation", "")).lower()
        self.user_only = flag not in ("", "false", "no", "off", "0")
        """Only a person may invoke it. A model is not told of it, and cannot load it."""

    def __repr__(self) -> str:
        return f"Skill({str(self.path)!r})"

    @property
    def instructions(self) -> str:
        """What the model is given when the skill is used: its body, and its resources' names."""
        text = f"# Skill: {self.name}\n\n{self.body}"
        if names := list(islice(self.resources(), MAX_LISTED_RESOURCES + 1)):
            names[MAX_LISTED_RESOURCES:] = ["and more"] * (len(names) > MAX_LISTED_RESOURCES)
            text += "\n\nResources of this skill:" + "".join(f"\n- {name}" for name in names)
        return text

    def resources(self) -> Iterator[str]:
        """The paths that `read` takes, in a stable order."""
        for parent, folders, files in os.walk(self.folder) if self.folder else ():
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
            for name in sorted(files):
                path = Path(parent, name).relative_to(self.folder or "").as_posix()
                if path.lower() != "skill.md" and self._locate(path):
                    yield path

    def read(self, resource: str) -> str | Image | File:
        """A file of the skill's folder. Any other path is a `ToolError`."""
        file = self._locate(resource)
        if file is None:
            known = islice(self.resources(), MAX_LISTED_RESOURCES)
            raise ToolError(unknown_name("resource", resource, known))
        try:
            media = media_in(data := _read(file, MAX_RESOURCE_BYTES))
            return replace(media, name=file.name) if media else data.decode("utf-8-sig")
        except UnicodeError:
            raise ToolError(f"{resource} is not UTF-8 text, an image or a PDF.") from None
        except (OSError, ValueError) as error:
            raise ToolError(f"Cannot read {resource}: {_reason(error)}.") from None

    def _locate(self, resource: str) -> Path | None:
        """Hidden files are left out, since that is where keys are kept."""
        # Refused unseen: on Windows, even resolving \\host\share reaches that host.
        if self.folder is None or PureWindowsPath(resource).anchor:
            return None
        try:
            file = (self.folder / resource.replace("\\", "/")).resolve()
            hidden = any(part.startswith(".") for part in file.relative_to(self.folder).parts)
            return file if not hidden and file.is_file() else None
        except (OSError, ValueError, RuntimeError):  # Outside, a NUL, or a loop of links.
            return None


class Catalogue(dict[str, Skill]):
    """Skills by name, as a model sees and uses them."""

    def __init__(self, skills: Iterable[Skill]) -> None:
        for skill in skills:
            first = self.setdefault(skill.name, skill)
            if first is not skill and first.path.resolve() != skill.path.resolve():
                raise ConfigError(
                    f"{first.path} and {skill.path} are both named {skill.name!r}. Rename one."
                )

    def section(self, resolved: Container[str], *, has_tool: bool) -> str:
        """System text: a line for each skill, but the whole of those that are `resolved`."""
        listed = [s for s in self.values() if s.name not in resolved and not s.user_only]
        lines = [f"- {s.name}: {s.description}" for s in listed]
        advice = " (when one fits the task, load it with use_skill first)" if has_tool else ""
        heading = f"Skills{advice}:"
        blocks = ["\n".join([heading, *lines])] if lines else []
        return "\n\n".join(blocks + [s.instructions for s in self.values() if s.name in resolved])

    def tools(self) -> list[Tool]:
        """`use_skill`, and `read_skill_resource` if any skill has resources."""
        tools: list[Tool] = [tool(self.use_skill, read_only=True, granted=True, remember=_pointer)]
        tools[0].whole_up_to = 2 * MAX_SKILL_BYTES  # Instructions with a gap would mislead.
        if any(any(skill.resources()) for skill in self.values()):
            tools.append(tool(self.read_skill_resource, read_only=True, granted=True))
        return tools

    def use_skill(self, skill_name: str, context: Context) -> str:
        """Load the full instructions of a skill.

        Args:
            skill_name: Its name in the list of skills.
        """
        offered = {name: it for name, it in self._known(context).items() if not it.user_only}
        if skill_name not in offered:
            raise ToolError(unknown_name("skill", skill_name, offered))
        return offered[skill_name].instructions

    def read_skill_resource(
        self, skill_name: str, path: str, context: Context
    ) -> str | Image | File:
        """Read a file that belongs to a skill.

        Args:
            skill_name: The name of the skill.
            path: The file, as the skill's instructions name it.
        """
        known = self._known(context)
        if not (skill := known.get(skill_name)):
            offered = [name for name, it in known.items() if not it.user_only]
            raise ToolError(unknown_name("skill", skill_name, offered))
        if skill.folder:  # The skills of a collection link to each other's files.
            place = Path(os.path.normpath(skill.folder / path.replace("\\", "/")))
            for other in (skill, *known.values()) if not PureWindowsPath(path).anchor else ():
                if other.folder and place.is_relative_to(other.folder):
                    skill, path = other, place.relative_to(other.folder).as_posix()
                    break
        if skill.user_only and _is_main(Path(path)):
            raise ToolError(f"Only the user can invoke the skill {skill.name}.")
        return skill.read(path)

    def _known(self, context: Context) -> dict[str, Skill]:
        """An agent has one `use_skill`, so a plugin's answers for the instructions' skills too."""
        return {**self, **(context.turn.prefix.instructions.skills if context.turn else {})}


def _pointer(instructions: str) -> str:
    """What a compaction keeps of a skill: a summary would blur it, and the whole may not fit."""
    title = instructions.partition("\n")[0].removeprefix("# ")
    return f"{title} was loaded. Load it again if it still applies."


def load_skills(path: str | os.PathLike[str]) -> list[Skill]:
    """Every skill in a folder and its subfolders.

    One that cannot be read is left out with a warning. If none can, that is a `ConfigError`.
    """
    reserve(path)
    root = Path(path).expanduser()
    paths = list(_skill_paths(root, set()))
    if not any(it.is_dir() for it in paths) and root.is_dir():
        # Some collections keep every skill under `.curated` or `.claude/skills`.
        hidden = [it for it in _entries(root) if it.name.startswith(".") and it.is_dir()]
        paths += [it for folder in hidden for it in _skill_paths(folder, set()) if it.is_dir()]
    skills: dict[str, Skill] = {}
    problems = []
    for found in paths:
        try:
            skill = Skill(found)
            Catalogue([skills.setdefault(skill.name, skill), skill])  # Refuses a second of a name.
        except ConfigError as error:
            problems.append(str(error))
    if problems and not skills:
        raise ConfigError("\n".join(problems))
    for problem in problems:
        logger.warning("A skill is left out. %s", problem)
    return list(skills.values())


def _skill_paths(path: Path, seen: set[Path]) -> Iterator[Path]:
    if not path.is_dir() or _main_file(path):
        yield path
    elif (real := path.resolve()) not in seen:  # Links may form a loop.
        seen.add(real)
        for entry in _entries(path):
            name = entry.name.lower()
            is_skill_file = name.endswith((".md", ".markdown")) and not name.startswith("readme.")
            if not name.startswith(".") and (is_skill_file or entry.is_dir() or not entry.exists()):
                yield from _skill_paths(entry, seen)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise ConfigError(f"Cannot read the skills in {folder}: {_reason(error)}.") from None


def _main_file(folder: Path) -> Path | None:
    return next(filter(_is_main, _entries(folder)), None)


def _is_main(file: Path) -> bool:
    return file.name.lower() == "skill.md"


def _read(file: Path, limit: int) -> bytes:
    if file.stat().st_size > limit:
        raise ValueError(f"it is larger than {limit:,} bytes")
    return file.read_bytes()


def _reason(error: Exception) -> object:
    return getattr(error, "strerror", None) or error
