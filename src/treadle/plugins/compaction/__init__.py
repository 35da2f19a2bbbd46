"""Keeps a conversation of any length within its model's window."""

from treadle.plugins.compaction.plugin import Compaction, estimate_tokens

__all__ = ["Compaction", "estimate_tokens"]
