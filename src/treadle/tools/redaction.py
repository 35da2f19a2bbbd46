"""Hiding fields: secrets from approvers and the audit trail, declared ones from the model."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import msgspec

from treadle.errors import ConfigError, unknown_name
from treadle.tools.plain import MAX_DEPTH, if_plain, levels
from treadle.types.schemas import fields_in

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
_SECRET_WORDS = {"pwd", "pw", "pass", "pin", "otp", "totp", "ssn", "jwt", "auth", "bearer"}

_URL_PASSWORD = r"(://[^\s:/?#]*:)([^\s/?#]+)(?=@)"
_BEARER = r"(?i)(authorization:[ \t]*(?:bearer|basic|token)[ \t]+)[\w.~+/=\-]+"
# A name before its value: in JSON, a Python dict, a query, a command or a connection string.
_NAME = r"""(?<!\\)["']([^"'\n]{1,100})["']\s{0,20}:\s*|(?<![\w.\-])([\w.\-]+)="""
_QUOTED = r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?"""
_QUOTED_WORD = r"""(["'])(?:Bearer |Basic )?[^\s"']*\1?"""
_BARE = r"""[^\s,&#'"`;|<>$(){}\[\]]+"""
_SHELL_SYNTAX = r"(\$\(|[`;|&<>])"


def redacted(arguments: dict[str, Any], declared: Sequence[str] = ()) -> dict[str, Any]:
    """A copy of plain arguments, with declared and secret-looking fields hidden at any depth."""
    return _Hider(declared, secrets=True).visit(arguments, 0)  # type: ignore[no-any-return]


def for_approver(arguments: dict[str, Any], declared: Sequence[str]) -> dict[str, Any]:
    """As `redacted`, but no name is guessed at, since `token` may as well be a currency."""
    return _Hider(declared, secrets=True, guesses=False).visit(arguments, 0)  # type: ignore[no-any-return]


def scrubbed(text: str, arguments: Any, shown: Any) -> str:
    """Text that may quote arguments, such as an error, without the values that are not `shown`."""
    for secret in _hidden(arguments, shown) if text else ():
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "...", text)
    return text


def without_fields(value: Any, declared: Sequence[str]) -> Any:
    """Hide only the declared fields of plain JSON, or of text that holds JSON."""
    return _Hider(declared, secrets=False).visit(value, 0)


def check_declared(declared: Sequence[str], schema: dict[str, Any], owner: str) -> None:
    """A mistyped name would hide nothing. Any other may be in a free dictionary, or in text."""
    for name in _names(declared):
        from difflib import get_close_matches

        fields = schema.get("properties", {})
        known = {_letters(field) for field, _ in fields_in(schema)}
        is_absent = "." not in name and _letters(name) not in known
        if is_absent and get_close_matches(name, fields, 1, 0.75):
            raise ConfigError(
                f"{owner}: {unknown_name('field', name, fields)} "
                f"If it is meant, write it as a path, such as 'data.{name}'."
            )


def holds_secret(name: str, default: Any) -> bool:
    """Whether a default, as in `api_key: str = os.environ[...]`, is to be kept private."""
    return bool(default) and redacted({name: default}) != {name: default}


def is_write_only(schema: Any) -> bool:
    """Whether a field is marked as pydantic marks a `SecretStr`, or is a container of such."""
    if not isinstance(schema, dict):
        return isinstance(schema, list) and any(map(is_write_only, schema))
    inner = [schema.get(key) for key in ("anyOf", "items", "prefixItems", "additionalProperties")]
    return schema.get("format") == "password" or is_write_only(inner)


def _hidden(value: Any, shown: Any) -> Iterator[str]:
    """The values that redaction has taken out."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            same_shape = type(shown) is type(value) and len(shown) == len(value)
            yield from _hidden(value[key], shown[key] if same_shape else None)
    elif value != shown and value not in ("", None):
        yield str(value)


def _names(declared: Sequence[str]) -> Sequence[str]:
    return [declared] if isinstance(declared, str) else declared


@lru_cache(maxsize=4096)
def _looks_secret(name: str) -> bool:
    letters = _letters(name)[-60:]
    if re.search(_SECRET_ENDING, letters):
        return not re.search(_ORDINARY_ENDING, letters)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name[-60:])
    return bool(words) and words[-1].lower() in _SECRET_WORDS


@lru_cache(maxsize=4096)
def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


class _Hider:
    def __init__(self, declared: Sequence[str], secrets: bool, guesses: bool = True) -> None:
        # A path such as `card.number` hides `number` everywhere, which errs on the safe side.
        names = _names(declared)
        self._declared = {_letters(part) for name in names for part in (name, name.split(".")[-1])}
        self._secrets = secrets
        self._guesses = secrets and guesses

    def visit(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            return self._text(value, depth)
        if not isinstance(value, (dict, list, tuple)):
            return value
        if depth > MAX_DEPTH:
            return HIDDEN
        if depth == 1 and self._secrets and (encoded := self._if_harmless(value)):
            return msgspec.json.decode(encoded)
        if not isinstance(value, dict):
            return [self.visit(item, depth + 1) for item in value]
        # Headers and variables often come as {"name": "Authorization", "value": ...}.
        labelled = "value" in value and self._hides(value.get("name") or value.get("key"))
        return {
            name: HIDDEN
            if self._hides(name, item) or (labelled and name == "value")
            else self.visit(item, depth + 1)
            for name, item in value.items()
        }

    def _if_harmless(self, argument: Any) -> bytes | None:
        """Its JSON, if a look at all its names and all its text at once finds nothing to hide."""
        if not (encoded := if_plain(found := levels(argument))):
            return None
        everything = list(chain.from_iterable(items for items, _ in found))
        names = set().union(*filter(dict.__instancecheck__, everything))
        texts = "\n".join(filter(str.__instancecheck__, everything))
        is_suspect = "value" in names or any(map(self._hides, names)) or _may_name_values(texts)
        return None if is_suspect else encoded

    def _hides(self, name: object, value: object = "") -> bool:
        if not isinstance(name, str):
            return False
        if self._declared and _letters(name) in self._declared:
            return True
        # An approver should see a switch such as `reset_password: true`.
        return (
            self._guesses and value is not None and type(value) is not bool and _looks_secret(name)
        )

    def _text(self, text: str, depth: int) -> str:
        if not _may_name_values(text):
            return text
        parsed = _parsed(text)
        if self._secrets:
            text = re.sub(_URL_PASSWORD, lambda found: found[1] + self._mask(found[2]), text)
            text = re.sub(_BEARER, rf"\1{HIDDEN}", text)
            # Where it may be a command, hiding more than a word could hide what it does.
            return self._named_values(text, _end_of_word if parsed is None else _end_of_value)
        if parsed is None:
            return self._named_values(text, _end_of_value)
        shown = self.visit(parsed, depth + 1)
        return text if shown == parsed else json.dumps(shown, ensure_ascii=False)

    def _named_values(self, text: str, find_end: Callable[[str, int], int]) -> str:
        """Hide the values that follow hidden names, and leave the rest exactly as it is."""
        pieces, copied = [], 0
        for found in re.finditer(_NAME, text):
            start = found.end()
            if start <= copied or not self._hides(found[1] or found[2]):
                continue
            value = text[start : find_end(text, start)]
            is_switch = self._secrets and value.lower() in ("true", "false", "null", "none")
            if value and not is_switch:
                opening = value[0] if value[0] in "\"'" else ""
                closing = opening if value[1:].endswith(opening) else ""
                secret = value[len(opening) : len(value) - len(closing)]
                pieces += [text[copied:start], opening, self._mask(secret), closing]
                copied = start + len(value)
        return "".join([*pieces, text[copied:]])

    def _mask(self, secret: str) -> str:
        """A command cannot be smuggled past an approver as a password: its syntax still shows."""
        parts = re.split(_SHELL_SYNTAX, secret) if self._secrets else [secret]
        return "".join(part if odd % 2 else part and HIDDEN for odd, part in enumerate(parts))


def _may_name_values(text: str) -> bool:
    """False for most text, times and URLs included, in which no pattern above can match."""
    return "=" in text or (
        ":" in text and (any(mark in text for mark in "\"'@") or "zation:" in text.lower())
    )


def _parsed(text: str) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return None


def _end_of_word(text: str, start: int) -> int:
    found = re.compile(f"{_QUOTED_WORD}|{_BARE}").match(text, start)
    return found.end() if found else start


def _end_of_value(text: str, start: int) -> int:
    if not text.startswith(("{", "["), start):
        found = re.compile(f"{_QUOTED}|{_BARE}").match(text, start)
        return found.end() if found else start
    depth = 0
    for token in re.compile(rf"{_QUOTED}|[\[\]{{}}]").finditer(text, start):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if depth == 0:
            return token.end()
    return len(text)
