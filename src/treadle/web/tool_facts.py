"""What a chat must know of a tool, given only the name that a log has for it."""

import sys
from typing import Any, Literal

from treadle.agent import Agent
from treadle.runtime import Delegate
from treadle.tools import ProxyTool, Tool
from treadle.tools.redaction import for_approver, redacted
from treadle.types import ApprovalDecided, CallStarted, Pending, SessionId


class ToolFacts:
    """An agent's tools and its sub-agents', as they are now. Several may share a name."""

    def __init__(self, agent: Agent[Any]) -> None:
        self._agent = agent

    def kind(self, name: str) -> Literal["tool", "agent", "client"]:
        tool = next(iter(self._named(name)), None)
        if isinstance(tool, Delegate):
            return "agent"
        return "client" if isinstance(tool, ProxyTool) and not tool.callback else "tool"

    def is_repeatable(self, name: str) -> bool:
        tools = self._named(name)
        return bool(tools) and all(tool.read_only or tool.idempotent for tool in tools)

    def redacted(self, name: str, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        """`None` if it is not known which of them to hide."""
        if arguments is None or not (tools := self._named(name)):
            return None
        for tool in tools:
            arguments = redacted(arguments, tool.redact)
        return arguments

    def in_doubt(self, session: str, owner: str | None, call: CallStarted) -> Pending:
        """A call whose outcome is open, as a request to settle it."""
        tools, secret = self._named(call.name), call.redact
        if secret is None:  # With nothing to say which fields are secret, all of them are.
            secret = tuple(
                [name for it in tools for name in it.redact] if tools else call.arguments
            )
        return Pending(
            id=call.call_id,
            session=SessionId(session),
            call_id=call.call_id,
            tool=call.name,
            arguments=redacted(call.arguments, secret),
            principal=owner,
            asked_at=call.at,
            expires_at=sys.float_info.max,
            reason="It was interrupted, and may have had its effect.",
            unmasked=for_approver(call.arguments, secret),
        )

    def _named(self, name: str) -> list[Tool]:
        return [tool for tool in self._agent.all_tools(below=True) if tool.name == name]


def decision_of(event: ApprovalDecided) -> str:
    if event.approved:
        return "answered" if event.answer else "approved"
    return "kept" if event.keep else "rejected"
