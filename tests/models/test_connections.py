"""Pools, proxies and certificates."""

import asyncio
import gc
import json
import ssl
import subprocess
import sys
import weakref

import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from msgspec.structs import replace
from yarl import URL

from tests.models.conversations import ask
from tests.support.server import Answer, Server
from treadle.errors import ConfigError, ModelError
from treadle.models import Model
from treadle.models.http.pool import current_pool


async def test_models_share_a_connection_until_the_last_of_them_closes():
    async with Server(default="Hi") as server:
        first, second = server.model(), server.model("anthropic")
        await first.complete(ask())
        await second.complete(ask())
        await first.aclose()
        await second.complete(ask())
        assert len(server.connections) == 1
        await second.aclose()
        await first.complete(ask())
        assert len(server.connections) == 2


async def test_closing_does_not_break_a_request_in_flight():
    begun = asyncio.Event()
    async with Server(Answer("Slow reply", piece=2, delay=0.01)) as server:
        model = server.model(max_retries=0)
        task = asyncio.create_task(model.complete(ask(), lambda event: begun.set()))
        await begun.wait()
        await model.aclose()
        assert (await task).text == "Slow reply"


async def test_more_than_a_hundred_requests_can_be_in_flight():
    everyone = asyncio.Barrier(120)

    async def together(seen):
        await everyone.wait()
        return "Hi"

    async with Server(default=together) as server:
        model = server.model()
        replies = await asyncio.gather(*(model.complete(ask()) for _ in range(120)))
    assert {reply.text for reply in replies} == {"Hi"}


SCRIPT = """
import asyncio, sys, threading
from treadle.models import Model, Request
from treadle.types import Message
model = Model("m", base_url=sys.argv[1])
async def go():
    print((await model.complete(Request(messages=[Message("user", "Hi")]))).text)
asyncio.run(go())
asyncio.run(go())
loop = asyncio.new_event_loop()
threading.Thread(target=loop.run_forever, daemon=True).start()
asyncio.run_coroutine_threadsafe(go(), loop).result()
asyncio.new_event_loop().run_until_complete(go())
closed = asyncio.new_event_loop()
closed.run_until_complete(go())
closed.close()
"""


def test_a_script_that_never_closes_anything_exits_in_silence():
    with Server(default="Hi") as server:
        done = subprocess.run([sys.executable, "-c", SCRIPT, server.url], capture_output=True)
    assert (done.stdout.split(), done.stderr, done.returncode) == ([b"Hi"] * 5, b"", 0)


def test_building_a_model_loads_nothing_heavy():
    heavy = ["aiohttp", "genai_prices", "treadle.models.protocols.anthropic"]
    code = "import sys, treadle; treadle.Model('claude-opus-5-6')"
    code += f"; print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


async def test_proxy_variables_apply_except_to_loopback_and_no_proxy(monkeypatch):
    async with Server("By proxy") as proxy, Server("Direct") as server:
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
        monkeypatch.setenv("NO_PROXY", "inside.invalid")
        remote = Model("m", base_url="http://models.invalid/v1", max_retries=0)
        assert current_pool().proxy_for(URL("http://a.inside.invalid")) is None
        assert current_pool().proxy_for(URL("http://models.invalid"))
        assert (await remote.complete(ask())).text == "By proxy"
        assert (await server.model().complete(ask())).text == "Direct"
    assert proxy.requests[0].headers["Host"] == "models.invalid"


async def test_a_private_authority_is_trusted_only_when_given(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(pem := tmp_path / "ca.pem")
    async with Server(default="Hi", ssl=context) as server:
        with pytest.raises(ModelError, match="SSL_CERT_FILE") as caught:
            await server.model().complete(ask())
        assert not caught.value.retryable
        with pytest.raises(ConfigError, match=r"missing\.pem"):
            await server.model(ca_file=tmp_path / "missing.pem").complete(ask())
        assert (await server.model(ca_file=pem).complete(ask())).text == "Hi"
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert (await server.model().complete(ask())).text == "Hi"


@pytest.mark.parametrize("coding", [None, web.ContentCoding.gzip])
async def test_a_reply_that_outruns_its_reader_arrives_whole(coding):
    """It is more than aiohttp buffers, so the connection is paused and resumed."""
    pieces = [f"{number:>999}," for number in range(4000)]

    async def respond(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if coding:
            response.enable_compression(coding)
        await response.prepare(request)
        events = (json.dumps({"choices": [{"delta": {"content": it}}]}) for it in pieces)
        await response.write("".join(f"data: {it}\n\n" for it in (*events, "[DONE]")).encode())
        return response

    async with RawTestServer(respond) as server:
        model = Model("m", base_url=str(server.make_url("/")), stall_timeout=20, max_retries=0)
        for _ in range(2):
            assert (await model.complete(ask())).text == "".join(pieces)


async def test_a_request_is_freed_without_the_garbage_collector():
    class Memo(dict):
        pass

    async with Server(default="Hi") as server:
        request = replace(ask(), memo=Memo())
        memo = weakref.ref(request.memo)
        gc.disable()
        try:
            await server.model().complete(request)
            del request
            assert memo() is None
        finally:
            gc.enable()
