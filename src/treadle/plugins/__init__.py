"""The built-in plugins, which load on first use. Those here use only what a user's plugin can."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.plugins.ask_user import AskUser as AskUser
    from treadle.plugins.audit import Audit as Audit
    from treadle.plugins.compaction import Compaction as Compaction
    from treadle.plugins.completion import Completion as Completion
    from treadle.plugins.files import Files as Files
    from treadle.plugins.follow_ups import FollowUps as FollowUps
    from treadle.plugins.mcp import MCP as MCP
    from treadle.plugins.memory import Memory as Memory
    from treadle.plugins.recall import Recall as Recall
    from treadle.plugins.rules import identity as identity
    from treadle.plugins.rules import working_rules as working_rules
    from treadle.plugins.search import WebSearch as WebSearch
    from treadle.plugins.search import search_actions as search_actions
    from treadle.plugins.shell import Shell as Shell
    from treadle.plugins.skills import Skills as Skills
    from treadle.plugins.todos import Todos as Todos
    from treadle.plugins.tracing import Tracing as Tracing
    from treadle.plugins.workspace import Workspace as Workspace
    from treadle.workflows.scripts import CodeMode as CodeMode
else:
    _MODULES = {
        "MCP": "mcp",
        "AskUser": "ask_user",
        "Audit": "audit",
        "CodeMode": ".workflows.scripts",
        "Compaction": "compaction",
        "Completion": "completion",
        "Files": "files",
        "FollowUps": "follow_ups",
        "Memory": "memory",
        "Recall": "recall",
        "Shell": "shell",
        "Skills": "skills",
        "Todos": "todos",
        "Tracing": "tracing",
        "WebSearch": "search",
        "Workspace": "workspace",
        "identity": "rules",
        "search_actions": "search",
        "working_rules": "rules",
    }
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'treadle.plugins' has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES[name]}", __name__), name)
