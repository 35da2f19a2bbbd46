"""Reading the JSON that models write."""

import json
import re
from typing import Any

import msgspec

from treadle.types.data import encodable

MAX_REPAIR = 1 << 17
"""The repair library is slow, so longer text gets only the quick repairs."""

_decode = msgspec.json.Decoder().decode
_FENCE = re.compile(r"```[\w-]*+(.*)```", re.DOTALL)
_STRING = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_TOKEN = re.compile(_STRING + r"""|//[^\n]*|["'{}\[\]]""", re.DOTALL)
_SLIP = re.compile(_STRING + r"|,(?=\s*[}\]])|\b(?:True|False|None)\b", re.DOTALL)
_IN_JSON = {",": "", "True": "true", "False": "false", "None": "null", '"': '\\"', "\\'": "'"}


def read_arguments(text: str) -> dict[str, Any] | None:
    """The object in `text`, with slips of syntax repaired; `None` if it is not one whole object."""
    try:
        value = _decode(text)
    except (ValueError, RecursionError):
        return _repair(encodable(text).strip())
    if isinstance(value, str):  # Encoded twice.
        return read_arguments(value)
    if value is None or value == []:
        return {}
    return value if isinstance(value, dict) else None


def is_whole(text: str) -> bool:
    """Whether `text` is one object whose strings and brackets are all closed."""
    if not text.startswith("{"):
        return False
    closers = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        if token in ("{", "["):
            closers.append("}" if token == "{" else "]")
        elif token in ('"', "'") or (token in ("}", "]") and closers.pop() != token):
            return False
        if not closers:
            return match.end() == len(text)
    return False


def _as_json(slip: re.Match[str]) -> str:
    """Mend the commonest slips exactly, where the library would guess."""
    token = slip[0]
    if token[0] != "'":
        return _IN_JSON.get(token, token)
    inner = re.sub(r'\\.|"', lambda match: _IN_JSON.get(match[0], match[0]), token[1:-1])
    return f'"{inner}"'


def _repair(text: str) -> dict[str, Any] | None:
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1].strip()
    if not text:
        return {}
    # The library would also close what was cut off, and so turn half a command into a whole one.
    if not is_whole(text):
        return None
    try:
        try:
            value = json.loads(_SLIP.sub(_as_json, text), strict=False)
        except ValueError:
            if len(text) > MAX_REPAIR:
                return None
            import json_repair

            value = json_repair.loads(text, skip_json_loads=True, strict=True)
        value = _decode(encodable(json.dumps(value, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and value else None
