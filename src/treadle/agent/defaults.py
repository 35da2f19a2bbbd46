"""The plugins that every agent has, unless it is given its own of the same class."""

from collections.abc import Sequence

from treadle.plugins.compaction import Compaction
from treadle.plugins.recall import Recall
from treadle.runtime import Plugin


def default_plugins(given: Sequence[Plugin]) -> list[Plugin]:
    return [
        default()
        for default in (Compaction, Recall)
        if not any(isinstance(plugin, default) for plugin in given)
    ]
