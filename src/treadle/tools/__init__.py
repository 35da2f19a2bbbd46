"""What a tool is: a schema, validation and a body. Nothing here knows of models or sessions."""

from treadle.tools.base import NOT_DONE, Tool
from treadle.tools.context import Context
from treadle.tools.function import tool
from treadle.tools.proxy import ProxyTool
from treadle.tools.registry import ToolRegistry
from treadle.tools.results import Structured, ToolReturn

__all__ = [
    "NOT_DONE",
    "Context",
    "ProxyTool",
    "Structured",
    "Tool",
    "ToolRegistry",
    "ToolReturn",
    "tool",
]
