"""The embedded model: llama.cpp, run in this process."""

from treadle.models.local.server import LocalServer, serve
from treadle.models.local.weights import DEFAULT_MODEL, find_weights

__all__ = ["DEFAULT_MODEL", "LocalServer", "find_weights", "serve"]
