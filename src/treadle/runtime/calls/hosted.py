"""A call of a hosted MCP server, as a tool.

The provider makes the call when it is sent the approval, so that sending is the tool's body. It
is a request of its own, made once. History holds only the call and its result, so no retry,
fallback or resume of a step can carry an approval.
"""

from collections.abc import Iterator
from typing import Any, cast

from msgspec import json
from msgspec.structs import replace

from treadle.errors import ConfigError, ModelError, OutcomeUnknown, ToolError
from treadle.models import Model, Request
from treadle.runtime.turn.turn import Turn
from treadle.tools import Context, Tool
from treadle.types import HostedMCP, Message, Opaque, Reply, Settings, ToolCall
from treadle.types.messages import HOSTED

_ASK = "Make the approved call and no other, and then say: done."
_NOT_TAKEN = (401, 403, 429)
"""The statuses that say that the provider never began on a request."""


class _Approval:
    """Stands for the model, and adds the approval behind the hooks, which may send again."""

    def __init__(self, model: Model, asked: dict[str, Any]) -> None:
        self.ref, self._model = model.ref, model
        given = {"type": "mcp_approval_response", "approval_request_id": asked["id"]}
        self._unsent = [[{"role": "user", "content": _ASK}, asked, given | {"approve": True}]]

    async def complete(self, request: Request, emit: None) -> Reply:
        if not self._unsent:
            raise OutcomeUnknown("The request that approved it failed.")
        settings = request.settings | Settings(options={"input": self._unsent.pop()})
        try:
            return await self._model.send_once(replace(request, settings=settings))
        except ConfigError as error:
            raise ToolError("The call was not made: its model is not set up.") from error
        except ModelError as error:
            if error.status in _NOT_TAKEN:
                raise ToolError(f"The call was not made: HTTP {error.status}.") from error
            raise OutcomeUnknown("The request that approved it failed.") from error


class HostedMCPCall(Tool):
    def __init__(self, turn: Turn, call: ToolCall) -> None:
        assert call.state
        self.name, self.parameters = call.name, {"type": "object"}
        self._asked = call.state[HOSTED]
        # The model that asked comes first, since it may be a fallback.
        origin = turn.progress.replies[-1].reply.provider if turn.progress.replies else ""
        hosts = sorted(self._hosts(turn, turn.model), key=lambda it: it[0].ref.provider != origin)
        self._host = hosts[0] if hosts else None
        self.approval = not hosts or hosts[0][1].approval

    def _hosts(self, turn: Turn, model: Model) -> Iterator[tuple[Model, HostedMCP]]:
        for tool in (model.settings | turn.setup.settings).hosted_tools or ():
            is_named = type(tool) is HostedMCP and tool.name == self._asked["server_label"]
            if is_named and model.ref.protocol == "openai-responses":
                yield model, cast(HostedMCP, tool)
        for fallback in model.fallbacks:
            yield from self._hosts(turn, fallback)

    async def execute(self, arguments: dict[str, Any], context: Context) -> Any:
        if not self._host:
            raise ToolError("The call was not made: its server is no longer a hosted tool.")
        (model, server), asked = self._host, self._asked
        approval = _Approval(model, asked | {"arguments": json.encode(arguments).decode()})
        only = (replace(server, tools=(asked["name"],), read_only=False),)
        settings = Settings(hosted_tools=only, web_search=False)
        request = Request(messages=[Message("user", _ASK)], settings=settings, purpose="hosted")
        reply = await Turn.of(context).ask(request, cast(Model, approval))
        for item in (part.state for part in reply.parts if type(part) is Opaque):
            if item.get("type") == "mcp_call" and item.get("name") == asked["name"]:
                if not (error := item.get("error")) and item.get("output") is not None:
                    return item["output"]
                if isinstance(error, dict) and error.get("type") == "mcp_tool_execution_error":
                    raise ToolError(json.encode(error.get("content")).decode())
        raise OutcomeUnknown("The provider did not report a result.")
