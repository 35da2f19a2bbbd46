"""A set of tools, and all that is worked out from it, once for all conversations."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar, TypeVarTuple

from treadle.models.schemas import wire_name, wire_property
from treadle.types.schemas import Schema, fields_in
from treadle.types.settings import ToolSpec

T = TypeVar("T")
Terms = TypeVarTuple("Terms")

MAX_SETS = 256
_sets: dict[int, "ToolSet"] = {}


class ToolSet:
    """The tools of a request. Protocols and strategies keep their forms of them in `derived`."""

    def __init__(self, specs: tuple[ToolSpec, ...]) -> None:
        self.specs = specs
        self.schemas = {spec.name: spec.parameters for spec in specs}
        self.real_names = {wire_name(spec.name): spec.name for spec in specs}
        self.parameterless = {
            name for name, schema in self.schemas.items() if _takes_nothing(schema)
        }
        self._derived: dict[object, Any] = {}

    @cached_property
    def real_properties(self) -> dict[str, str]:
        """The properties whose names Claude refuses, by the names that they get."""
        names = {name for schema in self.schemas.values() for name, _ in fields_in(schema)}
        return {wire: name for name in names if (wire := wire_property(name)) != name}

    @staticmethod
    def of(specs: Sequence[ToolSpec]) -> "ToolSet":
        """An agent gives one tuple to all its conversations, so the tuple's identity is the key."""
        specs = tuple(specs)  # The set holds it, so no other tuple can take its id.
        if (found := _sets.get(id(specs))) is None:
            if len(_sets) >= MAX_SETS:
                _sets.clear()
            found = _sets[id(specs)] = ToolSet(specs)
        return found

    def derived(self, make: Callable[[Sequence[ToolSpec], *Terms], T], *terms: *Terms) -> T:
        """The result of `make(specs, *terms)`, which is called only the first time."""
        made: T | None = self._derived.get((make, terms))
        if made is None:
            made = self._derived[make, terms] = make(self.specs, *terms)
        return made


def _takes_nothing(schema: Schema) -> bool:
    rules = {key for key, value in schema.items() if value}
    return "properties" in schema and rules <= {"type", "title", "description", "$schema"}
