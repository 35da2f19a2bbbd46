"""Hosted tools in each protocol's terms."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw

from treadle.errors import ConfigError
from treadle.models.protocols.base import Json, WireProtocol, present
from treadle.models.providers.target import Target
from treadle.models.providers.thinking import merged
from treadle.models.request import Request
from treadle.types import hosted as h


def _claude_mcp(server: h.HostedMCP, token: str | None) -> Json:
    if server.connector or not server.url:
        raise ConfigError(f"Claude has no connectors. Give the MCP server {server.name!r} a `url`.")
    if not server.read_only:
        raise ConfigError(
            f"Claude calls the MCP server {server.name!r} unasked, and again on a retry. Give it "
            "read_only=True if its tools change nothing, or else use the MCP plugin."
        )
    tool: Json = {"type": "mcp_toolset", "mcp_server_name": server.name}
    if server.tools is not None:
        allowed = {name: {"enabled": True} for name in server.tools}
        tool |= {"default_config": {"enabled": False}, "configs": allowed}
    address = present(type="url", name=server.name, url=server.url, authorization_token=token)
    return {"tools": [tool], "mcp_servers": [address]}


def _openai_mcp(server: h.HostedMCP, token: str | None) -> Json:
    # Even a call that no person approves must stop, so that the pipeline logs its start.
    asks = "never" if server.read_only else "always"
    if bool(server.url) == bool(server.connector):
        raise ConfigError(f"Give the MCP server {server.name!r} either a `url` or a `connector`.")
    tool = present(type="mcp", server_label=server.name, authorization=token)
    tool |= present(server_url=server.url or None, connector_id=server.connector)
    return {"tools": [tool | present(require_approval=asks, allowed_tools=server.tools)]}


# What each tool adds to a body: fields, or a function of the tool and its token that gives them.
_FIELDS: dict[str, dict[type, Any]] = {
    "anthropic": {
        h.CodeExecution: {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]},
        h.WebFetch: {"tools": [{"type": "web_fetch_20250910", "name": "web_fetch"}]},
        h.ToolSearch: {
            "tools": [{"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}]
        },
        h.HostedMCP: _claude_mcp,
    },
    "openai-responses": {
        h.CodeExecution: {
            "tools": [{"type": "code_interpreter", "container": {"type": "auto"}}],
            "include": ["code_interpreter_call.outputs"],
        },
        h.FileSearch: lambda tool, _: {
            "tools": [{"type": "file_search", "vector_store_ids": tool.stores}],
            "include": ["file_search_call.results"],
        },
        h.ImageGeneration: {"tools": [{"type": "image_generation"}]},
        h.ToolSearch: {"tools": [{"type": "tool_search"}]},
        h.HostedMCP: _openai_mcp,
    },
    "gemini": {
        h.CodeExecution: {"tools": [{"codeExecution": {}}]},
        h.WebFetch: {"tools": [{"urlContext": {}}]},
        h.FileSearch: lambda tool, _: {
            "tools": [{"fileSearch": {"fileSearchStoreNames": tool.stores}}]
        },
        h.ImageGeneration: lambda tool, _: {
            "generationConfig": present(
                responseModalities=["TEXT", "IMAGE"], imageConfig=tool.options
            )
        },
    },
}


def with_hosted_tools(
    body: Json, request: Request, target: Target, protocol: WireProtocol, tokens: Mapping[str, str]
) -> Json:
    """The body with the request's hosted tools. `tokens` are those of MCP servers, by address."""
    known = _FIELDS.get(protocol.hosts_as, {})
    for tool in request.settings.hosted_tools or ():
        if type(tool) not in known:
            hosts = [name for name, row in _FIELDS.items() if type(tool) in row]
            raise ConfigError(
                f"{target.model} has no {type(tool).__name__} on {target.protocol}. "
                f"Leave it out of hosted_tools, or use a model on {' or '.join(hosts)}."
            )
        if callable(fields := known[type(tool)]):
            token = tokens.get(tool.connector or tool.url) if type(tool) is h.HostedMCP else None
            fields = fields(tool, token)
        if type(tool) is h.ToolSearch:
            if not (own := _deferred(body.get("tools", []), request, tool)):
                continue  # A search with nothing to find is refused.
            body["tools"] = own
        if type(tool) is h.HostedMCP and tool.offers(forced := request.forced_tool or ""):
            name = forced.removeprefix(f"{tool.name}.")
            body["tool_choice"] = {"type": "mcp", "server_label": tool.name, "name": name}
        for key, value in fields.items():
            if key == "tools":
                value = [merged(value[0], tool.options or {})]
                if (name := value[0].get("name")) in [spec.name for spec in request.tools]:
                    raise ConfigError(f"A hosted tool and one of yours are both named {name}.")
            body[key] = (
                [*body.get(key, ()), *value] if type(value) is list else body.get(key, {}) | value
            )
    return body


def _deferred(tools: list[Any], request: Request, search: h.ToolSearch) -> list[Any] | None:
    """`tools`, which begin with the request's own, marked to be searched for. `None` if none is."""
    shown = (*search.always, request.forced_tool)
    hidden = {place for place, spec in enumerate(request.tools) if spec.name not in shown}
    marked = [
        Raw(bytes(tool)[:-1] + b',"defer_loading":true}') if place in hidden else tool
        for place, tool in enumerate(tools)
    ]
    return marked if hidden else None
