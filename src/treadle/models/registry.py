"""Tables of named things, where every registration can be undone."""

from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

T = TypeVar("T")
Undo = Callable[[], None]


class Registry(Generic[T]):
    """The latest registration of a name wins. They may be undone in any order."""

    def __init__(self, built_in: Mapping[str, T] | None = None) -> None:
        self.current = dict(built_in or {})
        self._entries = {object(): entry for entry in self.current.items()}

    def register(self, name: str, value: T) -> Undo:
        ticket = object()
        self._entries[ticket] = (name, value)
        self.current = self.current | {name: value}

        def undo() -> None:
            self._entries.pop(ticket, None)
            self.current = dict(self._entries.values())

        return undo
