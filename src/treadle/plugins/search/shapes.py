"""What the two halves of a search send each other, whichever service answers."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from treadle.plugins.kit import storable

MAX_COUNT = 20
Freshness = Literal["day", "week", "month", "year"]


class Query(Struct, forbid_unknown_fields=True):
    query: Annotated[str, Meta(max_length=400)]
    count: Annotated[int, Meta(ge=1, le=MAX_COUNT)] = 5
    freshness: Freshness | None = None

    def __post_init__(self) -> None:
        words = storable(self.query).split()
        if not 1 <= len(words) <= 50:  # Brave's limit.
            raise ValueError("A query has 1 to 50 words")
        self.query = " ".join(words)


class Hit(Struct):
    url: str
    title: str | None = ""
    snippet: str | None = ""
    published: str | None = ""


class Answer(Struct):
    results: list[Hit] | None = None
    error: str | None = None


def cleaned(hits: list[Hit], count: int) -> list[Hit]:
    """Web pages only, each once, with texts of one line and bounded length."""
    by_url: dict[str, Hit] = {}
    for hit in hits:
        url = hit.url.strip().replace(" ", "%20")
        if re.fullmatch(r"(?i)https?://.{1,2000}", url) and url.isprintable():
            texts = _line(hit.title, 200), _line(hit.snippet, 1000), _line(hit.published, 40)
            by_url.setdefault(url, Hit(url, *texts))
    return list(by_url.values())[:count]


def _line(text: str | None, limit: int) -> str:
    return " ".join(storable(text or "").split())[:limit]
