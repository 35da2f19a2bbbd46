"""A chat runtime that needs no web framework, and the ASGI app that serves it."""

from typing import TYPE_CHECKING, Any

from treadle.errors import needs_extra
from treadle.web.controller import ChatController
from treadle.web.shared import ClientTools, SharedState
from treadle.web.snapshot import (
    AssistantMessage,
    Attachment,
    ChatMessage,
    Notice,
    Snapshot,
    ToolMessage,
    UserMessage,
)
from treadle.web.store import ChatStore

if TYPE_CHECKING:
    from treadle.web.app import create_app

__all__ = [
    "AssistantMessage",
    "Attachment",
    "ChatController",
    "ChatMessage",
    "ChatStore",
    "ClientTools",
    "Notice",
    "SharedState",
    "Snapshot",
    "ToolMessage",
    "UserMessage",
    "create_app",
]


def __getattr__(name: str) -> Any:
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs_extra("web"):
        from treadle.web.app import create_app
    return create_app
