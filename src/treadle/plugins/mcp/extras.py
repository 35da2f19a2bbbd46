"""A server's resources and prompts, as tools, so that they take the same pipeline."""

import json
from typing import Any

import mcp_types as types
from mcp import Client
from mcp.shared.exceptions import MCPError

from treadle.plugins.mcp.remote import SIGN_IN, Request

_TEXT = {"type": "string"}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}


def _tool(name: str, description: str, /, *required: str, **fields: Any) -> types.Tool:
    schema = {"type": "object", "properties": fields, "required": list(required)}
    return types.Tool(name=name, description=description, input_schema=schema)


EXTRAS = {
    "resources": [
        _tool("list_resources", "List the server's resources and URI templates.", cursor=_TEXT),
        _tool("read_resource", "Read one of the server's resources.", "uri", uri=_TEXT),
    ],
    "prompts": [
        _tool("list_prompts", "List the server's prompts and their arguments.", cursor=_TEXT),
        _tool("get_prompt", "Fill in one of its prompts.", "name", name=_TEXT, arguments=_TEXTS),
    ],
    SIGN_IN: [_tool(SIGN_IN, "Have the user sign in to this server, if you lack its other tools.")],
}


async def run_extra(client: Client, request: Request, **resumed: Any) -> types.CallToolResult:
    given, blocks = request.arguments, list[types.ContentBlock]()
    if request.name == "read_resource":
        read = await client.read_resource(given["uri"], **resumed)
        blocks += [types.EmbeddedResource(resource=it) for it in read.contents]
    elif request.name == "get_prompt":
        prompt = await client.get_prompt(given["name"], given.get("arguments"), **resumed)
        for message in prompt.messages:
            if any(it.role != "user" for it in prompt.messages):
                blocks.append(types.TextContent(text=f"[{message.role}]"))
            blocks.append(message.content)
    elif request.name == SIGN_IN:  # The connection has been made, and that is all.
        blocks.append(types.TextContent(text="The user is signed in. Its tools are on offer."))
    else:
        pages = [await getattr(client, request.name)(cursor=given.get("cursor"))]
        if request.name == "list_resources" and not given.get("cursor"):
            try:
                pages.append(await client.list_resource_templates())
            except MCPError as error:
                if error.code != types.METHOD_NOT_FOUND:
                    raise
        wanted = {"resources", "resource_templates", "prompts", "next_cursor"}
        for page in pages:
            listed = page.model_dump(mode="json", include=wanted, exclude_none=True)
            blocks.append(types.TextContent(text=json.dumps(listed, ensure_ascii=False)))
    return types.CallToolResult(content=blocks)
