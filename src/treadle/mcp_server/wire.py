"""Tools and their results in MCP's types."""

import re
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import mcp_types as mcp
import msgspec

from treadle.mcp_server.calls import Answer, moment
from treadle.models.schemas import wire_name
from treadle.tools import Tool
from treadle.tools.checking import Checker
from treadle.types import Content, Image, Pending, Text
from treadle.types.messages import text_of

_SAFE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class Listing:
    """Names and descriptions that are the same for every caller."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        # Those that need no grant, such as todos, serve a conversation of the agent's own.
        tools = [tool for tool in tools if not tool.granted]
        self.by_name = {tool.name: tool for tool in tools}
        """Under its own name, and under the listed one."""
        self._listed: dict[Tool, mcp.Tool] = {}
        self._outputs: dict[Tool, Checker] = {}
        for tool in tools:
            # MCP allows dots, but clients hand names on to providers that do not.
            name = tool.name.replace(".", "_")
            if not _SAFE_NAME.fullmatch(name) or self.by_name.get(name, tool) is not tool:
                name = wire_name(tool.name)
            self.by_name[name] = tool
            self._listed[tool] = self._describe(tool, name)

    def described(self, tools: Sequence[Tool]) -> list[mcp.Tool]:
        return [self._listed[tool] for tool in tools if tool in self._listed]

    def result(self, tool: Tool, answer: Answer | Pending) -> mcp.CallToolResult:
        if isinstance(answer, Pending):
            return _pending(answer)
        failed, blocks, data = answer.outcome != "ok", list(map(_block, answer.content)), None
        if not failed and (text := text_of(answer.content)).startswith("{"):
            with suppress(msgspec.DecodeError):
                data = msgspec.json.decode(text)
        if not failed and tool in self._outputs and not self._outputs[tool].accepts(data):
            # A client would throw the whole result away.
            failed, data = True, None
            note = "The tool ran, but its result was clipped or does not fit its output schema:"
            blocks.insert(0, mcp.TextContent(text=note))
        if answer.note:
            blocks.append(mcp.TextContent(text=answer.note))
        meta: dict[str, Any] = {"treadle/outcome": answer.outcome}
        if answer.replayed:
            meta["treadle/replayed"] = True
        result = mcp.CallToolResult(content=blocks, is_error=failed, _meta=meta)
        if data is not None:
            result.structured_content = data
        return result

    def _describe(self, tool: Tool, name: str) -> mcp.Tool:
        listed = mcp.Tool(
            name=name,
            title=tool.name,
            description=tool.spec.description,
            input_schema=tool.spec.parameters,
            annotations=mcp.ToolAnnotations(
                read_only_hint=tool.read_only, idempotent_hint=tool.read_only or tool.idempotent
            ),
        )
        # A result that misses its schema must go as an error, which invites a repeat.
        # And the TypeScript client holds even "pending" to the schema, and throws.
        repeatable, output = tool.read_only or tool.idempotent, tool.output_schema
        if repeatable and not tool.approval and output and output.get("type") == "object":
            listed.output_schema = output
            self._outputs[tool] = Checker(output, f"The result of {tool.name}")
        return listed


def _pending(request: Pending) -> mcp.CallToolResult:
    """An error, so that no client takes it for the call's success."""
    expires = moment(request.expires_at)
    text = (
        f"Pending: {request.reason} It has not run, and waits for a person as request "
        f"{request.id}. Make the same call again later, with the same arguments, for its result."
    )
    return mcp.CallToolResult(
        content=[mcp.TextContent(text=text)],
        structured_content={"status": "pending", "id": request.id, "expires_at": expires},
        is_error=True,
        _meta={"treadle/outcome": "pending"},
    )


def _block(block: Content) -> mcp.ContentBlock:
    if isinstance(block, Text):
        return mcp.TextContent(text=block.text)
    kind, name = block.media_type, block.name or "result"
    if block.url and not block.data:
        return mcp.ResourceLink(uri=block.url, name=name, mime_type=kind)
    data = b64encode(block.data).decode()
    if isinstance(block, Image):
        return mcp.ImageContent(data=data, mime_type=kind)
    if kind.startswith("audio/"):
        return mcp.AudioContent(data=data, mime_type=kind)
    uri = f"treadle:///{quote(name)}"
    if kind.startswith("text/") or kind.endswith("json"):
        text = block.data.decode("utf-8-sig", errors="replace")
        decoded = mcp.TextResourceContents(uri=uri, mime_type=kind, text=text)
        return mcp.EmbeddedResource(resource=decoded)
    blob = mcp.BlobResourceContents(uri=uri, mime_type=kind, blob=data)
    return mcp.EmbeddedResource(resource=blob)
