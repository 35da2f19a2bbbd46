"""One HTTP exchange: send a body, and hand what comes back to a protocol's parser."""

import re
from codecs import BOM_UTF8
from collections.abc import AsyncIterator

import aiohttp
from msgspec import DecodeError
from yarl import URL

from treadle.concurrency.tasks import Deadline
from treadle.errors import ModelError
from treadle.models.failures import failure, unreadable
from treadle.models.http.body import Body
from treadle.models.http.framing import EventSplitter, Framing
from treadle.models.http.pool import current_pool, proxy_url, tls_context
from treadle.models.options import EndpointOptions
from treadle.models.protocols.base import Parser, WireProtocol

MAX_ERROR_BYTES = 1 << 18
LINGER = 0.5
"""Seconds to wait, after the end marker, for the body to end so that its connection is kept."""

_SLICE = 1 << 20
# Some servers of OpenAI Chat send a token such as 42 as a JSON number.
_BARE_TOKEN = rb'("delta":\s*\{[^{}]*"(?:reasoning_)?content":\s*)(-?\d[\d.eE+-]*|true|false)'
_SURROGATE = (
    rb"(?i)\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(?P<high>\\ud[89ab]\w\w)|(?P<low>\\ud[c-f]\w\w)"
)


class Route:
    """Where requests go, and on what terms."""

    def __init__(self, url: str, protocol: WireProtocol, options: EndpointOptions) -> None:
        self.url = URL(url)
        self.protocol = protocol
        self.stall_timeout = options["stall_timeout"]
        self.max_bytes = options["max_reply_bytes"]
        self.proxy = (proxy := options.get("proxy")) and proxy_url(proxy)
        self.tls = tls_context(options.get("ca_file")) if self.url.scheme == "https" else True

    def exchange(self, parser: Parser) -> "Exchange":
        return Exchange(self, parser)


class Exchange:
    __slots__ = ("_deadline", "_half_pair", "_now", "parser", "route")

    def __init__(self, route: Route, parser: Parser) -> None:
        self.route = route
        self.parser = parser
        self._half_pair = b""

    async def run(self, headers: dict[str, str], body: Body) -> None:
        data: object = body[0]
        if len(body) > 1 or len(body[0]) >= _SLICE:
            data, headers = _slices(body), headers | {"Content-Length": str(sum(map(len, body)))}
        route, pool = self.route, current_pool()
        self._now = pool.loop.time
        pool.users.add(route)
        pool.requests += 1
        try:
            with Deadline(pool.loop, route.stall_timeout) as self._deadline:
                response = await pool.http.post(
                    route.url,
                    data=data,
                    headers=headers,
                    allow_redirects=False,
                    proxy=route.proxy or pool.proxy_for(route.url),
                    ssl=route.tls,
                )
                try:
                    await self._read(response)
                finally:
                    response.release()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            # Some servers give the finish reason before the arguments of a call.
            is_waiting = any(call.open and call.is_bare() for call in self.parser.reply.calls)
            if not self.parser.complete or (is_waiting and not self.parser.ended):
                # Not chained: aiohttp's errors carry the request's headers, and so the key.
                raise self._explain(error) from None
        finally:
            pool.requests -= 1

    def _explain(self, error: Exception) -> ModelError:
        address = self.route.url.origin()
        if self._deadline.expired:
            problem = (
                f"{address} sent no event for {self.route.stall_timeout:g} s. "
                "Raise stall_timeout if the model needs longer."
            )
        elif isinstance(error, aiohttp.ClientSSLError):
            return ModelError(
                f"No trusted connection to {address}: {error}. "
                "For a private authority, give ca_file= or set SSL_CERT_FILE."
            )
        elif isinstance(error, aiohttp.ClientHttpProxyError):
            problem = f"The proxy answered {error.status} {error.message} for {address}."
            return ModelError(problem, status=error.status, retryable=error.status >= 500)
        elif isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            cause = getattr(error, "os_error", "timed out")
            problem = f"Cannot reach {address} ({cause}). Check the address, and that it is up."
        else:
            problem = f"The connection to {address} broke ({type(error).__name__})."
        return ModelError(problem, retryable=True)

    async def _read(self, response: aiohttp.ClientResponse) -> None:
        content, status = response.content, response.status
        if 300 <= status < 400:
            place = response.headers.get("Location", "").partition("?")[0]
            problem = f"Redirected to {place!r}. A key never follows a redirect: change base_url."
            raise ModelError(problem, status=status)
        if status >= 400:
            raise failure(await _read_up_to(content, MAX_ERROR_BYTES), status, response.headers)
        if (response.content_length or 0) > self.route.max_bytes:
            raise self._too_large()
        start = b""
        if framing := self.route.protocol.framing(response.headers.get("Content-Type", "")):
            await self._read_stream(content, await content.readany(), framing)
        else:  # The body shows what it is: content types are often wrong, and some ignore `stream`.
            while BOM_UTF8.startswith(start) and (chunk := await content.readany()):
                start = (start + chunk).removeprefix(BOM_UTF8).lstrip()
            if start[:1] in (b"{", b"[", b"<"):
                self._read_whole(start + await _read_up_to(content, self.route.max_bytes))
            else:
                await self._read_stream(content, start, EventSplitter())
        if not self.parser.complete:
            if start and not re.match(rb"data|event|id|retry|:", start) and len(start) > 4:
                raise failure(start)
            raise ModelError("The reply ended before it was complete.", retryable=True)

    async def _read_stream(
        self, content: aiohttp.StreamReader, chunk: bytes, splitter: Framing
    ) -> None:
        parser = self.parser
        take, deadline = parser.event, self._deadline
        now, patience, room = self._now, self.route.stall_timeout, self.route.max_bytes
        while True:
            if (room := room - len(chunk)) < 0:
                raise self._too_large()
            events = splitter.feed(chunk) if chunk else splitter.flush()
            parser.pings = 0
            if done := bool(events) and events[-1] == b"[DONE]":  # Spares an exception.
                events.pop()
            for data in events:
                try:
                    event = parser.decode_event(data)
                except (ValueError, DecodeError, RecursionError):
                    self._rescue(data)
                else:
                    take(event)
            if splitter.error:
                raise failure(splitter.error)
            parser.ended |= done
            if parser.ended:
                if not content.is_eof():
                    deadline.bring_forward(now() + LINGER)
                    await _read_up_to(content, MAX_ERROR_BYTES)
                return
            if not chunk:
                return
            if len(events) > parser.pings:
                deadline.at = now() + patience
            chunk = await content.readany()

    def _rescue(self, data: bytes) -> None:
        """Deal with an event that is not the JSON that the protocol describes."""
        parser = self.parser
        if data.strip() == b"[DONE]":
            parser.ended = True
        elif not data.lstrip().startswith(b"{"):
            parser.pings += 1
        else:
            try:
                event = parser.decode_event(re.sub(_BARE_TOKEN, rb'\1"\2"', self._mend(data)))
            except (DecodeError, RecursionError) as error:
                if b"}\n{" not in data and not data.endswith(b"\n[DONE]"):
                    raise unreadable(error) from None
                for line in data.split(b"\n"):  # Events with no blank line between them.
                    self._rescue(line)
            else:
                parser.event(event)

    def _read_whole(self, body: bytes) -> None:
        if len(body) > self.route.max_bytes:
            raise self._too_large()
        try:
            try:
                reply = self.parser.decode_whole(body)
            except (ValueError, DecodeError):
                reply = self.parser.decode_whole(self._mend(body, streamed=False))
        except (DecodeError, RecursionError) as error:
            is_report = body.startswith(b"<") or b'"error"' in body[:100]
            raise (failure(body[:MAX_ERROR_BYTES]) if is_report else unreadable(error)) from None
        self.parser.whole(reply)
        if not self.parser.complete:
            raise failure(body[:MAX_ERROR_BYTES])

    def _mend(self, data: bytes, streamed: bool = True) -> bytes:
        """Replace bad UTF-8 and lone surrogates, and join a pair that two events share."""

        def mended(match: re.Match[bytes]) -> bytes:
            if not match.lastgroup:
                return match[0]
            held, self._half_pair = self._half_pair, b""
            if match["low"] and held:
                return held + match[0]
            if match["high"] and streamed and match.string.startswith(b'"', match.end()):
                self._half_pair = match[0]
                return b""
            return rb"\ufffd"

        return re.sub(_SURROGATE, mended, data.decode(errors="replace").encode())

    def _too_large(self) -> ModelError:
        limit = self.route.max_bytes
        return ModelError(f"The reply is over {limit:,} bytes. Raise max_reply_bytes to allow it.")


async def _slices(body: Body) -> AsyncIterator[memoryview]:
    """A large body, with no copy made. aiohttp warns about large bytes, and copies a BytesIO."""
    for piece in body:
        view = memoryview(piece)
        for at in range(0, len(view), _SLICE):
            yield view[at : at + _SLICE]


async def _read_up_to(content: aiohttp.StreamReader, limit: int) -> bytes:
    chunks = []
    while limit >= 0 and (chunk := await content.readany()):
        chunks.append(chunk)
        limit -= len(chunk)
    return b"".join(chunks)
