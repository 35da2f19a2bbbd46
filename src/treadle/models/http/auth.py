"""Signing in: the headers that say who sends a request, and the secrets in them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from inspect import isawaitable, iscoroutinefunction

from treadle.errors import ConfigError

KeyFunction = Callable[[], str | Awaitable[str]]


class Auth(ABC):
    """Signs each attempt at a request, for `Model(auth=...)`. It may serve many at once."""

    @abstractmethod
    async def sign(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> Mapping[str, str]:
        """The headers to add to this request. They replace any of the same name."""

    def refused(self, headers: Mapping[str, str]) -> None:  # noqa: B027
        """A request with these headers got a 401, and is signed once more. Drop a cached token."""


class KeyAuth(Auth):
    """Asks a function for the key, and puts it where the provider takes one."""

    def __init__(self, ask: KeyFunction, key_headers: Callable[[str], dict[str, str]]) -> None:
        self._ask = ask
        self._key_headers = key_headers

    async def sign(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> Mapping[str, str]:
        # A sync function may fetch its token over the network, so it runs in a thread.
        ask = self._ask
        key = ask() if iscoroutinefunction(ask) else await asyncio.to_thread(ask)
        key = await key if isawaitable(key) else key
        if not isinstance(key, str) or not key.strip():
            given = "an empty string" if isinstance(key, str) else f"a {type(key).__name__}"
            raise ConfigError(f"The api_key function must return the key as text, not {given}.")
        return overlaid(self._key_headers(key.strip()), headers)


def overlaid(headers: Mapping[str, str], others: Mapping[str, str]) -> dict[str, str]:
    """`headers` with `others` over them, whatever the case of their names."""
    for name, value in others.items():
        if not (isinstance(value, str) and (name + value).isprintable()):
            raise ConfigError(
                f"The header {name!r}, or the key in it, has a control character or is not text."
            )
    replaced = {name.lower() for name in others}
    return {**{k: v for k, v in headers.items() if k.lower() not in replaced}, **others}
