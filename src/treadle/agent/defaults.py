"""The plugins that every agent has, unless it is given its own of the same class."""

from collections.abc import Sequence

from treadle.runtime import Plugin


def default_plugins(given: Sequence[Plugin]) -> list[Plugin]:
    return []
