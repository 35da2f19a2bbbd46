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
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s|(?<=[。！？；])")
_MIN_CHARS, _FEWEST_CHARS, _RULE_CHARS = 500, 120, 400


def quoted(
    inputs: Sequence[tuple[int, InputQueued]], budget: float, gauge: Gauge, shortener: Shortener
) -> dict[int, str]:
    """The messages that fit, each in its tag, by their place in the transcript.

    The first one and the one that began the latest turn always stay. Of the others, long ones are
    clipped first; then those that seem to set a rule stay, and then the newest. A clipped message
    keeps the sentences that seem to set one.
    """
    if not inputs:
        return {}
    ids = {place: queued.id for place, queued in inputs}
    texts = {place: described(it.message.parts) for place, it in inputs if it.message}
    first = inputs[0][0]
    leading = {first, max((place for place, it in inputs if not it.steer), default=first)}
    last_said = {text: place for place, text in texts.items()}
    rules = {place: _rules(text) for place, text in texts.items()}
    others = sorted({*last_said.values()} - leading, key=lambda place: (not rules[place], -place))

    def tagged(places: Sequence[int], limit: int) -> dict[int, str]:
        return {
            place: "<user_message>\n"
            + _shortened(texts[place], rules[place], limit, shortener.pointer(ids[place]))
            + "\n</user_message>\n"
            for place in places
        }

    def size(quotes: dict[int, str]) -> int:
        return sum(gauge.text(quote) + 1 for quote in quotes.values())

    reserved = min(size(tagged(others, int(budget * 6))), budget / 3)
    kept = fitted(lambda limit: tagged([*leading], limit), size, budget - reserved, _MIN_CHARS)
    budget -= size(kept)
    quotes = fitted(lambda limit: tagged(others, limit), size, budget, _MIN_CHARS)
    ruling = [place for place in others if rules[place]]
    if size({place: quotes[place] for place in ruling}) > budget:
        quotes |= fitted(lambda limit: tagged(ruling, limit), size, budget, _FEWEST_CHARS)
    for place, quote in quotes.items():
        if (cost := size({place: quote})) <= budget:
            kept[place] = quote
            budget -= cost
    return dict(sorted(kept.items()))


def _rules(text: str) -> list[str]:
    """The sentences that seem to set a rule, or of a long one the part that does."""
    rules = []
    for sentence in _SENTENCE_END.split(text):
        if found := _SETS_A_RULE.search(sentence):
            start = max(found.start() - _RULE_CHARS // 2, 0) if sentence[_RULE_CHARS:] else 0
            rules.append(sentence[start : start + _RULE_CHARS].strip())
    return list(dict.fromkeys(rules))


def _shortened(text: str, rules: Sequence[str], limit: int, pointer: str) -> str:
    ends = clip(text, limit, pointer if limit >= _MIN_CHARS else "")  # It would crowd out a rule.
    saved, room = [], max(limit, _MIN_CHARS)
    for rule in rules if len(text) > limit else ():
        if len(rule) <= room and rule not in ends:
            saved.append(rule)
            room -= len(rule)
    short = "\n- ".join((f"{ends}\n[From the part that is left out:]", *saved)) if saved else ends
    return min(text, short, key=len)
