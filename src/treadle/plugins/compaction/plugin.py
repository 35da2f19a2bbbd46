"""When to compact. Every step runs this file, so the compaction itself is imported late."""

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal

from msgspec.json import encode

from treadle.errors import ConfigError, ContextOverflow
from treadle.models import Model, ModelAdapter, as_model
from treadle.plugins.kit import call_maybe_async, unknown_name
from treadle.runtime import Host, Session, Turn
from treadle.types import (
    File,
    Image,
    Message,
    Part,
    PluginEvent,
    Replied,
    Text,
    ToolCall,
    ToolResult,
)

Reason = Literal["threshold", "overflow", "manual"]

_PRESETS = {  # at, protected, state, debounce
    "balanced": (0.75, 0.30, 0.05, 3),
    "early": (0.50, 0.15, 0.05, 3),
    "late": (0.90, 0.45, 0.05, 2),
    "research": (0.75, 0.20, 0.15, 3),
}
_PRESUMED_WINDOW = 32_000
"""A look-up is slow, so none is made until a conversation would crowd a window of this size."""
_SMALLEST_WINDOW = 1024
_STATED_WINDOW = (
    r"(?i)(?:context (?:length|size|window)|maximum (?:\w+ ){1,2}length|token limit"
    r"|tokens allowed|supports up to|tokens >)(?: is| of)?[ :(]+(\d[\d,]{3,11})"
)
_LEARNED = "compaction"
"""The `PluginEvent` that holds the window which an overflow has shown."""
_FRAME = 12
"""The role, ids and markers around a part."""
_IMAGE = 1600
"""Providers scale an image down to about this, however many bytes it has."""


def estimate_tokens(text: str) -> int:
    """Four ASCII characters to a token, and one Chinese character."""
    if text.isascii():
        return len(text) // 4
    return (3 * len(text.encode(errors="replace")) - len(text)) // 8


class Compaction:
    """Prunes old tool output, and then folds old exchanges into a state block.

    Args:
        preset: `balanced`, `early`, `late` or `research`. The defaults of the next four.
        at: The share of the window at which to compact, the system prompt and tools included.
        protected: The share of the window for recent exchanges, which stay as they are.
        state: The share of the window for notes on what was folded.
        debounce: The fewest steps between two compactions, unless a request would not fit.
        model: Writes the notes. By default the turn's own model does.
        summarise: With `False`, no model is asked, and the notes are made mechanically.
        estimator: Counts the tokens of a text, where the provider has not reported them.
        enabled: With `False`, nothing is compacted, and an overflow is an error.
    """

    def __init__(
        self,
        preset: str = "balanced",
        *,
        at: float | None = None,
        protected: float | None = None,
        state: float | None = None,
        debounce: int | None = None,
        model: Model | ModelAdapter | str | None = None,
        summarise: bool = True,
        estimator: Callable[[str], int] = estimate_tokens,
        enabled: bool = True,
    ) -> None:
        if not (values := _PRESETS.get(str(preset).strip().lower())):
            raise ConfigError(unknown_name("compaction preset", str(preset), _PRESETS))
        self.at = values[0] if at is None else _share("at", at)
        self.protected = values[1] if protected is None else _share("protected", protected)
        self.state = values[2] if state is None else _share("state", state)
        self.debounce = values[3] if debounce is None else debounce
        if self.protected + self.state > self.at * 0.9:
            raise ConfigError(
                f"Compaction: protected ({self.protected}) and state ({self.state}) must add up "
                f"to well under at ({self.at}), or compacting would free nothing."
            )
        if not isinstance(self.debounce, int) or self.debounce < 0:
            raise ConfigError(f"Compaction: debounce must be 0 or more steps, not {debounce!r}.")
        if not callable(estimator):
            raise ConfigError(f"Compaction: estimator must be a function, not {estimator!r}.")
        self.model = None if model is None else as_model(model)
        self.summarise = summarise
        self.estimator = estimator
        self.enabled = enabled
        self._listed: dict[tuple[str, str], int | None] = {}

    def setup(self, host: Host) -> None:
        if not self.enabled:
            return
        host.provide("compaction", self)
        host.command("compact", self._command, "Shorten the history. Add what to keep in mind.")
        host.before_step(self._before_step)
        host.on_overflow(self._on_overflow)
        if self.model:
            host.on_dispose(self.model.aclose)

    async def compact(self, session: Session[Any], focus: str = "") -> int:
        """Compact now, once no turn is running. Returns about how many tokens that freed.

        `focus` tells the summariser what matters most.
        """
        if not (await session.state()).history:
            return 0
        async with session.hold() as turn:
            used = self._gauge(turn).used(turn)
            window = await self.window(turn) or max(used, _PRESUMED_WINDOW)
            return await self._compact(turn, window, "manual", focus)

    async def window(self, turn: Turn, model: Model | None = None) -> int | None:
        """A model's window: as an overflow has shown it, as declared, or as listed."""
        model = model or turn.model
        key = (model.ref.provider, model.name)
        if key not in self._listed and not model.declared_window:
            self._listed[key] = await call_maybe_async(getattr, model, "context_window")
        return self._known_window(turn, model)

    def _known_window(self, turn: Turn, model: Model) -> int | None:
        learned = turn.state.plugin_data.get(_LEARNED)
        if learned and learned["of"] == _identity(model):
            return int(learned["window"])
        return model.declared_window or self._listed.get((model.ref.provider, model.name))

    def _gauge(self, turn: Turn) -> "Gauge":
        gauge: Gauge | None = turn.memo.get(self)
        if gauge is None:
            gauge = turn.memo[self] = Gauge(self.estimator)
        return gauge

    def _before_step(self, turn: Turn) -> Awaitable[None] | None:
        used = self._gauge(turn).used(turn)
        if used < self.at * (self._known_window(turn, turn.model) or _PRESUMED_WINDOW):
            return None
        return self._compact_if_due(turn, used)

    async def _compact_if_due(self, turn: Turn, used: int) -> None:
        window = await self.window(turn)
        if window is None or used < self.at * window:
            return
        if (tried_at := self._gauge(turn).tried_at) is not None and used <= window:
            steps = sum(type(entry) is Replied for entry in turn.state.transcript[tried_at:])
            if steps < self.debounce:
                return
        await self._compact(turn, window, "threshold")

    async def _on_overflow(self, turn: Turn, error: ContextOverflow) -> bool:
        gauge = self._gauge(turn)
        refused, overhead = gauge.used(turn), gauge.overhead(turn)
        again = gauge.tried_at == len(turn.state.transcript)
        stated = re.search(_STATED_WINDOW, error.message)
        window = int(stated[1].replace(",", "")) if stated else None
        if not window and not (again or error.status == 413 or turn.state.has_media):
            window = refused  # An upper bound, unless bytes or media were the cause.
        known = await self.window(turn)
        if window and _SMALLEST_WINDOW <= window < (known or window + 1):
            await turn.record(
                PluginEvent(_LEARNED, {"of": _identity(turn.model), "window": window})
            )
            known = window
        if not known or overhead * gauge.ratio < known:
            # Halving finds even a window that is hundreds of times smaller within a few tries.
            bound = (refused + int(overhead * gauge.ratio)) // 2 if again else refused
            if await self._compact(turn, min(known or bound, bound), "overflow"):
                return True
        problem = (
            "The request does not fit the model's window, and compaction can free no more. The "
            f"system prompt and tools take about {overhead:,} tokens. Shorten them, lower "
            "max_tokens, or use a model with a larger window. The provider said"
        )
        raise ContextOverflow(error.message, status=error.status, source=problem) from error

    async def _compact(self, turn: Turn, window: int, reason: Reason, focus: str = "") -> int:
        from treadle.plugins.compaction.compactor import Compactor

        await call_maybe_async(iter, turn.state.turns)  # A long past is read off the loop.
        return await Compactor(self, turn, self._gauge(turn), window, reason).run(focus)

    async def _command(self, session: Session[Any], focus: str) -> str:
        freed = await self.compact(session, focus)
        return f"Compacted: about {freed:,} tokens freed." if freed else "Nothing to compact."


def _share(name: str, value: float) -> float:
    if isinstance(value, int | float) and 0 < value <= 1:
        return value
    raise ConfigError(f"Compaction: {name} is a share of the window, such as 0.3, not {value!r}.")


def _identity(model: Model) -> list[object]:
    """What was learned holds until the model, its server or its declared window changes."""
    return [model.name, model.ref.base_url, model.declared_window]


class Gauge:
    """Measures a session's requests in tokens: as the provider reported, or else by estimate."""

    ratio = 1.0
    """Reported tokens to each estimated one, when the two were last compared."""
    tried_at: int | None = None
    """The length of the transcript at the last compaction, whether or not it made room."""
    _counted: tuple[int, int, Message | None, int] = (-1, 0, None, 0)
    """The last estimate: `stale_before`, the length of history, its last message, the tokens."""

    def __init__(self, estimate: Callable[[str], int]) -> None:
        self.text = estimate

    def used(self, turn: Turn) -> int:
        """The size of the next request."""
        return self.reported(turn) or int(self._estimated(turn) * self.ratio)

    def reported(self, turn: Turn) -> int:
        """The last reply's usage and what has come since, or 0 if that says nothing of now."""
        state, since = turn.state, 0
        for back in range(1, len(state.history) - state.stale_before + 1):
            entry = state.transcript[-back]
            if type(entry) is Replied:
                usage = entry.reply.usage
                # With a tool on the provider's side, usage is the sum of several requests.
                if not usage.input_tokens or usage.web_search_requests or entry.reply.hosted_calls:
                    return 0
                return usage.input_tokens + usage.output_tokens + since
            since += self.message(state.history[-back])
        return 0

    def overhead(self, turn: Turn) -> int:
        """What comes before history: the system prompt, examples, tools and output schema."""
        setup = turn.setup
        size = self._json(setup.tools)
        size += self._json(setup.output_schema) if setup.output_schema else 0
        return size + self.text(setup.system) + self.messages(setup.preamble)

    def messages(self, messages: Iterable[Message]) -> int:
        return sum(map(self.message, messages))

    def message(self, message: Message) -> int:
        content = message.content
        if isinstance(content, str):
            return _FRAME + self.text(content)
        return sum(map(self.part, content))

    def part(self, part: Part) -> int:
        if type(part) is Text:
            return _FRAME + self.text(part.text)
        if type(part) is ToolResult:
            return sum(map(self.part, part.content))
        if type(part) is ToolCall:
            return _FRAME + self._json((part.name, part.arguments))
        if type(part) is Image:
            return _IMAGE
        if type(part) is File:
            is_text = part.media_type.startswith("text/")
            return part.size // 4 if is_text else max(part.size // 50, _IMAGE)
        return self._json(part)

    def _json(self, value: object) -> int:
        try:
            return self.text(encode(value).decode())
        except UnicodeEncodeError:  # Half of a surrogate pair.
            return self.text(ascii(value))

    def _estimated(self, turn: Turn) -> int:
        history, stale = turn.state.history, turn.state.stale_before
        was_stale, count, last, size = self._counted
        if was_stale != stale or count > len(history) or history[count - 1] is not last:
            count, size = 0, self.overhead(turn)
        size += self.messages(history[count:])
        if history:
            self._counted = stale, len(history), history[-1], size
        return size
