"""The tools of MCP servers, as an agent's own."""

from treadle.plugins.mcp.plugin import MCP

__all__ = ["MCP"]
