"""Finding the secrets in addresses and settings, so that no log or error holds them."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from msgspec.structs import asdict, replace

from treadle.types.data import Data
from treadle.types.settings import Settings

HIDDEN = "[redacted]"
SECRET_NAME = re.compile("auth|key|token|secret|cookie|passw|sig|credential|^code=", re.IGNORECASE)
"""For a header or a query. A field of a body, such as `author`, must end in such a word."""
_SECRET_FIELD = (
    r"(?i)(auth(orization)?|api.?key|(^|access.?|auth.?|authorization.?)token|secret|cookie"
    r"|password|credential|header|connection_?string)s?$"
)
"""Whatever such a field holds is a secret. Under other names, it must look like a key."""
_KEY_NAME = r"(?i)((?<!cache.)(?<!idempotency.)key|token|secret|password|authorization)s?\Z"
_KEY = r"(?=.*\d)(?!.*://)\w[\w.~+/=:|-]{15,}"  # No word, path or URL.
_ADDRESS_FIELD = r"(?i)(ur[il]|endpoint)$"
# A user and password, a pair of a query, or a step of a path that is too long and is no word.
_IN_ADDRESS = (
    r"(?<=://)[^/?#]+(?=@)|(?<=[?&])(?P<name>[^=&#]*=)[^&#]+"
    r"|(?<=[^/]/)(?![a-z_.-]+(?:[/?#]|$))[^/?#]{12,}"
)


def is_key(name: str, value: str) -> bool:
    """Whether a value has the name and the look of a key, as `region` or `</s>` has not."""
    return bool(re.search(_KEY_NAME, name) and re.fullmatch(_KEY, value))


def without_secrets(url: str) -> str:
    address, _, query = url.partition("?")
    kept = [pair for pair in query.split("&") if pair and not SECRET_NAME.search(pair)]
    return f"{address}?{'&'.join(kept)}" if kept else address


def secrets_in(url: str, settings: Settings) -> list[str]:
    """What `without_secrets` and `hidden` leave out, as written and as a server reads it."""
    pairs = filter(SECRET_NAME.search, url.partition("?")[2].split("&"))
    values = [pair.partition("=")[2] for pair in pairs]
    _changed(settings, "", lambda secret: values.append(secret) or "")  # type: ignore[func-returns-value]
    return [*values, *map(unquote, values)]


def hidden(settings: Settings) -> Settings:
    """The settings without the keys, headers and private addresses in options and hosted tools."""
    return _changed(settings, "", lambda _: HIDDEN)  # type: ignore[no-any-return]


def _changed(value: Any, name: str, change: Callable[[str], str]) -> Any:
    if isinstance(value, Data):
        return replace(value, **_changed(asdict(value), name, change))
    if isinstance(value, dict):
        is_headers = name.lower().endswith("headers")  # Any name may carry a key.
        return {k: _changed(it, name if is_headers else str(k), change) for k, it in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_changed(item, name, change) for item in value)
    if not (value and isinstance(value, str)):
        return value
    if re.search(_ADDRESS_FIELD, name):
        return re.sub(_IN_ADDRESS, lambda found: _changed_piece(found, change), value)
    is_secret = re.search(_SECRET_FIELD, name) or is_key(name, value.rpartition(" ")[2])
    return change(value) if is_secret else value


def _changed_piece(found: re.Match[str], change: Callable[[str], str]) -> str:
    name = found["name"] or ""
    value = found[0].removeprefix(name)
    is_plain = name and not SECRET_NAME.search(name) and not re.search(_KEY, value)
    return found[0] if is_plain else name + change(value)
