"""The front matter of a skill, which is YAML as people type it rather than as it is specified."""

import json
import re
from textwrap import dedent
from typing import Any

import yaml

MAX_CHARACTERS = 20_000

_FENCE = re.compile(r"^(?:-{3,}|\.\.\.)[^\S\n]*$", re.MULTILINE)
_ENTRY = re.compile(r"^([\w-]+)[^\S\n]*:(.*(?:\n(?=\s).*)*)", re.MULTILINE)
_COMMENT = re.compile(r"(?:^|[ \t])#(?: .*)?$", re.MULTILINE)
_YAML_SYNTAX = re.compile(r"""[|>][-+\d]*(?:\s|$)|["'\[{]""")
_SENTENCE = re.compile(r"""(?:"[^"\\]*"|'[^']*'(?!')|\[[^\[\]"']*\])\s*[^\s#]""")
"""Plain text that opens like YAML syntax, but goes on: `[beta] Fills forms`."""
_TEXT_FIELDS = ("name", "description")


def read_front_matter(text: str) -> tuple[dict[str, Any], str]:
    """The fields, with lower-case keys, and the body. A `ValueError` says what is wrong."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    before, *rest = _FENCE.split(text, maxsplit=2)
    if before.strip() or len(rest) != 2:
        raise ValueError("it must open with a name and a description between two lines of ---")
    header, body = rest
    if len(header) > MAX_CHARACTERS:
        raise ValueError(f"its front matter is longer than {MAX_CHARACTERS:,} characters")
    fields = _fields(before + header)
    for key in _TEXT_FIELDS:
        if not isinstance(fields.get(key, ""), str):
            raise ValueError(f"its {key} must be text; put it in quotes")
        if key in fields:
            fields[key] = " ".join(fields[key].split())
    if not fields.get("description"):
        raise ValueError("its front matter needs a description that says when to use it")
    return fields, body.strip("\n").rstrip()


def _fields(header: str) -> dict[str, Any]:
    header = dedent(header.expandtabs(4).replace("\xa0", " "))
    keys = [entry[1].lower() for entry in _ENTRY.finditer(header)]
    for key in _TEXT_FIELDS:
        if keys.count(key) > 1:
            raise ValueError(f"its front matter gives {key} twice; keep one")
    try:
        # This loader builds only strings, lists and dicts, so `name: no` stays "no".
        fields = yaml.load(_ENTRY.sub(_quoted, header), yaml.BaseLoader)
    except (RecursionError, OverflowError, ValueError):
        raise ValueError("its front matter nests too deeply, or has a bad escape") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "context_mark", None) or getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", error)
        raise ValueError(f"its front matter is not YAML{place}: {problem}") from None
    return {key.lower(): value for key, value in fields.items()} if isinstance(fields, dict) else {}


def _quoted(entry: re.Match[str]) -> str:
    """Quote plain text, in which YAML would refuse `Use when: x` and cut `room #12` short."""
    key, written = entry[1], entry[2]
    value = _COMMENT.sub("", written)
    is_nested = not value.partition("\n")[0].strip() and key.lower() not in _TEXT_FIELDS
    value = value.strip()
    if is_nested or (_YAML_SYNTAX.match(value) and not _SENTENCE.match(value)):
        return f"{key}: {written}"
    # The line count is kept, for the sake of error messages.
    return f"{key}: {json.dumps(' '.join(value.split()), ensure_ascii=False)}" + "\n" * (
        written.count("\n")
    )
