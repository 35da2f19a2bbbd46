"""Reading the JSON that models write. A slip is mended only where it has one meaning."""

import json
import re
from typing import Any

import msgspec

from treadle.types.data import encodable

_decode = msgspec.json.Decoder().decode
_FENCE = re.compile(r"```[\w-]*+(.*)```", re.DOTALL)
_STRING = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_COMMENT = r"//(?! *+\d++ *+[\r\n])[^\n]*+|/\*.*?(?:\*/|\Z)"  # `900 // 3` may be a division.
_TOKEN = re.compile(rf"""{_STRING}|{_COMMENT}|["'{{}}\[\]]""", re.DOTALL)
_SLIP = re.compile(
    rf"(?P<string>{_STRING})|{_COMMENT}|,(?=(?:\s|{_COMMENT})*+[}}\]])"
    r"|\b(?:(?P<key>[^\W\d]\w*+)(?=\s*+:)|True\b|False\b|None\b)",
    re.DOTALL,
)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_QUOTES = {'"': '\\"', '\\"': '\\"', "\\'": "'"}
_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
_MEANT_ESCAPE = re.compile(r"\\(?:[\\/bfnrt0\n]|[xuU][0-9a-fA-F]{2})")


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


def is_deeper(arguments: dict[str, Any], levels: int) -> bool:
    level: list[Any] = [arguments]
    for _ in range(levels):
        groups = [each.values() if type(each) is dict else each for each in level]
        if not (level := [x for group in groups for x in group if type(x) in (dict, list)]):
            return False
    return True


def _repair(text: str) -> dict[str, Any] | None:
    """Repair libraries guess: they read `10*100` as 10, and close what was cut off."""
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1].strip()
    if not text:
        return {}
    if not is_whole(text):
        return None
    try:
        lenient = json.loads(_SLIP.sub(_mended, text), strict=False)
        value: dict[str, Any] = _decode(encodable(json.dumps(lenient, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return None
    return value


def _mended(slip: re.Match[str]) -> str:
    if slip["key"]:
        return f'"{slip[0]}"'
    if not slip["string"]:
        return _WORDS.get(slip[0], " ")
    inner = slip[0][1:-1]
    # The backslash of "\d+" is meant as it stands. Beside a real escape, as in "C:\dir\new",
    # nobody can tell, and the text stays invalid.
    extra = "" if _MEANT_ESCAPE.search(inner) else "\\"
    return '"' + _ESCAPE.sub(lambda found: _QUOTES.get(found[0]) or extra + found[0], inner) + '"'
