"""Hiding fields: secrets from approvers and the audit trail, declared ones from the model."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from treadle.tools.plain import MAX_DEPTH

HIDDEN = "[redacted]"

# Matched against a name in lower case, without its separators. A secret's name ends in what it
# is: `db_password` is one, and `password_policy` is not.
_SECRET_ENDING = (
    r"(?:pass(?:word|wd|phrase|code)s?|secrets?|credentials?|authori[sz]ation|cookies?|token"
    r"|(?:access|refresh|auth|api)tokens"
    r"|(?:api|access|secret|private|signing|encryption|ssh|master|licen[cs]e|subscription)keys?"
    r"|(?:card|cc)(?:number|num|no)|(?:credit|debit)card|cv[vc]2?|socialsecurity(?:number)?"
    r"|(?:security|pin|otp|mfa|2fa|totp|recovery)code|seedphrase)"
    r"(?:value|hash|header|confirm|confirmation|string|pem|b64|base64|\d+)?$"
)
_ORDINARY_ENDING = r"(?:page|next|continuation|pagination|sync|max|stop|[eb]os|pad|per)token$"
# Too short to look for inside another word.
_SECRET_WORDS = frozenset(
    ("pwd", "pw", "pass", "pin", "otp", "totp", "ssn", "jwt", "auth", "bearer", "pan")
)
_URL_PASSWORD = r"(://[^\s:/?#]*:)[^\s/?#]+(?=@)"
_QUERY_FIELD = r"(?<=[?&#])([\w.\-]+=)[^\s&#'\"`;|<>$()]+"
_BEARER = r"(?i)(authorization:[ \t]*(?:bearer|basic|token)[ \t]+)[\w.~+/=\-]+"


def redacted(arguments: dict[str, Any], declared: Sequence[str] = ()) -> dict[str, Any]:
    """A copy of plain arguments, with declared and secret-looking fields hidden at any depth."""
    return _Hider(declared, secrets=True).visit(arguments, 0)  # type: ignore[no-any-return]


def without_fields(value: Any, declared: Sequence[str]) -> Any:
    """Hide only the declared fields of plain JSON, or of text that holds JSON."""
    return _Hider(declared, secrets=False).visit(value, 0)


@lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    letters = _letters(name)[-60:]
    if re.search(_SECRET_ENDING, letters):
        return not re.search(_ORDINARY_ENDING, letters)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name[-60:])
    return bool(words) and words[-1].lower() in _SECRET_WORDS


@lru_cache(maxsize=4096)
def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


class _Hider:
    def __init__(self, declared: Sequence[str], secrets: bool) -> None:
        names = [declared] if isinstance(declared, str) else declared
        # A path such as `card.number` hides `number` everywhere, which errs on the safe side.
        self._declared = {_letters(part) for name in names for part in (name, name.split(".")[-1])}
        self._secrets = secrets

    def visit(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            return self._text(value, depth)
        if not isinstance(value, dict | list | tuple):
            return value
        if depth > MAX_DEPTH:
            return HIDDEN
        if not isinstance(value, dict):
            return [self.visit(item, depth + 1) for item in value]
        # Headers and variables often come as {"name": "Authorization", "value": ...}.
        labelled = "value" in value and self._hides(value.get("name") or value.get("key"), "")
        return {
            name: HIDDEN
            if self._hides(name, item) or (labelled and name == "value")
            else self.visit(item, depth + 1)
            for name, item in value.items()
        }

    def _hides(self, name: object, value: object) -> bool:
        if not isinstance(name, str):
            return False
        if self._declared and _letters(name) in self._declared:
            return True
        # An approver should see a switch such as `reset_password: true`.
        return (
            self._secrets and value is not None and type(value) is not bool and looks_secret(name)
        )

    def _text(self, text: str, depth: int) -> str:
        if ":" not in text and "=" not in text:
            return text
        if "{" in text:
            text = self._embedded_json(text, depth)
        if self._secrets:
            if "://" in text:
                text = re.sub(_URL_PASSWORD, rf"\1{HIDDEN}", text)
                text = re.sub(_QUERY_FIELD, self._query_field, text)
            text = re.sub(_BEARER, rf"\1{HIDDEN}", text)
        return text

    def _query_field(self, match: re.Match[str]) -> str:
        return match[1] + HIDDEN if self._hides(match[1][:-1], "") else match[0]

    def _embedded_json(self, text: str, depth: int) -> str:
        """Hide fields wherever the text holds JSON: all of it, a line of it, or a cut-off part.

        The rest of the text stays exactly as it was.
        """
        pieces, copied, position = [], 0, 0
        keys = re.compile(r'"((?:[^"\\\n]|\\.){1,200})"\s*:\s*')
        while match := keys.search(text, position):
            position = match.end()
            name = _decoded(text, match.start())[0]
            hides = self._hides(name, "")
            if not hides and not text.startswith('"', position):
                continue
            value, end = _decoded(text, position)
            if hides and value is _UNREADABLE and not self._secrets:
                end = len(text)
            elif value is _UNREADABLE:
                continue
            shown = HIDDEN if self._hides(name, value) else self.visit(value, depth + 1)
            if shown != value:
                pieces += [text[copied:position], json.dumps(shown, ensure_ascii=False)]
                copied = end
            position = end
        return "".join([*pieces, text[copied:]])


_UNREADABLE = object()
_scan = json.JSONDecoder(strict=False).raw_decode


def _decoded(text: str, start: int) -> tuple[Any, int]:
    try:
        return _scan(text, start)
    except (ValueError, RecursionError):
        return _UNREADABLE, start
