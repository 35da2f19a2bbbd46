"""The JSON of arguments and requests. A model's slip is mended only where it has one meaning."""

import json
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from treadle.types.data import encodable

_decode, _encode = msgspec.json.Decoder().decode, msgspec.json.Encoder().encode
_FENCE = r"(?s)```[\w-]*+(.*)```"
_STRING = r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'"""
_COMMENT = r"//(?! *+\d++ *+[\r\n])[^\n]*+|/\*.*?(?:\*/|\Z)"  # `900 // 3` may be a division.
_TOKEN = rf"""(?s){_STRING}|{_COMMENT}|["'{{}}\[\]]"""
_SLIP = (
    rf"(?s)(?P<string>{_STRING})|{_COMMENT}|,(?=(?:\s|{_COMMENT})*+[}}\]])"
    r"|\b(?:(?P<key>[^\W\d]\w*+)(?=\s*+:)|True\b|False\b|None\b)"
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
    if not isinstance(value, dict):
        return None
    # msgspec keeps the last value of a repeated name. Each one that it drops takes a colon along.
    is_plain = text.count(":") == _encode(value).count(b":") and "\\u003" not in text
    return value if is_plain else _repair(text.strip())


def agreed(versions: Iterable[str]) -> str:
    """The text of arguments that a server gave several times, in the order of their arrival.

    An empty version says nothing, and a broken one yields to a whole one after it. Versions that
    contradict each other are joined, which makes them unreadable.
    """
    read = {text: each for text in versions if (each := read_arguments(text)) != {}}
    if not read.get(last := next(reversed(read), "{}")):
        return last
    whole = {text: each for text, each in read.items() if each}
    fullest = max(whole, key=lambda text: len(whole[text]))
    return (
        fullest if all(holds(whole[fullest], each) for each in whole.values()) else "".join(whole)
    )


def holds(arguments: dict[str, Any] | None, others: dict[str, Any] | None) -> bool:
    """Whether both are readable, and each of `others` is among `arguments` with the same value."""
    return arguments is not None and others is not None and others.items() <= arguments.items()


def is_whole(text: str) -> bool:
    """Whether `text` is one object whose strings and brackets are all closed."""
    if not text.startswith("{"):
        return False
    closers = []
    for match in re.finditer(_TOKEN, text):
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
    if fenced := re.fullmatch(_FENCE, text):
        text = fenced[1].strip()
    if not text:
        return {}
    if not is_whole(text):
        return None
    try:
        lenient = json.loads(
            re.sub(_SLIP, _mended, text), strict=False, object_pairs_hook=_once_each
        )
        value: dict[str, Any] = _decode(encodable(json.dumps(lenient, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return None
    return value


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs) and any(fields[name] != value for name, value in pairs):
        raise ValueError("One name has two values.")
    return fields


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


def to_json(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return _encode(_encodable(value))


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encodable(item) for item in value]
    return encodable(value) if isinstance(value, str) else value
