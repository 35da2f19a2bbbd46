"""What is wrong with a value: in words for the model, and mended where the meaning is plain.

No message repeats a value, since it may be a secret and messages reach the audit trail.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import pairwise
from operator import getitem
from typing import Any

import msgspec

from treadle.errors import ToolError

Path = tuple[str | int, ...]

_MOST_PROBLEMS, _MOST_OPTIONS = 10, 40
JSON_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "array": (list,),
    "object": (dict,),
}


class Problem(msgspec.Struct):
    """Either `text` says what is wrong at `path`, or `value` is none of the types and options."""

    path: Path
    text: str = ""
    value: Any = None
    types: list[str] = msgspec.field(default_factory=list)
    options: list[Any] = msgspec.field(default_factory=list)
    is_field: bool = False
    """It is a declared field, rather than an item or an entry of a free dictionary."""
    is_unknown: bool = False
    is_missing: bool = False

    @property
    def is_about_keys(self) -> bool:
        return self.is_unknown or self.is_missing or not self.path

    def at(self, path: Path) -> "Problem":
        return msgspec.structs.replace(self, path=path)

    def __str__(self) -> str:
        steps = (f"[{step}]" if type(step) is int else f".{step:.80}" for step in self.path)
        place = f"`{''.join(steps).removeprefix('.')}`" if self.path else "The value"
        if self.text:
            return f"{place} {self.text}".removesuffix(".") + "."
        given = next(name for name, kinds in JSON_TYPES.items() if type(self.value) in kinds)
        instead = "" if self.options else f", not {_wanted([given], [])}"
        return f"{place} should be {_wanted(self.types, self.options)}{instead}."

    def mend(self, holder: list[Any]) -> bool:
        """Put what the value plainly stands for in its place. `holder` has only the whole JSON."""
        *steps, last = (0, *self.path)
        try:
            parent: Any = reduce(getitem, steps, holder)
            if parent[last] is None and self.is_field:
                del parent[last]
                return True
        except (LookupError, TypeError):  # Another problem at the same place was mended first.
            return False
        for reading in filter(self._takes, self._readings()):
            parent[last] = reading
            return True
        return False

    def _readings(self) -> Iterator[Any]:
        if type(self.value) is int:
            yield str(self.value)
        elif type(self.value) is str:
            word = self.value.strip().casefold()
            alike = [each for each in self.options if type(each) is str and each.casefold() == word]
            yield from alike if len(alike) == 1 else ()
            with suppress(RecursionError, msgspec.DecodeError):
                yield msgspec.json.decode(word if word in ("true", "false", "null") else self.value)

    def _takes(self, value: Any) -> bool:
        kind = int if type(value) is float and value.is_integer() else type(value)
        return (
            (value is None and self.is_field)
            or any(kind in JSON_TYPES[name] for name in self.types)
            or any(type(option) is kind and option == value for option in self.options)
        )


class Invalid(ToolError):
    """JSON that does not fit. Its text says what to correct."""

    def __init__(self, *problems: Problem) -> None:
        lines = list(dict.fromkeys(map(str, problems[:_MOST_PROBLEMS])))
        if len(problems) > _MOST_PROBLEMS:
            lines.append(f"There are {len(problems) - _MOST_PROBLEMS} more problems.")
        super().__init__("\n".join(lines))
        self.problems = problems


def problems_in(errors: Iterable[Any], schema: dict[str, Any]) -> list[Problem]:
    """Read the errors of jsonschema-rs."""
    problems = [problem for error in errors for problem in _read(error, schema)]
    listed = {problem.path for problem in problems if problem.options}
    return [each for each in problems if each.options or each.path not in listed]


def _read(error: Any, root: dict[str, Any]) -> Iterator[Problem]:
    path, is_object = tuple(error.instance_path), isinstance(error.instance, dict)
    match error.kind.name, error.kind.as_dict():
        case "type" | "enum" | "const" as kind, facts:
            steps = list(map(str, error.evaluation_path))
            is_field = bool(path) and ("properties", path[-1]) in pairwise(steps)
            options = [*facts.values()] if kind == "const" else facts.get("options", [])
            yield Problem(path, "", error.instance, facts.get("types", []), options, is_field)
        case "anyOf" | "oneOf", {"context": branches} if all(branches):
            yield from _nearest([problems_in(branch, root) for branch in branches], path)
        case "required", {"property": name}:
            wanted = _summary(_fields_at(root, error).get(name))
            text = "is missing" + (wanted and f": give {wanted}")
            yield Problem((*path, name), text, is_missing=True)
        case "additionalProperties" | "unevaluatedProperties", {"unexpected": names}:
            known = ", ".join(_fields_at(root, error))
            advice = f"The fields are: {known}" if known else "Leave it out"
            for name in names:
                yield Problem((*path, name), f"is not a known field. {advice}", is_unknown=True)
        case "not", {"schema": {"not": {"propertyNames": rule}}}:  # As `Checker` rewrites it
            yield Problem(path, f"has a key that does not fit {json.dumps(rule):.300}")
        case _ if is_object and error.schema_path[-1:] == ["additionalProperties"]:
            yield Problem(path, "should have no fields", is_unknown=True)
        case _:
            yield Problem(path, f"is not valid: {error.message:.300}")


def _nearest(branches: list[list[Problem]], path: Path) -> list[Problem]:
    """The problems of the member of a union that was most likely meant."""

    def tags(branch: list[Problem]) -> list[Problem]:
        return [p for p in branch if len(p.options) == 1 and len(p.path) == len(path) + 1]

    def mismatches(branch: list[Problem]) -> list[Problem]:
        return [p for p in branch if p.path == path and not p.text]

    def distance(branch: list[Problem]) -> tuple[int, int, int]:
        return len(tags(branch)), sum(bool(p.text) for p in branch), len(branch)

    alike = [branch for branch in branches if not mismatches(branch)]
    if not alike:
        return [_either([problem for branch in branches for problem in mismatches(branch)])]
    wrong_tags = [problem for branch in alike for problem in tags(branch)[:1]]
    if len(wrong_tags) == len(alike) and len({problem.path for problem in wrong_tags}) == 1:
        return [_either(wrong_tags)]
    return min(alike, key=distance)


def _either(problems: list[Problem]) -> Problem:
    first = problems[0]
    first.types = list(dict.fromkeys(name for problem in problems for name in problem.types))
    first.options = [option for problem in problems for option in problem.options]
    return first


def _fields_at(root: dict[str, Any], error: Any) -> dict[str, Any]:
    try:
        return dict(reduce(getitem, error.schema_path[:-1], root)["properties"])
    except (LookupError, TypeError):
        return {}


def _summary(schema: Any) -> str:
    types: list[str] = []
    options: list[Any] = []
    members = schema.get("anyOf", [schema]) if isinstance(schema, dict) else ()
    for member in filter(dict.__instancecheck__, members):
        if "enum" in member or "const" in member:
            options += member.get("enum") or [member.get("const")]
        elif named := member.get("type"):
            types += [named] if isinstance(named, str) else named
    return _wanted(list(dict.fromkeys(types)), options)


def _wanted(types: list[str], options: list[Any]) -> str:
    choices = [json.dumps(option, ensure_ascii=False) for option in options[:_MOST_OPTIONS]]
    if len(options) > _MOST_OPTIONS:
        choices.append("another listed value")
    for name in types:
        choices.append(name if name == "null" else f"{'an' if name[0] in 'aio' else 'a'} {name}")
    return " or ".join(filter(None, [", ".join(choices[:-1]), *choices[-1:]]))
