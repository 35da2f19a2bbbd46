"""The types of a tool's parameters, and how arguments that are written as bare text get them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from treadle.models.arguments import read_arguments
from treadle.models.schemas import JSON_TYPES, choices
from treadle.types.schemas import Schema, referent

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_NOT_JSON = object()
_WORD_LIST = re.compile(r"\[\s*+[^\W\d][\w .-]*+(,\s*+[^\W\d][\w .-]*+)*+\]")


def branches(schema: Any, root: Schema, seen: set[int] | None = None) -> Iterator[Schema]:
    """The schema and all that it refers to or combines, each once."""
    seen = set() if seen is None else seen
    waiting = [schema]
    while waiting:
        node = waiting.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            for keyword in ("allOf", "oneOf", "anyOf"):
                if keyword in node:
                    waiting += reversed(node[keyword])
            if "$ref" in node:
                waiting.append(referent(node, root))


def types_of(schema: Any, root: Schema) -> list[str]:
    """The JSON types that a schema allows. An empty list means any."""
    found: list[str] = []
    for node in branches(schema, root):
        named = node.get("type") or [JSON_TYPES.get(type(v), "string") for v in choices(node)]
        found += [named] if isinstance(named, str) else named
    return list(dict.fromkeys(found))


def declarations(root: Schema, name: str) -> list[Any]:
    """The schemas that the branches of the root give to one argument."""
    nodes = list(branches(root, root))
    named = [node["properties"][name] for node in nodes if name in node.get("properties", ())]
    return named or [n["additionalProperties"] for n in nodes if "additionalProperties" in n]


def parameter_types(root: Schema, name: str) -> list[str]:
    return types_of({"anyOf": declarations(root, name)}, root)


def read_value(text: str, types: Sequence[str], *, verbatim: bool = False) -> Any:
    """The value that `text` stands for where these JSON `types` (none means any) are allowed.

    What does not fit stays text, so that validation can tell the model what is wrong.

    Args:
        verbatim: The model marked it as literal text, as with a code fence.
    """
    if types and "string" not in types:
        return _leniently(text)
    if verbatim or len(types) == 1:
        return text
    value = _strictly(text)
    kind = JSON_TYPES.get(type(value), "string")
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return value if fits and kind != "string" else text


def reads_as_itself(text: str, types: Sequence[str]) -> bool:
    """Whether a string can be written bare, and not be taken for a value of another type."""
    return isinstance(read_value(text, types), str)


def unquoted(text: str) -> str | None:
    """The string, if `text` is one in JSON."""
    value = _strictly(text) if text.startswith('"') else None
    return value if isinstance(value, str) else None


def _strictly(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _leniently(text: str) -> Any:
    bare = text.strip()
    if (value := _strictly(bare)) is not _NOT_JSON:
        return value
    if bare.lower() in _WORDS:
        return _WORDS[bare.lower()]
    # Only lists and objects are repaired: `1,000` must not become 1.
    if bare[:1] + bare[-1:] in ("[]", "{}"):
        repaired = read_arguments(f'{{"value": {bare}}}')
        if repaired and list(repaired) == ["value"]:
            return repaired["value"]
    return [word.strip() for word in bare[1:-1].split(",")] if _WORD_LIST.fullmatch(bare) else text
