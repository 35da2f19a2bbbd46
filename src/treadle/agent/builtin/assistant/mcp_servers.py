"""The MCP servers in the user's `mcp.json`, if there is one. Each call needs approval."""

from pathlib import Path

from treadle import Host, plugins
from treadle.models.presets import presets_path


def mcp_servers(host: Host) -> None:
    if (path := Path(presets_path()).with_name("mcp.json")).exists():
        plugins.MCP(path, facts={"*": {"approval": True}}, optional=True).setup(host)
