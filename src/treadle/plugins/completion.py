"""A user's check that must pass before a turn may end."""

from collections.abc import Awaitable, Callable
from functools import partial
from inspect import signature

from treadle.errors import ConfigError, LimitReached
from treadle.plugins.kit import call_maybe_async, clip, storable
from treadle.runtime import Host, Turn
from treadle.types import Reminded

Verdict = bool | str | Awaitable[bool | str]


class Completion:
    """Sends the model back to work for as long as a check fails.

    Args:
        check: A function, sync or async, of nothing or of the `Turn`. Only `True` passes; a string
            is the reason for failing, which the model is told.
        message: The reason when the check gives none.
        max_reminders: How often a turn is sent back to work, before `LimitReached`.
    """

    def __init__(
        self,
        check: Callable[[], Verdict] | Callable[[Turn], Verdict],
        *,
        message: str = "The check of your work fails.",
        max_reminders: int = 3,
    ) -> None:
        if not callable(check):
            raise ConfigError(f"Completion takes a function, not {check!r}.")
        required = [
            parameter
            for parameter in signature(check).parameters.values()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        if len(required) > 1:
            raise ConfigError(f"Completion: {check!r} must take the turn, or nothing.")
        if not isinstance(max_reminders, int) or max_reminders < 0:
            raise ConfigError(f"Completion: max_reminders is 0 or more, not {max_reminders!r}.")
        self._check = check
        self._takes_turn = bool(required)
        self._message = message
        self._max_reminders = max_reminders

    def setup(self, host: Host) -> None:
        # Each counts its own reminders, and lambdas share a name.
        plugins = list(host.service("agent").plugins)
        name = plugins.index(self) if self in plugins else getattr(self._check, "__name__", "")
        host.on_stop(partial(self._objection, f"completion:{name}"))

    async def _objection(self, source: str, turn: Turn) -> Reminded | None:
        verdict = await call_maybe_async(self._check, *([turn] if self._takes_turn else []))
        if verdict is True:
            return None
        if not isinstance(verdict, bool | str):  # `None` and 0 could each mean either.
            raise ConfigError(
                f"A completion check returned {type(verdict).__name__}. "
                "Return True to pass, and False or the reason to fail."
            )
        given = verdict.strip() if isinstance(verdict, str) else ""
        reason = storable(given or self._message)
        if turn.progress.reminders.get(source, 0) >= self._max_reminders:
            raise LimitReached(
                "The model stopped while the completion check still fails. Resume the session, "
                f"or raise max_reminders. The check said: {clip(reason, 1000)}"
            )
        reminder = f"You are not done yet. {clip(reason, turn.config.max_result_chars)}"
        return Reminded(reminder, source)
