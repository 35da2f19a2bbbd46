"""JSON Schemas as the source text of Python types."""

import json
import keyword
import re
from typing import Any

from treadle.types.schemas import Schema, reachable

_SCALARS = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}


def literal(values: Any) -> str:
    shown = [quoted(value) if isinstance(value, str) else repr(value) for value in values]
    return f"Literal[{', '.join(shown)}]" if shown else "Never"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Types:
    """Collects definitions. Schemas that are the same share one, whichever tool they are from."""

    def __init__(self, reserved: set[str]) -> None:
        self.definitions: list[str] = []
        self._taken = set(reserved)
        self._names: dict[str, str] = {}
        self._unfinished: set[str] = set()

    def define(self, hint: str, schema: Schema, root: Schema) -> str:
        """Give a schema a name, and return that."""
        body = {key: value for key, value in schema.items() if key not in ("$defs", "title")}
        identity = json.dumps([hint, body, reachable(body, root.get("$defs", {}))], sort_keys=True)
        if identity not in self._names:
            name = self._names[identity] = self._free_name(hint)  # First, as it may be recursive.
            self._unfinished.add(name)
            if _is_record(body):
                self.definitions.append(self._record(name, body, root))
            else:
                meaning = self._deferred(self.hint(name, body, root))
                self.definitions.append(f"{name}: TypeAlias = {meaning}")
                if meaning.startswith('"'):
                    return name  # It is a string at run time, so its users must be strings too.
            self._unfinished.remove(name)
        return self._names[identity]

    def _deferred(self, hint: str) -> str:
        return hint if self._unfinished.isdisjoint(re.findall(r"\w+", hint)) else quoted(hint)

    def _record(self, name: str, schema: Schema, root: Schema) -> str:
        fields = {}
        for key, part in schema["properties"].items():
            hint = self._deferred(self.hint(f"{name}_{key}", part, root))
            fields[key] = hint if key in schema.get("required", ()) else f"NotRequired[{hint}]"
        if all(map(_is_plain_name, fields)):
            lines = [f"    {key}: {hint}" for key, hint in fields.items()] or ["    pass"]
            return "\n".join([f"class {name}(TypedDict):", *lines])
        lines = [f"    {quoted(key)}: {hint}," for key, hint in fields.items()]
        return "\n".join([f'{name} = TypedDict("{name}", {{', *lines, "})"])

    def hint(self, place: str, schema: Any, root: Schema) -> str:
        if not isinstance(schema, dict):
            return "Any"
        if (name := str(schema.get("$ref", "")).removeprefix("#/$defs/")) in root.get("$defs", {}):
            return self.define(name, root["$defs"][name], root)
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if values and all(isinstance(value, str | int | None) for value in values):
            return literal(values)
        kind = schema.get("type")
        members = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(kind, list):
            members = [schema | {"type": each} for each in kind]
        if members:
            return " | ".join(dict.fromkeys(self.hint(place, each, root) for each in members))
        if _is_record(schema):
            return self.define(place, schema, root)
        if kind == "array":
            parts = schema.get("prefixItems")
            items = {"anyOf": parts} if parts else schema.get("items")
            return f"list[{self.hint(f'{place}_item', items, root)}]"
        if kind == "object":
            rest = None if "properties" in schema else schema.get("additionalProperties")
            return f"dict[str, {self.hint(f'{place}_value', rest, root)}]"
        return _SCALARS.get(kind or "", "Any")

    def _free_name(self, hint: str) -> str:
        base = "".join(word[0].upper() + word[1:] for word in re.findall(r"[A-Za-z0-9]+", hint))
        name = base = base if _is_plain_name(base) else f"Type{base}"
        number = 1
        while name in self._taken:
            name = f"{base}{(number := number + 1)}"
        self._taken.add(name)
        return name


def _is_record(schema: Schema) -> bool:
    return "properties" in schema and not schema.get("additionalProperties")


def _is_plain_name(name: str) -> bool:
    """One that can be a field in a class, without hiding a type from the fields after it."""
    hides = name in ("list", "dict", *_SCALARS.values()) or name.startswith("__")
    return name.isascii() and name.isidentifier() and not (keyword.iskeyword(name) or hides)
