import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from treadle import Agent, ConfigError, ScriptedModel, ToolCall
from treadle.plugins import WebSearch, search_actions
from treadle.types import Source

KEY = "k3y-for-the-test"
URL = "https://birds.example/ravens"
HIT = {"url": URL, "title": "Ravens & crows", "snippet": "They're 聪明.", "published": "2026-05-01"}
REPLIES = {
    "brave": {
        "type": "search",
        "web": {
            "results": [
                {
                    "title": "Ravens &amp; crows",
                    "url": URL,
                    "description": "They&#x27;re <strong>聪明</strong>.",
                    "age": "2026-05-01",
                }
            ]
        },
    },
    "bocha": {
        "code": 200,
        "msg": None,
        "data": {
            "webPages": {
                "value": [
                    {
                        "name": "Ravens & crows",
                        "url": URL,
                        "snippet": "They…",
                        "summary": "They're\n聪明.",
                        "datePublished": "2026-05-01",
                    }
                ]
            }
        },
    },
}


@pytest.fixture
async def service():
    """Answers with each of `.script`, and then as the service whose path was asked for."""

    async def handle(request):
        server.seen.append((request, await request.text()))
        if server.script:
            step = server.script.pop(0)
            return await step() if callable(step) else step
        paths = {("GET", "/v1/web/search"): "brave", ("POST", "/v1/web-search"): "bocha"}
        return web.json_response(REPLIES[paths[request.method, request.path]])

    async with RawTestServer(handle, host="127.0.0.1") as server:
        server.seen, server.script = [], []
        server.options = {"api_key": f" {KEY}\r\n", "base_url": str(server.make_url("/v1/"))}
        yield server


async def search(plugin, **arguments):
    model = ScriptedModel(ToolCall("a", "web_search", {"query": "ravens"} | arguments), "Done.")
    async with Agent(model, plugins=[plugin]) as agent:
        return await agent.run("Look it up.")


def error(status, body, **headers):
    return web.json_response(body, status=status, headers=headers)


@pytest.mark.parametrize("backend", ["brave", " Bocha"])
async def test_both_services_give_one_shape_and_sources(service, backend):
    result = await search(WebSearch(backend, **service.options))
    assert json.loads(result.calls[0].text) == [HIT]
    assert result.sources == [Source(URL, "Ravens & crows")]


async def test_the_request_to_brave(service):
    await search(
        WebSearch("brave", **service.options), query="a&count=9 #乌鸦+%20", freshness="week"
    )
    [(request, _)] = service.seen
    assert request.headers["X-Subscription-Token"] == KEY
    assert request.headers["Accept"] == "application/json"
    wanted = {"q": "a&count=9 #乌鸦+%20", "count": "5", "text_decorations": "false"}
    assert dict(request.query) == wanted | {"freshness": "pw"}


async def test_the_request_to_bocha(service):
    await search(WebSearch("bocha", **service.options), count=7, freshness="month")
    [(request, body)] = service.seen
    assert request.headers["Authorization"] == f"Bearer {KEY}"
    wanted = {"query": "ravens", "count": 7, "freshness": "oneMonth", "summary": True}
    assert json.loads(body) == wanted


@pytest.mark.parametrize(
    ("backend", "body"), [("brave", {"type": "search"}), ("bocha", {"code": 200, "data": {}})]
)
async def test_no_results(service, backend, body):
    service.script.append(web.json_response(body))
    [call] = (await search(WebSearch(backend, **service.options))).calls
    assert (call.outcome, call.text) == ("ok", "No results. Try other words.")


BAD_TOKEN = {"error": {"code": "SUBSCRIPTION_TOKEN_INVALID", "detail": f"{KEY} is invalid."}}
MONTH_SPENT = {
    "X-RateLimit-Limit": "1, 2000",
    "X-RateLimit-Remaining": "1, 0",
    "X-RateLimit-Reset": "1, 86400",
}


@pytest.mark.parametrize(
    ("backend", "reply", "told"),
    [
        ("brave", lambda: error(422, BAD_TOKEN), "HTTP 422, [key] is invalid."),
        ("brave", lambda: error(429, {}, **{"Retry-After": "600"}), "HTTP 429"),
        ("brave", lambda: error(429, {"detail": "Used up."}, **MONTH_SPENT), "HTTP 429, Used up."),
        ("bocha", lambda: error(200, {"code": "403", "msg": "No balance."}), "No balance."),
        ("bocha", lambda: error(401, {"code": "401", "message": "Bad key."}), "HTTP 401, Bad key."),
        ("brave", lambda: web.Response(text="<html>Log in</html>"), "not a list of search results"),
        ("brave", lambda: error(200, {"web": {"results": [7]}}), "not a list of search results"),
        ("bocha", lambda: error(200, []), "not a list of search results"),
        ("brave", lambda: web.Response(body=b" " * 6_000_000), "over 5,000,000 bytes"),
        ("brave", lambda: error(307, {}, Location="/v1/web/search"), "a key never follows"),
    ],
)
async def test_a_failure_is_told_to_the_model_without_the_key(
    service, caplog, backend, reply, told
):
    service.script.append(reply())
    result = await search(WebSearch(backend, **service.options))
    assert result.calls[0].is_error
    assert told in result.calls[0].text
    assert KEY not in repr(result.calls) + caplog.text
    assert len(service.seen) == 1


@pytest.mark.parametrize(("failures", "outcome"), [(2, "ok"), (3, "error")])
async def test_a_rate_limit_is_retried_twice(service, failures, outcome):
    service.script += [error(429, {}, **{"Retry-After": "0"}) for _ in range(failures)]
    result = await search(WebSearch("brave", **service.options))
    assert (result.calls[0].outcome, len(service.seen)) == (outcome, 3)


async def test_a_service_that_hangs(service):
    released = asyncio.Event()

    async def hang():
        await released.wait()
        return web.Response()

    service.script.append(hang)
    answer = await search_actions("bocha", timeout=0.05, **service.options)({"query": "ravens"})
    released.set()
    assert answer == {"error": "Bocha failed: no answer in 0.05 s"}


async def test_a_callback_reaches_the_server_half_over_json(service):
    actions = search_actions("brave", **service.options)

    async def across_the_wire(request):
        return json.dumps(await actions(b"\xef\xbb\xbf" + json.dumps(request).encode() + b"\r\n"))

    result = await search(WebSearch(callback=across_the_wire, count=3))
    assert result.sources == [Source(URL, "Ravens & crows")]
    assert service.seen[0][0].query["count"] == "3"


@pytest.mark.parametrize(
    "request_",
    [
        None,
        b"\xff",
        "[" * 5000,
        " " * 20_000,
        {},
        {"query": " "},
        {"query": "x" * 401},
        {"query": "a " * 51},
        {"query": "a", "count": 21},
        {"query": "a", "freshness": "pd"},
        {"query": "a", "api_key": "theirs"},
    ],
    ids=lambda request: repr(request)[:30],
)
async def test_the_server_half_refuses_a_bad_request(service, request_):
    answer = await search_actions("brave", **service.options)(request_)
    assert answer["error"].startswith("The search request is not valid")
    assert not service.seen


async def test_what_a_callback_returns_is_checked():
    urls = ["javascript:alert(1)", URL, URL, f"{URL}\n/2", f"{URL}/3", f"{URL}/4"]
    hits = [{"url": url, "title": None, "snippet": "x" * 5000} for url in urls]
    result = await search(WebSearch(callback=lambda _: hits), count=2)
    assert [source.url for source in result.sources] == [URL, f"{URL}/3"]
    assert len(result.calls[0].text) < 2500
    for answer, told in [(7, "cannot be read"), ({}, "neither"), ({"error": "Closed."}, "Closed.")]:
        [call] = (await search(WebSearch(callback=lambda _, answer=answer: answer))).calls
        assert call.is_error
        assert told in call.text


async def test_the_model_is_told_of_a_bad_query():
    asked = []
    [call] = (await search(WebSearch(callback=asked.append), query="a " * 60)).calls
    assert (call.text, asked) == ("A query has 1 to 50 words.", [])


def test_a_key_from_the_environment_selects_its_service_and_stays_with_it(monkeypatch):
    with pytest.raises(ConfigError, match="Set BRAVE_API_KEY or BOCHA_API_KEY"):
        WebSearch()
    monkeypatch.setenv("BOCHA_API_KEY", KEY)
    WebSearch()
    with pytest.raises(ConfigError, match=r"BOCHA_API_KEY is not sent to 127\.0\.0\.1"):
        WebSearch("bocha", base_url="http://127.0.0.1/v1")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"backend": "brav"}, "Did you mean 'brave'"),
        ({"backend": KEY}, "Unknown search backend"),
        ({"backend": "brave"}, "set BRAVE_API_KEY"),
        ({"api_key": KEY}, "Say whose"),
        ({"backend": "brave", "api_key": f"{KEY}\nX: y"}, "stray character"),
        ({"backend": "brave", "api_key": KEY, "base_url": "search"}, "an address like"),
        ({"backend": "brave", "callback": print}, "in place of a backend"),
        ({"callback": print, "count": 0}, "1 to 20"),
    ],
)
def test_bad_settings_are_named(options, problem):
    with pytest.raises(ConfigError, match=problem) as raised:
        WebSearch(**options)
    assert KEY not in str(raised.value)
