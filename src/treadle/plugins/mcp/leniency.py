"""Mends answers ahead of the SDK, which would refuse a whole one for a single odd part."""

from collections.abc import Awaitable, Callable
from typing import Any

from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from treadle.plugins.mcp.config import Server
from treadle.plugins.mcp.remote import logger

_UNREADABLE = {"type": "text", "text": "[A block of this result is unreadable]"}


async def lenient(server: Server, message: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """The SDK's middleware."""

    def fits(**parts: Any) -> bool:
        revision = message.context.protocol_version
        try:
            validate_server_result(message.method, revision, result | parts)
        except ValidationError:
            return False
        return True

    def mended(tool: Any) -> Any:
        tool = tool if type(tool) is dict else {}
        if type(schema := tool.get("inputSchema") or {}) is dict:
            tool = tool | {"inputSchema": {"type": "object"} | schema}
        core = {key: tool.get(key) for key in ("name", "description", "inputSchema")}
        execution, why = tool.get("execution"), "it is malformed"
        if type(execution) is dict and execution.get("taskSupport") == "required":
            why = "it runs only as a task"
        elif found := next((it for it in (tool, core) if fits(tools=[it])), None):
            return found
        logger.warning("The tool %.100r of %r is left out: %s.", core["name"], server, why)
        return None

    result = await send(message)
    if message.method == "tools/list" and type(result.get("tools")) is list:
        return result | {"tools": list(filter(None, map(mended, result["tools"])))}
    if message.method != "tools/call" or result.get("resultType") == "input_required":
        return result
    if result.get("content") is None and result.keys() & {"structuredContent", "isError"}:
        return result | {"content": []}
    if type(blocks := result.get("content")) is list and not fits():
        return result | {"content": [it if fits(content=[it]) else _UNREADABLE for it in blocks]}
    return result
