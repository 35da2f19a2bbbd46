"""HTTP on the connections that models use."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aiohttp import ClientResponse


@asynccontextmanager
async def http_request(method: str, url: str, **options: Any) -> AsyncIterator["ClientResponse"]:
    """An aiohttp request with the environment's proxy and certificates, and nothing to close.

    Only connecting has a time-out. It follows no redirect, which would take its headers along.
    """
    from yarl import URL

    from treadle.models.http.pool import current_pool, tls_context

    pool = current_pool()
    route = {"proxy": pool.proxy_for(URL(url)), "ssl": tls_context(None)}
    options = {"allow_redirects": False, **route, **options}
    pool.requests += 1
    try:
        async with pool.http.request(method, url, **options) as response:
            yield response
    finally:
        pool.requests -= 1
