"""Tools that a provider runs on its own side, for `Settings.hosted_tools`."""

from typing import Any

from msgspec import convert
from msgspec.structs import force_setattr

from treadle.types.data import Data


class _Hosted(Data, frozen=True, kw_only=True, forbid_unknown_fields=True):
    options: dict[str, Any] | None = None
    """Raw fields, merged into the provider's description of the tool."""

    def __post_init__(self) -> None:
        # A log holds these, and must read back what is equal.
        for field in ("stores", "always", "tools"):
            if (given := getattr(self, field, None)) is not None:
                names = [given] if isinstance(given, str) else given
                force_setattr(self, field, convert(names, tuple[str, ...]))


class CodeExecution(_Hosted, frozen=True, tag="code_execution"):
    """The model runs code in the provider's sandbox."""


class WebFetch(_Hosted, frozen=True, tag="web_fetch"):
    """The model reads pages whose addresses are in the conversation."""


class FileSearch(_Hosted, frozen=True, tag="file_search"):
    """The model searches files that you have put in the provider's `stores`."""

    stores: tuple[str, ...]


class ImageGeneration(_Hosted, frozen=True, tag="image_generation"):
    """The model may answer with images."""


class ToolSearch(_Hosted, frozen=True, tag="tool_search"):
    """The model searches for your tools, and is shown only those that it finds."""

    always: tuple[str, ...] = ()
    """The tools that it is shown from the start."""


class HostedMCP(_Hosted, frozen=True, tag="mcp"):
    """An MCP server that the provider calls. Its token goes in `Model(mcp_tokens=...)`."""

    name: str
    url: str = ""
    tools: tuple[str, ...] | None = None
    """The only ones of its tools that may be used."""
    approval: bool = True
    """A person approves each call."""
    read_only: bool = False
    """Its tools change nothing, so the provider calls them unasked, again on a retry."""
    connector: str | None = None
    """In place of `url`: one of OpenAI's connectors, such as `connector_gmail`."""

    def offers(self, name: str) -> bool:
        """Whether this may name one of its tools, as `server.tool`."""
        tool = name.removeprefix(f"{self.name}.")
        return tool not in (name, "") and (self.tools is None or tool in self.tools)


HostedTool = CodeExecution | WebFetch | FileSearch | ImageGeneration | ToolSearch | HostedMCP
