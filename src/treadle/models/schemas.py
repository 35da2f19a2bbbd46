"""Tool names and JSON Schemas in a form that every provider takes."""

import json
import re
from collections.abc import Mapping
from typing import Any
from zlib import crc32

from treadle.types.schemas import Schema, modernised, recursive, referent, rewritten, subschemas

JSON_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}

_IMPLIED_TYPES = {"properties": "object", "items": "array", "prefixItems": "array"}
_VALID_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_VALID_PROPERTY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_NOT_AT_ROOT = (*_COMBINATORS, "not", "enum", "const", "if", "then", "else")
_STRICT_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "enum", "const"),
    *("anyOf", "$ref", "$defs", "title", "description"),
}


def wire_name(name: str, valid: re.Pattern[str] = _VALID_NAME) -> str:
    """A valid name. It depends on nothing else, so history holds when the tools change."""
    if valid.fullmatch(name):
        return name
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    start = "" if plain[:1].isalpha() else "t_"
    return f"{(start + plain)[:55]}_{crc32(name.encode(errors='replace')):08x}"


def wire_property(name: str) -> str:
    return wire_name(name, _VALID_PROPERTY)


def renamed(value: Any, names: Mapping[str, str]) -> Any:
    """A copy of some arguments, with these keys replaced at any depth."""
    if isinstance(value, dict):
        return {names.get(key, key): renamed(item, names) for key, item in value.items()}
    return [renamed(item, names) for item in value] if isinstance(value, list) else value


def plainly_named(schema: Schema) -> Schema:
    """Each property under a name that Claude takes. The description keeps what the old one said."""

    def rename(node: Schema) -> Schema:
        if isinstance(fields := node.get("properties"), dict):
            node["properties"] = {}
            for name, field in fields.items():
                if (wire := wire_property(name)) != name and isinstance(field, dict):
                    field = _noted(field, f"Also known as {name}.")
                node["properties"][wire] = field
            if "required" in node:
                node["required"] = list(map(wire_property, node["required"]))
        return node

    plain: Schema = rewritten(schema, rename)
    return plain


def _noted(node: Schema, note: str) -> Schema:
    return node | {"description": f"{node.get('description', '')} {note}".lstrip()}


def portable(schema: Schema) -> Schema:
    """An object schema with references only into `$defs`. It accepts all that `schema` does."""
    root = with_local_refs(schema)
    flat = _flattened(root, root.get("$defs", {}), frozenset())
    if rules := {key: root[key] for key in _NOT_AT_ROOT if key in root}:
        note = f"The arguments must also match this schema: {json.dumps(rules, ensure_ascii=False)}"
        flat = _noted(flat, note)
    return flat | {"type": "object", "properties": flat.get("properties", {})}


def strict(schema: Schema) -> Schema | None:
    """`schema` for strict decoding, with every field required and no others; `None` if it can't be.

    A model then has to write each field, so an optional one needs a default or an empty form.
    Otherwise its value would be made up.
    """
    possible = True

    def close(node: Schema) -> Schema:
        nonlocal possible
        if "default" in node and (default := node.pop("default")) not in (None, []):
            node = _noted(node, f"Default: {json.dumps(default, ensure_ascii=False)}.")
        if "enum" in node and isinstance(node.get("type"), list):  # Claude refuses the pair.
            node["anyOf"] = _typed_forms(node)
            del node["type"], node["enum"]
        if "object" in node.get("type", ()):
            possible &= "properties" in node and not node.get("additionalProperties")
            node |= {"required": list(node.get("properties", ())), "additionalProperties": False}
        if all(type(value) is str for value in node.get("enum", [node.get("const")])):
            node.setdefault("type", "string")
        typed = not node.keys().isdisjoint(("type", "anyOf", "$ref"))
        alone = "$ref" not in node or len(node) == 1
        possible &= typed and alone and node.keys() <= _STRICT_KEYWORDS
        return node

    def check_optional(node: Schema) -> Schema:
        nonlocal possible
        for name, field in node.get("properties", {}).items():
            possible &= name in node.get("required", ()) or _can_go_unsaid(field)
        return node

    closed = rewritten(rewritten(schema, check_optional), close)
    return closed if possible and not recursive(closed) else None


def strict_arguments(schema: Schema) -> Schema | None:
    """`strict`, if no field is optional: to a tool, an empty value may differ from none at all."""
    for node in subschemas(schema):
        if "object" in node.get("type", ()):
            fields = node.get("properties")
            if not fields or set(fields) != set(node.get("required", ())):
                return None
    return strict(schema)


def _can_go_unsaid(field: Any) -> bool:
    return isinstance(field, dict) and (
        "default" in field
        or any(kind in field.get("type", ()) for kind in ("null", "array"))
        or any(map(_can_go_unsaid, field.get("anyOf", ())))
    )


def with_types(schema: Schema) -> Schema:
    """`schema` as Kimi's validator wants it. Rules that it refuses are left to our own."""

    def state(node: Schema) -> Schema:
        if "$ref" in node:
            return {key: node[key] for key in ("$ref", "description") if key in node}
        for key in ("not", "if", "then", "else"):
            node.pop(key, None)
        if "items" in node and ("prefixItems" in node or isinstance(node["items"], bool)):
            del node["items"]
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if "anyOf" in node:
            node.pop("type", None)
        elif "type" not in node:
            forms = _typed_forms(node)
            node = {key: value for key, value in node.items() if key not in ("enum", "const")}
            node |= forms[0] if len(forms) == 1 else {"anyOf": forms}
        return node

    def hand_down(node: Schema) -> Schema:
        for key in ("anyOf", "oneOf") if "type" in node else ():
            if key in node:
                kind = {"type": node["type"]}
                node[key] = [kind | each if isinstance(each, dict) else each for each in node[key]]
        return node

    typed: Schema = rewritten(rewritten(schema, hand_down), state)
    return typed


def _typed_forms(node: Schema) -> list[Schema]:
    """A schema for each type that an untyped one stands for."""
    values: dict[str, list[Any]] = {}
    for value in choices(node):
        values.setdefault(JSON_TYPES.get(type(value), "string"), []).append(value)
    if values:
        return [{"type": kind, "enum": each} for kind, each in values.items()]
    implied = [kind for key, kind in _IMPLIED_TYPES.items() if key in node]
    return [{"type": kind} for kind in implied[:1] or JSON_TYPES.values() if kind != "integer"]


def choices(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def object_root(schema: Schema) -> Schema | None:
    """The portable form of a schema that describes one kind of object, or else `None`."""
    root = with_local_refs(schema)
    named = root.get("$defs", {}).get(root.get("$ref", "").removeprefix("#/$defs/"), root)
    plain = named.get("type") == "object" and named.keys().isdisjoint(_NOT_AT_ROOT)
    return portable(schema) if plain else None


def with_local_refs(schema: Schema) -> Schema:
    """A copy in today's draft, whose references all point into `$defs`, which has no others."""
    names: dict[str, str] = {}
    waiting: list[tuple[str, Any]] = []

    def localise(node: Schema) -> Schema:
        for key in ("$schema", "$id", "$defs", "definitions"):
            node.pop(key, None)
        if node.get("type") == "array" and node.get("items", True) is True:
            node["items"] = {}  # OpenAI refuses an array without it.
        if isinstance(node.get("required"), bool):  # Draft 3, which many still write.
            del node["required"]
        ref = node.get("$ref")
        if isinstance(ref, str):
            if ref not in names and (found := referent(node, schema)) is not None:
                name = re.sub(r"[^\w.-]", "_", ref.rpartition("/")[2], flags=re.ASCII)
                names[ref] = f"{name}_{len(names)}" if name in names.values() else name
                waiting.append((names[ref], found))
            if ref in names:
                node["$ref"] = f"#/$defs/{names[ref]}"
            else:  # Remote or broken. It is never fetched, so it stands for any value.
                del node["$ref"]
        return node

    def converted(node: Schema) -> Any:
        own = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
        return rewritten(modernised(own), localise)

    root: Schema = converted(schema)
    for name, found in waiting:  # It grows as definitions refer to others.
        root.setdefault("$defs", {})[name] = converted(found)
    return root


def _flattened(node: Any, defs: Schema, entered: frozenset[str]) -> Schema:
    """One object schema for `node`, with the fields of all its branches."""
    if not isinstance(node, dict):
        return {}
    flat = {key: value for key, value in node.items() if key not in (*_NOT_AT_ROOT, "$ref")}
    if (ref := node.get("$ref")) and ref not in entered:
        flat = _both(_flattened(defs[ref.removeprefix("#/$defs/")], defs, entered | {ref}), flat)
    for branch in node.get("allOf", ()):
        flat = _both(_flattened(branch, defs, entered), flat)
    for key in ("anyOf", "oneOf"):
        if branches := [_flattened(branch, defs, entered) for branch in node.get(key, ())]:
            flat = _both(_either(branches), flat)
    return flat


def _both(first: Schema, second: Schema) -> Schema:
    joined = first | second
    if "properties" in first and "properties" in second:
        joined["properties"] = first["properties"] | second["properties"]
    if "required" in first and "required" in second:
        joined["required"] = list(dict.fromkeys(first["required"] + second["required"]))
    return joined


def _either(branches: list[Schema]) -> Schema:
    branches = [branch for branch in branches if branch.get("type") != "null"] or [{}]
    forms: dict[str, list[Any]] = {}
    for branch in branches:
        for name, form in branch.get("properties", {}).items():
            if form not in forms.setdefault(name, []):
                forms[name].append(form)
    required = [
        name
        for name in branches[0].get("required", ())
        if all(name in branch.get("required", ()) for branch in branches)
    ]
    fields = {name: each[0] if len(each) == 1 else {"anyOf": each} for name, each in forms.items()}
    return {"properties": fields} | ({"required": required} if required else {})
