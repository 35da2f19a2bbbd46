"""An agent from a folder: `system.md`, `tools.py`, `skills/`, `.env` and a stack file."""

from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from treadle.agent.agent import Agent, being_loaded
from treadle.agent.code import import_file, tools_in
from treadle.agent.failures import users_code
from treadle.agent.locate import STACK_FILES, part_of
from treadle.errors import ConfigError
from treadle.models import Model
from treadle.runtime import Delegate, Host
from treadle.tools.reserved import reserve

_owners: WeakKeyDictionary[Agent[Any], WeakSet[Host]] = WeakKeyDictionary()
"""A file is imported once, so all the agents that were loaded from it share its sub-agents."""


def read_agent(path: Path) -> Agent[Any]:
    """A folder, or a stack file. One named `treadle.yml` stands for its whole folder."""
    built: list[Agent[Any]] = []
    loading = being_loaded.set(built)
    try:
        if path.is_dir() or (path.name.lower() in STACK_FILES and path.exists()):
            arguments = _folder(path if path.is_dir() else path.parent)
        else:
            _read_environment(path.parent)
            arguments = {"name": path.stem} | _stack(path)
    finally:
        being_loaded.reset(loading)
    for each in built:
        _owners[each] = WeakSet()
    if _owners:
        arguments["plugins"].append(_own_sub_agents)
    model = arguments.pop("model", None)
    with users_code(str(path)):
        agent: Agent[Any] = Agent(**arguments)
        # The model comes last, because a plugin may bring its provider.
        agent._override(model=Model(**model) if isinstance(model, dict) else model)
    return agent


def _own_sub_agents(host: Host) -> None:
    """A plugin that closes the sub-agents which a loader has built, with the last that has them."""

    async def let_go(agent: Agent[Any]) -> None:
        _owners[agent].discard(host)
        if not _owners[agent]:
            await agent.aclose()

    def own_those_of(parent: Agent[Any]) -> None:
        for tool in parent.all_tools():
            agent = tool.runtime.shared.services["agent"] if isinstance(tool, Delegate) else None
            if agent and agent in _owners and host not in _owners[agent]:
                _owners[agent].add(host)
                agent._open_again()
                host.on_dispose(partial(let_go, agent))
                own_those_of(agent)

    own_those_of(host.service("agent"))


def _folder(folder: Path) -> dict[str, Any]:
    reserve(*(folder / name for name in (*STACK_FILES, "system.md", "tools.py", "skills")))
    _read_environment(folder)
    stack = part_of(folder, *STACK_FILES)
    arguments: dict[str, Any] = {"name": folder.name, "tools": [], "plugins": []}
    arguments |= _stack(stack) if stack else {}
    if system := part_of(folder, "system.md"):
        texts = (_text(system).strip(), arguments.get("instructions"))
        arguments["instructions"] = "\n\n".join(filter(None, texts))
    if tools := part_of(folder, "tools.py"):
        listed = {tool.origin for tool in arguments["tools"] if hasattr(tool, "origin")}
        own = tools_in(import_file(tools))
        arguments["tools"][:0] = [tool for tool in own if getattr(tool, "origin", 0) not in listed]
    if (skills := part_of(folder, "skills")) and skills.is_dir():
        from treadle.plugins import Skills

        if not any(isinstance(plugin, Skills) for plugin in arguments["plugins"]):
            arguments["plugins"].append(Skills(skills))
    return arguments


def _stack(path: Path) -> dict[str, Any]:
    from treadle.agent.stack_file import read_stack

    reserve(path)
    text = _text(path)
    with users_code(str(path)):
        return read_stack(text, path.parent)


def _read_environment(folder: Path) -> None:
    reserve(folder / ".env")
    # A password manager may serve it as a pipe, and a folder of this name is a virtualenv.
    if (path := folder / ".env").exists() and not path.is_dir():
        from treadle.agent.environment import set_variables

        text = _text(path)
        with users_code(str(path)):
            set_variables(text, path)


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
