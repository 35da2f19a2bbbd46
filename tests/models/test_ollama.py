"""Ollama cuts a long request without a word, so its window is asked for."""

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.models.conversations import ask, chat_stream
from treadle import Message, Model
from treadle.errors import ContextOverflow


def ollama(paths, pulled):
    """Answers as Ollama 0.24 does. A model is listed only once it has been loaded."""

    async def handle(request):
        paths.append(request.path)
        if request.path == "/api/generate":
            return web.json_response({}, status=200 if pulled else 404)
        if request.path == "/api/ps":
            windows = {"small:8b": 9000, "small:latest": 2048}
            loaded = [{"name": name, "context_length": size} for name, size in windows.items()]
            return web.json_response({"models": loaded if "/api/generate" in paths else []})
        if request.path == "/api/chat":  # Here, a word is a token.
            trial = await request.json()
            words = sum(len((each["content"] or "").split()) for each in trial["messages"])
            if words > 2048 and trial["truncate"] is False:
                problem = {"error": "the input length exceeds the context length"}
                return web.json_response(problem, status=400)
            return web.json_response({})
        return web.Response(text=chat_stream({"content": "Hi"}))

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handle)
    return TestServer(app)


async def test_the_window_is_asked_for_once_and_a_request_just_past_it_is_not_sent():
    paths = []
    async with ollama(paths, pulled=True) as server:
        model = Model("ollama:Small", base_url=str(server.make_url("/v1")))
        with pytest.raises(ContextOverflow, match="OLLAMA_CONTEXT_LENGTH"):
            await model.complete(ask(Message("user", "a " * 2049)))
        assert (await model.complete(ask())).text == "Hi"
        assert (await model.complete(ask(Message("user", "considerable " * 2000)))).text == "Hi"
    assert model.context_window == 2048
    assert paths == [*("/api/generate", "/api/ps"), *("/api/chat", "/v1/chat/completions") * 2]


async def test_the_window_is_asked_for_again_while_the_model_is_missing():
    paths = []
    async with ollama(paths, pulled=False) as server:
        model = Model("ollama:small", base_url=str(server.make_url("/v1")))
        await model.complete(ask())
        await model.complete(ask())
    assert paths == ["/api/generate", "/v1/chat/completions"] * 2
