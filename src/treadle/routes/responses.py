"""A route's response, as what the model is told."""

from collections.abc import Sequence
from contextlib import suppress
from email.message import Message
from http.client import responses as phrases
from typing import Any, Literal

import msgspec

from treadle.errors import OutcomeUnknown, ToolError
from treadle.routes.dispatch import Response
from treadle.tools.redaction import redacted
from treadle.tools.results import clip
from treadle.types import File, Image

Outcome = Literal["error", "invalid", "denied", "rate_limited"]
_OUTCOMES: dict[int, Outcome] = {401: "denied", 403: "denied", 422: "invalid", 429: "rate_limited"}
_MAX_DETAIL_CHARS = 4000


class RouteError(ToolError):
    def __init__(self, text: str, outcome: Outcome = "error") -> None:
        super().__init__(text)
        self.outcome = outcome


def result_of(response: Response, read_only: bool, hidden: Sequence[str]) -> Any:
    """The body of a success. Anything else raises, without the `hidden` fields."""
    code = response.status
    status = f"{code} {phrases.get(code, '')}".strip()
    if response.unread:
        raise _no_result(f"the response {response.unread}", read_only)
    if code < 300:
        return _content(response) if response.body else status
    if 400 <= code < 500:
        text = f"{status}: {detail}" if (detail := _detail(response, hidden)) else status
        if wait := response.headers.get(b"retry-after"):
            text += f" (Retry-After: {wait.decode('latin-1')})"
        raise RouteError(text, _OUTCOMES.get(code, "error"))
    why = f"the app answered {status}" + (", which is not followed" if code < 400 else "")
    raise _no_result(why, read_only)


def _no_result(why: str, read_only: bool) -> ToolError:
    """A route can fail or redirect after it has committed, so a write's outcome is unknown."""
    return ToolError(f"There is no result, because {why}.") if read_only else OutcomeUnknown(why)


def _content(response: Response) -> str | Image | File:
    header = response.headers.get(b"content-type", b"text/plain")
    if header == b"application/json":
        return response.body.decode(errors="replace")
    parsed = Message()
    parsed["content-type"] = header.decode("latin-1")
    kind = parsed.get_content_type()
    if kind.startswith("text/") or kind.endswith(("json", "xml", "yaml")):
        with suppress(LookupError):  # Then it goes as a file. An error would invite a repeat.
            return response.body.decode(parsed.get_content_charset("utf-8-sig"), errors="replace")
    return (Image if kind.startswith("image/") else File)(bytes(response.body), kind)


def _detail(response: Response, hidden: Sequence[str]) -> str:
    detail: Any = _content(response)
    if not isinstance(detail, str):
        return ""
    try:
        detail = msgspec.json.decode(detail)
    except msgspec.DecodeError:
        pass
    else:
        if isinstance(detail, dict) and detail.keys() == {"detail"}:
            detail = detail["detail"]
    if isinstance(detail, list) and all(map(_is_validation_error, detail)):
        # Each also echoes its input, which may be a secret.
        detail = "; ".join(
            f"{'.'.join(map(str, error['loc'][1:] or error['loc']))}: {error['msg']}"
            for error in detail
        )
    shown = redacted({"detail": detail}, hidden)["detail"]
    text = shown if isinstance(shown, str) else msgspec.json.encode(shown).decode()
    return clip(text, _MAX_DETAIL_CHARS)


def _is_validation_error(item: object) -> bool:
    return isinstance(item, dict) and "msg" in item and isinstance(item.get("loc"), list)
