"""Who a run acts for."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import force_setattr

from treadle.types.data import Data

OPERATOR = "treadle/operator"
"""The claim of a principal that stands for whoever started the program, as no principal does."""


class Principal(Data, frozen=True):
    """Who a run acts for. It owns the sessions that it begins, and has only its `scopes`."""

    id: str
    """Equal ids share sessions, memory and workspaces, so it must name any tenant too."""
    scopes: Sequence[str] = ()
    """`tool:NAME`, `tools:PREFIX.*`, `tools:read` or `tools:*`. Nothing else is allowed."""
    claims: dict[str, Any] = {}  # noqa: RUF012
    """The app's own facts about the user. They are logged, so keep them JSON and not secret."""

    def __post_init__(self) -> None:
        if not isinstance(self.id, str) or not self.id:
            raise TypeError(f"A principal's id is a string that is not empty, not {self.id!r}.")
        force_setattr(self, "claims", self.claims or {})
        scopes = self.scopes or ()
        force_setattr(self, "scopes", tuple(scopes.split() if isinstance(scopes, str) else scopes))

    def __hash__(self) -> int:
        return hash((self.id, self.scopes))
