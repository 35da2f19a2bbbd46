"""Web search, on Brave or Bocha, or through a server that keeps the key."""

from treadle.plugins.search.actions import SearchActions, search_actions
from treadle.plugins.search.plugin import WebSearch

__all__ = ["SearchActions", "WebSearch", "search_actions"]
