"""A search's query and hits, and how each service takes and gives them."""

import html
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from treadle.plugins.kit import api_error, storable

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


class SearchAnswer(Struct):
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


class Service(NamedTuple):
    title: str
    base_url: str
    key_variable: str
    method: str
    path: str
    request: Callable[[Query, str], dict[str, Any]]
    """From a query and the key to the keywords of an aiohttp request."""
    read: Callable[[dict[str, Any]], list[dict[str, Any]]]
    """From a reply to the fields of each `Hit`."""


def _brave_request(query: Query, key: str) -> dict[str, Any]:
    params = {"q": query.query, "count": str(query.count), "text_decorations": "false"}
    if query.freshness:
        params["freshness"] = f"p{query.freshness[0]}"
    headers = {"X-Subscription-Token": key, "Accept": "application/json"}
    return {"params": params, "headers": headers}


def _brave_hits(body: dict[str, Any]) -> list[dict[str, Any]]:
    if "web" not in body and body.get("type") != "search":  # With no results, `web` is absent.
        raise api_error(body)
    return [
        _hit(it.get("url"), _plain(it.get("title")), _plain(it.get("description")), it.get("age"))
        for it in (body.get("web") or {}).get("results") or ()
    ]


def quota_wait(headers: Mapping[str, str]) -> float | None:
    """Brave lists a number for each of its quotas, the second's and the month's."""
    limits, left, resets = (
        map(float, re.findall(r"\d+", headers.get(f"X-RateLimit-{name}", "")))
        for name in ("Limit", "Remaining", "Reset")
    )
    quotas = zip(limits, left, resets, strict=False)
    return max((reset for limit, rest, reset in quotas if limit and not rest), default=0) or None


def _plain(text: str | None) -> str:
    """Brave's texts are HTML."""
    return html.unescape(re.sub(r"</?strong>", "", text or ""))


def _bocha_request(query: Query, key: str) -> dict[str, Any]:
    freshness = f"one{query.freshness.title()}" if query.freshness else "noLimit"
    body = {"query": query.query, "count": query.count, "freshness": freshness, "summary": True}
    return {"json": body, "headers": {"Authorization": f"Bearer {key}"}}


def _bocha_hits(body: dict[str, Any]) -> list[dict[str, Any]]:
    if str(body.get("code")) != "200":  # An error can come under HTTP 200.
        raise api_error(body)
    pages = ((body.get("data") or {}).get("webPages") or {}).get("value") or ()
    return [
        _hit(
            it.get("url"),
            it.get("name"),
            it.get("summary") or it.get("snippet"),
            it.get("datePublished"),
        )
        for it in pages
    ]


def _hit(url: object, *texts: object) -> dict[str, Any]:
    return dict(zip(Hit.__struct_fields__, (url or "", *texts), strict=True))


SERVICES = {
    "brave": Service(
        "Brave Search",
        "https://api.search.brave.com/res/v1",
        "BRAVE_API_KEY",
        "GET",
        "/web/search",
        _brave_request,
        _brave_hits,
    ),
    "bocha": Service(
        "Bocha",
        "https://api.bochaai.com/v1",
        "BOCHA_API_KEY",
        "POST",
        "/web-search",
        _bocha_request,
        _bocha_hits,
    ),
}
