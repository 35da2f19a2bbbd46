"""HTTP connections. Each event loop has one pool, which closes when the loop or program ends."""

import asyncio
import atexit
import os
import ssl
import weakref
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cache, lru_cache, partial
from urllib.request import getproxies, proxy_bypass

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.helpers import is_ip_address
from yarl import URL

from treadle.concurrency.gate import open_files_allowed
from treadle.errors import ConfigError

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_pools: dict[asyncio.AbstractEventLoop, "Pool"] = {}


@cache
def _keep_read_buffers_on_the_heap() -> None:
    """asyncio asks for 256 KB at every read of a socket. glibc maps and unmaps a block that large
    each time, until it has seen a larger one freed (M_MMAP_THRESHOLD in mallopt(3)).
    """
    bytes(4 << 20)


class _Connection(ResponseHandler):
    """aiohttp runs its parser again for each chunk that is read, in case it had been paused."""

    _has_paused = False

    def pause_reading(self) -> None:
        self._has_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._has_paused:
            super().resume_reading(resume_parser)


class _Connector(aiohttp.TCPConnector):
    def __del__(self, _warnings: object = None) -> None:
        """A loop that was closed under its pool leaves nothing that a user could act on."""


class Pool:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        _keep_read_buffers_on_the_heap()
        self.loop = loop
        connector = _Connector(limit=open_files_allowed() // 2, keepalive_timeout=50)
        connector._factory = partial(_Connection, loop=loop)  # type: ignore[assignment]
        self.http = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=1 << 17,  # Gateways send traces and cookies of over the usual 8 KB.
        )
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        self.requests = 0
        self._proxies: dict[tuple[str, str], str | None] = {}
        # A loop that shuts down closes its async generators: the one hook that asyncio offers.
        self._lifetime = self._live()
        with suppress(StopIteration):
            self._lifetime.asend(None).send(None)

    async def _live(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            self._forget()
            await self.http.close()

    async def close(self) -> None:
        await self._lifetime.aclose()

    def _forget(self) -> None:
        if _pools.get(self.loop) is self:
            del _pools[self.loop]

    def abandon(self) -> None:
        """Let go of a pool whose loop can no longer run."""
        self.http.detach()
        with suppress(StopIteration, RuntimeError):
            self._lifetime.aclose().send(None)

    def proxy_for(self, url: URL) -> str | None:
        key = (url.scheme, url.raw_authority)
        if key not in self._proxies:
            self._proxies[key] = _proxy_from_environment(url)
        return self._proxies[key]


def current_pool() -> Pool:
    loop = asyncio.get_running_loop()
    pool = _pools.get(loop)
    if pool is None:
        for other in list(_pools.values()):
            if other.loop.is_closed():
                other.abandon()
        pool = _pools[loop] = Pool(loop)
    return pool


async def release(user: object) -> None:
    """Close this loop's pool, if `user` was the last to need it."""
    if pool := _pools.get(asyncio.get_running_loop()):
        pool.users.discard(user)
        if not pool.users and not pool.requests:
            await pool.close()


def _proxy_from_environment(url: URL) -> str | None:
    host = url.host or ""
    is_loopback = host in ("localhost", "::1") or (host.startswith("127.") and is_ip_address(host))
    proxies = {} if is_loopback else getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.raw_authority):
        return None
    return proxy_url(proxy)


def proxy_url(proxy: str) -> str:
    """The proxy as a URL. No error quotes it, since it may hold a password."""
    url = proxy.strip() if "://" in proxy else f"http://{proxy.strip()}"
    with suppress(ValueError):
        if URL(url).scheme in ("http", "https") and URL(url).host:
            return url
    raise ConfigError(
        "The proxy is not an address like 'http://proxy.example.com:3128'; SOCKS is not supported. "
        "Change proxy=, or HTTPS_PROXY."
    )


def tls_context(ca_file: str | os.PathLike[str] | None) -> ssl.SSLContext | bool:
    """The system's authorities, and those of `ca_file` or the usual variables."""
    path = ca_file or next(filter(None, map(os.environ.get, _CA_VARIABLES)), None)
    return _trusting(os.fspath(path)) if path else True


@lru_cache(maxsize=16)
def _trusting(path: str) -> ssl.SSLContext:
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(path)
    except OSError as error:
        raise ConfigError(f"Cannot read the PEM certificates in {path}: {error}") from error
    return context


@atexit.register
def _close_pools() -> None:
    for pool in list(_pools.values()):
        with suppress(RuntimeError, TimeoutError):
            if pool.loop.is_running():
                asyncio.run_coroutine_threadsafe(pool.close(), pool.loop).result(1)
            elif not pool.loop.is_closed():
                pool.loop.run_until_complete(pool.close())
        pool.abandon()
