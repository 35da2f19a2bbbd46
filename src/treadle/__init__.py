"""Treadle: a runtime for agents that call tools.

Each layer lists its public names in `__all__`. A layer is imported when one of its names is
first used, so that a short command pays only for what it touches.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.agent import *  # noqa: F403
    from treadle.errors import *  # noqa: F403
    from treadle.models import *  # noqa: F403
    from treadle.prompts import *  # noqa: F403
    from treadle.runtime import *  # noqa: F403
    from treadle.sessions import *  # noqa: F403
    from treadle.tools import *  # noqa: F403
    from treadle.types import *  # noqa: F403
    from treadle.workflows import *  # noqa: F403
else:
    _LAYERS = (
        "errors",
        "types",
        "tools",
        "models",
        "prompts",
        "sessions",
        "runtime",
        "agent",
        "workflows",
    )
    _PACKAGES = ("cli", "mcp_server", "plugins", "routes", "testing", "web", "workers")

    def __getattr__(name: str) -> object:
        layers = (import_module(f"treadle.{layer}") for layer in _LAYERS)
        if name == "__all__":
            return sorted(public for layer in layers for public in layer.__all__)
        if name in _LAYERS or name in _PACKAGES:
            return import_module(f"treadle.{name}")
        if not name.startswith("_"):
            for layer in layers:
                if name in layer.__all__:
                    globals()[name] = value = getattr(layer, name)
                    return value
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
