"""Everything that Treadle raises. Each message names the cause and the remedy.

TreadleError
├── ConfigError       raised before the first request
├── ModelError        .status, .message, .retryable
│   ├── ContextOverflow
│   └── MediaRefused
├── LimitReached
├── StoreError
│   └── SessionBusy
├── Blocked           raised by a check of input, results or output
├── Forbidden
├── ApprovalClosed
└── ToolError         raised by a tool; its text is for the model
    └── OutcomeUnknown
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from treadle.types.result import Result

__all__ = [
    "ApprovalClosed",
    "Blocked",
    "ConfigError",
    "ContextOverflow",
    "Forbidden",
    "LimitReached",
    "MediaRefused",
    "ModelError",
    "OutcomeUnknown",
    "SessionBusy",
    "StoreError",
    "ToolError",
    "TreadleError",
]

logger = logging.getLogger("treadle")
"""Where errors go that have no caller to be raised to."""


class TreadleError(Exception):
    """The base of every error that Treadle raises."""

    result: Result[Any] | None = None
    """The work so far, when the error ended a run."""


class ConfigError(TreadleError):
    """The program is set up wrongly."""


class ModelError(TreadleError):
    """A request failed. `message` is the provider's own text; `str()` adds who said it."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
        source: str = "",
    ) -> None:
        super().__init__(f"{source}: {message}" if source else message)
        self.message = message
        self.status = status
        self.retryable = retryable
        self.retry_after = retry_after


class ContextOverflow(ModelError):
    """The request does not fit the model's window."""


class MediaRefused(ModelError):
    """The provider will not take an image or file that is in the request."""


class LimitReached(TreadleError):
    """A run used up its steps, tokens, time, money or corrections."""


class StoreError(TreadleError):
    """The log cannot be read or written."""


class SessionBusy(StoreError):
    """Another writer holds the session."""


class Blocked(TreadleError):
    """Raise it in a check to end the run. The user may be shown its text."""


class Forbidden(TreadleError):
    """The principal may not do this."""


class ApprovalClosed(TreadleError):
    """The request was already decided, was withdrawn, has expired or never existed."""


class ToolError(TreadleError):
    """Raise it in a tool to tell the model what went wrong. The call may then be made again."""

    outcome: Literal["error", "invalid", "denied", "rate_limited"] = "error"
    """How the call is logged and audited."""


class OutcomeUnknown(ToolError):
    """Raise it in a tool that cannot tell whether it had its effect, as when a line drops."""

    guards_rewording = True
    """`False` in a subclass for what is mostly a mistake, so that other arguments run unasked."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Word a failed look-up, with the nearest valid name."""
    from difflib import get_close_matches

    names = sorted(known)
    nearest = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, names, 1))
    return f"Unknown {kind} {name!r}.{nearest} Known: {', '.join(names) or 'none'}."


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{error.name} is not installed. Install Treadle with its {extra!r} extra: "
            f"treadle[{extra}]."
        ) from error
