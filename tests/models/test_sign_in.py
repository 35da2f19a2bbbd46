"""Each attempt is signed in anew, and a protocol may frame its own events."""

import asyncio
import hmac
import json
import threading

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as WebServer

from tests.models.conversations import ask
from tests.support.server import PROTOCOLS, Call, Fail, Server, Verbatim
from treadle import Auth, ConfigError, Message, Model, ModelError, register_protocol
from treadle.models.http.framing import Framing
from treadle.models.protocols.openai_chat import OpenAIChat
from treadle.types import ArgumentsDelta, BlockStart, TextDelta


def signature(*pieces):
    return hmac.new(b"shared", b"\n".join(pieces), "sha256").hexdigest()


class Signed(Auth):
    async def sign(self, method, url, headers, body):
        signed = (method.encode(), url.encode(), headers["Content-Type"].encode(), body)
        return {"X-Proof": signature(*signed)}


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("kind", ["sync", "async", "awaitable"])
async def test_a_key_function_is_asked_for_each_attempt(protocol, kind):
    tokens = iter(["token-1\n", "token-2", "token-3"])

    def fetch():
        assert threading.current_thread() is not threading.main_thread()
        return next(tokens)

    async def fetch_async():
        return next(tokens)

    key = {"sync": fetch, "async": fetch_async, "awaitable": lambda: fetch_async()}[kind]
    async with Server(Fail(503), "One", "Two") as server:
        model = server.model(protocol, api_key=key)
        model.prepare(ask())
        await model.complete(ask())
        await model.complete(ask())
    sent = [{value.split(" ")[-1] for value in seen.headers.values()} for seen in server.requests]
    assert [f"token-{number}" in each for number, each in enumerate(sent, 1)] == [True] * 3


@pytest.mark.parametrize("size", [10, 3_000_000])
async def test_a_signature_covers_the_request_that_arrives(size, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "not-for-this-request")

    async def check(request):
        body, headers = await request.read(), request.headers
        signed = (b"POST", str(request.url).encode(), headers["Content-Type"].encode(), body)
        facts = [headers["X-Proof"] == signature(*signed), request.content_length == len(body)]
        text = str([*facts, "Authorization" not in headers])
        return web.json_response({"choices": [{"message": {"content": text}}]})

    app = web.Application(client_max_size=2 * size + 1000)
    app.router.add_post("/v1/chat/completions", check)
    async with WebServer(app, host="127.0.0.1") as server:
        model = Model("deepseek:m", base_url=f"{server.make_url('/v1')}?v=2", auth=Signed())
        reply = await model.complete(ask(Message("user", "x" * size)))
    assert reply.text == "[True, True, True]"


async def test_a_token_or_signature_that_a_server_quotes_is_blanked():
    def quote(seen):
        return Fail(401, f"Bad {seen.headers.get('X-Proof') or seen.headers['Authorization']}")

    async with Server(default=quote) as server:
        with pytest.raises(ModelError, match=r"check auth\): Bad \[key\]$"):
            await server.model(auth=Signed()).complete(ask())
        with pytest.raises(ModelError, match=r"check api_key\): Bad Bearer \[key\]$"):
            await server.model(api_key=lambda: "short-lived").complete(ask())


async def test_a_sign_in_that_fails_or_stalls_is_a_failed_attempt():
    async def down():
        raise OSError("The token service is down.")

    async with Server("From the fallback") as server:
        stalled = server.model(api_key=asyncio.Event().wait, stall_timeout=0.01, max_retries=0)
        model = server.model(api_key=down, max_retries=0, fallbacks=[stalled, server.model()])
        events = []
        assert (await model.complete(ask(), events.append)).text == "From the fallback"
    assert "failed (OSError)" in str(events[0])
    assert "failed (TimeoutError)" in str(events[1])


@pytest.mark.parametrize("key", [None, "", b"secret", "secret\r\nX-Admin: 1"])
async def test_a_key_function_that_gives_no_usable_key_sends_nothing(key):
    async with Server("Hi") as server:
        with pytest.raises(ConfigError, match="key") as caught:
            await server.model(api_key=lambda: key).complete(ask())
    assert "secret" not in str(caught.value)
    assert not server.requests


@pytest.mark.parametrize(
    "options", [{"auth": ("ann", "pw")}, {"auth": Signed(), "api_key": "k"}, {"api_key": 7}]
)
def test_a_wrong_sign_in_is_refused_at_once(options):
    with pytest.raises(ConfigError, match="api_key="):
        Model("gpt-6.2-sol", **options)


@pytest.mark.parametrize("sign_in", [{"auth": Signed()}, {"api_key": lambda: "token"}])
async def test_a_sign_in_stays_with_its_host_and_replaces_the_one_before(sign_in):
    async with Server("Hi") as own, Server("Hi") as other:
        model = own.model(api_key="old-key").replace(**sign_in)
        await model.complete(ask())
        await model.replace(base_url=other.url).complete(ask())
    assert "old-key" not in str(own.requests[0].headers)
    for server, count in ((own, 1), (other, 0)):
        assert sum(h in server.requests[0].headers for h in ("X-Proof", "Authorization")) == count


class LengthPrefixed(Framing):
    held = b""

    def feed(self, chunk):
        self.held, events = self.held + chunk, []
        while self.held and len(self.held) > (size := self.held[0]):
            events.append(self.held[1 : size + 1])
            self.held = self.held[size + 1 :]
        return events


class Framed(OpenAIChat):
    def framing(self, content_type):
        return LengthPrefixed() if content_type == "application/x-frames" else None


@pytest.mark.parametrize("size", [ord("{"), 70])
async def test_a_protocol_may_frame_its_own_events(size):
    choices = [{"delta": {"content": "Hi"}}, {"finish_reason": "stop"}]
    body = b"".join(
        bytes([size]) + json.dumps({"choices": [c]}).encode().ljust(size) for c in choices
    )
    undo = register_protocol("framed", Framed())
    try:
        frames = Verbatim([body[:5], body[5:]], content_type="application/x-frames")
        async with Server(frames, "Plain") as server:
            model = server.model("framed")
            assert [(await model.complete(ask())).text for _ in range(2)] == ["Hi", "Plain"]
    finally:
        undo()


@pytest.mark.parametrize("error", [TypeError("Mine."), ModelError("Mine.")])
@pytest.mark.parametrize("kind", [BlockStart, TextDelta, ArgumentsDelta])
async def test_a_listeners_error_is_not_blamed_on_the_response(error, kind):
    def listen(event):
        if type(event) is kind:
            raise error

    async with Server(["Hi", Call("add", {"a": 1})]) as server:
        with pytest.raises(type(error)) as caught:
            await server.model().complete(ask(), listen)
    assert caught.value is error
