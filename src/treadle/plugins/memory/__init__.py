"""Memory across conversations: a search of past sessions, and the facts that the model keeps."""

from treadle.plugins.memory.plugin import Memory

__all__ = ["Memory"]
