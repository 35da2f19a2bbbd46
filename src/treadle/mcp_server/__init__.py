"""An agent's tools, served over MCP through the agent's own pipeline."""

from treadle.errors import needs_extra

with needs_extra("mcp"):
    from treadle.mcp_server.transports import mcp_app, serve_stdio

__all__ = ["mcp_app", "serve_stdio"]
