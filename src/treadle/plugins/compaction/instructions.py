"""The user's own messages, which the state block quotes from the log and no model rewrites."""

import re
from collections.abc import Sequence

from treadle.plugins.compaction.shortening import Shortener, described, fitted
from treadle.plugins.compaction.sizes import Gauge
from treadle.plugins.kit import clip
from treadle.types import InputQueued

_SETS_A_RULE = re.compile(
    r"\b(always|never|must|only|do not|don['\u2019]?t|avoid|remember|prefer|make sure|from now on"
    r"|important|call me|my name)\b|必须|不要|不能|禁止|务必|记住|始终|永远",
    re.IGNORECASE,
)
_MIN_CHARS = 500


def quoted(
    inputs: Sequence[tuple[int, InputQueued]], budget: float, gauge: Gauge, shortener: Shortener
) -> dict[int, str]:
    """The messages that fit, each in its tag, by their place in the transcript.

    The first one and the one that began the latest turn always stay. Of the others, long ones are
    clipped first; then those that seem to set a rule stay, and then the newest.
    """
    if not inputs:
        return {}
    ids = {place: queued.id for place, queued in inputs}
    texts = {place: described(it.message.parts) for place, it in inputs if it.message}
    first = inputs[0][0]
    leading = {first, max((place for place, it in inputs if not it.steer), default=first)}
    last_said = {text: place for place, text in texts.items()}
    others = sorted(
        {*last_said.values()} - leading,
        key=lambda place: (not _SETS_A_RULE.search(texts[place]), -place),
    )

    def tagged(places: Sequence[int], limit: int) -> dict[int, str]:
        return {
            place: f"<user_message>\n{clip(texts[place], limit, shortener.pointer(ids[place]))}\n"
            "</user_message>\n"
            for place in places
        }

    def size(quotes: dict[int, str]) -> int:
        return sum(gauge.text(quote) + 1 for quote in quotes.values())

    reserved = min(size(tagged(others, int(budget * 6))), budget / 3)
    kept = fitted(lambda limit: tagged([*leading], limit), size, budget - reserved, _MIN_CHARS)
    budget -= size(kept)
    for place, quote in fitted(lambda n: tagged(others, n), size, budget, _MIN_CHARS).items():
        if (cost := size({place: quote})) <= budget:
            kept[place] = quote
            budget -= cost
    return dict(sorted(kept.items()))
