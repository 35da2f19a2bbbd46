"""Answering a search request, on the side that holds the service's key."""

import asyncio
import os
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from treadle.errors import ConfigError, ModelError
from treadle.plugins.kit import api_error, http_request, unknown_name
from treadle.plugins.search.services import SERVICES, Hit, Query, Service, cleaned, quota_wait

_MAX_REQUEST_BYTES = 10_000
_MAX_REPLY_BYTES = 5_000_000
_RETRIES = 2
_MAX_WAIT = 5.0


class SearchActions:
    """What `search_actions` returns. Await it with a request, for the answer."""

    def __init__(self, service: Service, url: URL, key: str, timeout: float) -> None:
        self._service, self._url, self._key, self._timeout = service, url, key, timeout

    async def __call__(self, request: Any) -> dict[str, Any]:
        """Answer a request, as a dict or as JSON, with `{"results": [...]}` or `{"error": ...}`.

        The request may come from anyone. It can choose a query, a count and a freshness, no more.
        """
        try:
            query = _validated(request)
        except (ValueError, RecursionError) as error:
            return {"error": f"The search request is not valid: {error!s:.200}."}
        try:
            async with asyncio.timeout(self._timeout):
                hits = await self._search(query)
        except TimeoutError:
            problem = f"no answer in {self._timeout:g} s"
        except ModelError as error:
            status = f"HTTP {error.status}, " if error.status not in (None, 200) else ""
            problem = status + error.message.replace(self._key, "[key]")[:300]
        else:
            return {"results": msgspec.to_builtins(cleaned(hits, query.count))}
        return {"error": f"{self._service.title} failed: {problem}"}

    async def _search(self, query: Query) -> list[Hit]:
        for attempt in range(_RETRIES):
            try:
                return await self._attempt(query)
            except ModelError as error:
                # Brave counts requests by the second, and does not always say how long to wait.
                wait = 1.0 + attempt if error.retry_after is None else error.retry_after
                if not error.retryable or wait > _MAX_WAIT:
                    raise
            await asyncio.sleep(wait)
        return await self._attempt(query)

    async def _attempt(self, query: Query) -> list[Hit]:
        body = await self._fetch(query)
        try:
            reply = msgspec.json.decode(body.decode("utf-8-sig", "replace"))
            return msgspec.convert(self._service.read(reply), list[Hit])
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise ModelError("its reply is not a list of search results.") from None

    async def _fetch(self, query: Query) -> bytearray:
        service, body = self._service, bytearray()
        options = service.request(query, self._key)
        try:
            async with http_request(service.method, str(self._url), **options) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _MAX_REPLY_BYTES:
                        raise ModelError(f"its reply is over {_MAX_REPLY_BYTES:,} bytes.")
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            # Not chained or quoted: aiohttp's errors carry the request's headers, and so the key.
            problem = f"it cannot be reached ({type(error).__name__})."
            broke = not isinstance(error, aiohttp.ClientConnectorError)
            raise ModelError(problem, retryable=broke) from None
        if response.status >= 400:
            failure = api_error(bytes(body), response.status, response.headers)
            if response.status == 429 and failure.retry_after is None:
                failure.retry_after = quota_wait(response.headers)
            raise failure
        if response.status >= 300:
            raise ModelError("it redirects, and a key never follows. Change base_url.")
        return body


def search_actions(
    backend: str | None = None,
    *,
    api_key: str | None = None,
    base_url: str | None = None,
    timeout: float = 20,
) -> SearchActions:
    """The server half of `WebSearch(callback=...)`: it validates each request, and answers it.

    Args:
        backend: `brave` or `bocha`. By default, the first whose key is in the environment.
        api_key: By default `BRAVE_API_KEY` or `BOCHA_API_KEY`, which go to no other host.
        base_url: Another address of the same API, with its version segment.
        timeout: Seconds for one search, retries included.
    """
    service = _service(backend, api_key or base_url)
    base_url = (base_url or service.base_url).strip().rstrip("/")
    try:
        url = URL(base_url + service.path)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.user or url.query:
        raise ConfigError(f"The base_url of a search is an address like {service.base_url}.")
    if api_key is None and url.origin() != URL(service.base_url).origin():
        raise ConfigError(f"{service.key_variable} is not sent to {url.host}. Pass api_key for it.")
    key = (os.environ.get(service.key_variable, "") if api_key is None else api_key).strip()
    if not key:
        raise ConfigError(f"{service.title} needs a key: set {service.key_variable} or api_key.")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError(f"The key for {service.title} has a stray character. Copy it again.")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ConfigError(f"The timeout of a search is a number of seconds, not {timeout!r}.")
    return SearchActions(service, url, key, timeout)


def _service(backend: str | None, specific: str | None) -> Service:
    if backend is not None:
        if service := SERVICES.get(str(backend).strip().lower()):
            return service
        # A long name may be a key that was put in the wrong place.
        name = backend if len(str(backend)) < 16 else "…"
        raise ConfigError(unknown_name("search backend", name, SERVICES))
    if specific:
        raise ConfigError(f"Say whose api_key or base_url that is: {' or '.join(SERVICES)}.")
    for service in SERVICES.values():
        if os.environ.get(service.key_variable, "").strip():
            return service
    variables = " or ".join(service.key_variable for service in SERVICES.values())
    raise ConfigError(f"Web search needs a key. Set {variables}, or give WebSearch a callback.")


def _validated(request: Any) -> Query:
    if not isinstance(request, str | bytes):
        return msgspec.convert(request, Query)
    if len(request) > _MAX_REQUEST_BYTES:
        raise ValueError(f"It is over {_MAX_REQUEST_BYTES:,} bytes")
    text = request if isinstance(request, str) else request.decode("utf-8-sig")
    return msgspec.json.decode(text, type=Query)
