"""The user's own messages, which the state block quotes from the log and no model rewrites."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from math import fsum

from treadle.plugins.compaction.plugin import Gauge
from treadle.plugins.compaction.shortening import Shortener, described, fitted
from treadle.plugins.kit import clip
from treadle.types import InputQueued

_MIN_CHARS = 500
_MAX_COMPARED_LINES = 1000


def quoted(
    inputs: Sequence[tuple[int, InputQueued]], budget: float, gauge: Gauge, shortener: Shortener
) -> dict[int, str]:
    """The messages that fit, each in its tag, by their place in the transcript.

    The first message and the one that began the latest turn always stay. Of the others, long ones
    are clipped first. Then the newest get a third of the room, and the most distinct the rest.
    """
    if not inputs:
        return {}
    ids = {place: queued.id for place, queued in inputs}
    texts = {place: described(it.message.parts) for place, it in inputs if it.message}
    first = inputs[0][0]
    leading = {first, max((place for place, it in inputs if not it.steer), default=first)}
    last_said = {text: place for place, text in texts.items()}
    others = sorted({*last_said.values()} - leading, reverse=True)
    lines = {place: _distinct_lines(it) for place, it in texts.items() if len(it) > _MIN_CHARS}

    def tagged(places: Iterable[int], limit: int) -> dict[int, str]:
        return {
            place: "<user_message>\n"
            + _shortened(texts[place], lines.get(place, ()), limit, shortener.pointer(ids[place]))
            + "\n</user_message>\n"
            for place in places
        }

    def size(quotes: dict[int, str]) -> int:
        return sum(gauge.text(quote) + 1 for quote in quotes.values())

    reserved = min(size(tagged(others, int(budget * 6))), budget / 3)
    kept = fitted(lambda limit: tagged(leading, limit), size, budget - reserved, _MIN_CHARS)
    budget -= size(kept)
    quotes = fitted(lambda limit: tagged(others, limit), size, budget, _MIN_CHARS)
    for places, spared in ((others, budget * 2 / 3), (_most_distinct(quotes), 0)):
        for place in places:
            if place not in kept and (cost := size({place: quotes[place]})) <= budget - spared:
                kept[place] = quotes[place]
                budget -= cost
    return dict(sorted(kept.items()))


def _most_distinct(texts: Mapping[int, str]) -> list[int]:
    """The keys of the texts, shortest first, where repeating the others counts as being longer.

    Texts are compared by runs of three characters, which needs no words and so no language.
    """
    runs = {key: {*zip(it, it[1:], it[2:], strict=False)} for key, it in texts.items()}
    uses = Counter(chain.from_iterable(runs.values()))
    own = {key: fsum(1 / uses[run] for run in runs[key]) for key in texts}
    return sorted(texts, key=lambda key: own[key] / (len(texts[key]) + 20) ** 2, reverse=True)


def _distinct_lines(text: str) -> list[str]:
    """A message's most distinct short lines, such as a remark in the middle of a pasted log."""
    short = (line.strip() for line in text.splitlines() if len(line) <= _MIN_CHARS / 2)
    lines = list(dict.fromkeys(filter(None, short)))[:_MAX_COMPARED_LINES]
    return [lines[place] for place in _most_distinct(dict(enumerate(lines)))[:3]]


def _shortened(text: str, lines: Sequence[str], limit: int, pointer: str) -> str:
    ends = clip(text, limit, pointer)
    saved = [line for line in lines if line not in ends]
    short = "\n- ".join((f"{ends}\n[From the part that is left out:]", *saved)) if saved else ends
    return min(text, short, key=len)
