"""How many tokens a request takes: as its provider reported, and by estimate for the rest."""

from collections.abc import Callable, Iterable

from msgspec.json import encode

from treadle.runtime import Turn
from treadle.types import File, Image, Message, Part, Replied, Text, ToolCall, ToolResult, ToolSpec

_FRAME = 12
"""The role, ids and markers around a part."""
_IMAGE = 1600
"""Providers scale an image down to about this, however many bytes it has."""


def estimate_tokens(text: str) -> int:
    """Four ASCII characters to a token, and one Chinese character."""
    if text.isascii():
        return len(text) // 4
    return (3 * len(text.encode(errors="replace")) - len(text)) // 8


class Gauge:
    """Measures one session. It is a cache: a new one reaches the same sizes from the log."""

    ratio = 1.0
    """Reported tokens to each estimated one, when the two were last compared."""
    tried_at: int | None = None
    """The length of the transcript at the last compaction, whether or not it made room."""
    _counted: tuple[int, int, Message | None, int] = (-1, 0, None, 0)
    _tools: tuple[tuple[ToolSpec, ...], object, int] = ((), None, 0)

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
                # With a search on the provider's side, usage is the sum of several requests.
                if not usage.input_tokens or usage.web_search_requests:
                    return 0
                return usage.input_tokens + usage.output_tokens + since
            since += self.message(state.history[-back])
        return 0

    def overhead(self, turn: Turn) -> int:
        """What comes before history: the system prompt, examples, tools and output schema."""
        setup = turn.setup
        tools, estimate, size = Gauge._tools  # Runs share their offer, so it is measured once.
        if setup.tools is not tools or self.text is not estimate:
            size = self._json(setup.tools)
            Gauge._tools = setup.tools, self.text, size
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
            return len(part.data) // 4 if is_text else max(len(part.data) // 50, _IMAGE)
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
