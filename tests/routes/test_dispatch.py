import json
from contextvars import ContextVar
from typing import Annotated

import httpx
import pytest
from fastapi import Body, FastAPI, Form, HTTPException, Query, Request, Response
from fastapi.exceptions import ResponseValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.middleware.httpsredirect import HTTPSRedirectMiddleware
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import RedirectResponse, StreamingResponse
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, field_validator

from tests.support.mcp_serving import served
from treadle import Agent, Image, Principal
from treadle.plugins import Audit
from treadle.routes import expose, principal_of, route_tools

ALICE = Principal("alice", ["tools:*"])


async def call(app, name, arguments=None, *, plugins=(), **options):
    async with Agent(tools=route_tools(app, **options), plugins=plugins) as agent:
        return (await agent.call(name, arguments, principal=ALICE)).calls[0]


def app_with(endpoint, path="/it", method="POST", **facts):
    app = FastAPI()
    app.api_route(path, methods=[method])(expose("it", **facts)(endpoint))
    return app


async def whoami(request: Request):
    principal = principal_of(request)
    return {"id": principal and principal.id, "headers": dict(request.headers)}


async def test_a_call_passes_the_apps_middleware_as_its_principal():
    app, seen = app_with(whoami), []
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["*.example.com"])
    app.add_middleware(HTTPSRedirectMiddleware)
    app.add_middleware(GZipMiddleware, minimum_size=1)

    @app.middleware("http")
    async def watch(request, call_next):
        seen.append(principal_of(request))
        return await call_next(request)

    finished = await call(app, "it", headers=lambda principal: {"X-User": principal.id})
    answer = json.loads(finished.text)
    assert (answer["id"], answer["headers"]["x-user"], seen) == ("alice", "alice", [ALICE])
    assert answer["headers"]["idempotency-key"] == finished.call_id


async def test_a_request_from_the_network_has_no_principal_even_with_the_same_headers():
    app = app_with(whoami)
    headers = json.loads((await call(app, "it")).text)["headers"] | {"treadle.principal": "alice"}
    async with served(app) as url, httpx.AsyncClient() as http:
        response = await http.post(f"{url}/it?treadle.principal=alice", headers=headers)
    assert response.json()["id"] is None


async def test_a_write_that_answers_in_an_unknown_charset_has_still_succeeded():
    app = app_with(lambda: Response(b"Saved.", media_type="text/plain; charset=utf8mb4"))
    finished = await call(app, "it")
    assert (finished.outcome, finished.content[-1].data) == ("ok", b"Saved.")


async def test_a_model_cannot_add_headers_or_cookies():
    finished = await call(app_with(whoami), "it", {"headers": {"cookie": "a=b"}})
    assert finished.outcome == "invalid"


async def test_a_route_neither_sees_nor_sets_its_callers_context_variables():
    user = ContextVar("user", default="nobody")

    async def route():
        before = user.get()
        user.set("inner")
        return before

    user.set("manager")
    assert (await call(app_with(route), "it")).text == '"nobody"'
    assert user.get() == "manager"


def files_app():
    app, inner, reached = FastAPI(), FastAPI(), []
    for path in ("/admin", "/files/", "/files/export", "/files/{name}/secret"):
        app.get(path)(lambda: reached.append("hidden"))
    app.mount("/api", inner)

    @app.get("/files/{name}")
    @expose("show")
    async def show(name: str, request: Request):
        return [name, request.url.query]

    @inner.get("/tree/{rest:path}")
    @expose("tree")
    async def tree(rest: str):
        return rest

    return Agent(tools=route_tools(app)), reached


FILES, REACHED = files_app()


@given(st.text(st.sampled_from("a1./\\?#%2F&= \n{}é"), max_size=8))
@example("../admin")
@example("1?x=y")
@example("1/secret")
@example("export")
@example("")
async def test_a_path_argument_arrives_whole_or_is_refused(name):
    [finished] = (await FILES.call("show", {"name": name}, principal=ALICE)).calls
    assert finished.outcome == "invalid" or json.loads(finished.text) == [name, ""]
    assert not REACHED


@pytest.mark.parametrize(
    ("tool", "value", "outcome"),
    [
        ("show", "1?x=y", "ok"),
        ("show", "a b#%2F..é", "ok"),
        ("show", "..", "invalid"),
        ("tree", "a/b.txt", "ok"),
        ("tree", "a/../../admin", "invalid"),
        ("tree", "/etc", "invalid"),
    ],
)
async def test_only_path_arguments_that_would_lead_elsewhere_are_refused(tool, value, outcome):
    arguments = {"name" if tool == "show" else "rest": value}
    assert (await FILES.call(tool, arguments, principal=ALICE)).calls[0].outcome == outcome


async def test_a_websocket_on_the_same_path_does_not_hide_a_route():
    app = FastAPI()
    app.websocket("/rooms/{id}")(lambda: None)
    app.get("/rooms/{id}")(expose("it")(lambda id: id))
    assert (await call(app, "it", {"id": "a"})).text == '"a"'


class Edit(BaseModel):
    title: str | None = None
    priority: int = 3


@pytest.mark.parametrize("method", ["PATCH", "PUT"])
async def test_a_field_that_was_left_out_is_not_sent(method):
    async def edit(changes: Edit):
        return changes.model_dump(exclude_unset=True)

    finished = await call(app_with(edit, method=method), "it", {"title": None})
    assert json.loads(finished.text) == {"title": None}


async def test_an_approval_rule_sees_the_routes_defaults():
    async def pay(cents: int = 5000): ...

    app = app_with(pay, approval=lambda cents: cents > 100)
    agent = Agent(tools=route_tools(app), store="memory")
    result = await agent.call("it", principal=ALICE, session="s")
    assert result.pending[0].arguments == {"cents": 5000}


async def in_query(cents: int | None = 5000): ...
async def in_list(cents: Annotated[list[int], Query()] = [5000]): ...  # noqa: B006
async def in_form(cents: Annotated[str, Form()] = "5000"): ...


@pytest.mark.parametrize(
    ("pay", "blank", "default"),
    [(in_query, None, 5000), (in_list, [], [5000]), (in_form, "", "5000")],
)
async def test_a_blank_that_the_route_takes_for_its_default_is_judged_as_that(pay, blank, default):
    agent = Agent(tools=route_tools(app_with(pay, approval=lambda cents: cents)), store="memory")
    result = await agent.call("it", {"cents": blank}, principal=ALICE, session="s")
    assert [request.arguments for request in result.pending] == [{"cents": default}]


async def test_a_nested_field_cannot_pass_an_approval_rule_under_its_python_name():
    class Payment(BaseModel):
        model_config = ConfigDict(populate_by_name=True)
        total_cents: int = Field(1, alias="totalCents")

    async def pay(payment: Annotated[Payment, Body(embed=True)]):
        return payment.total_cents

    app = app_with(pay, approval=lambda payment: payment["totalCents"] > 100)
    assert (await call(app, "it", {"payment": {"totalCents": 5}})).text == "5"
    assert (await call(app, "it", {"payment": {"total_cents": 5000}})).outcome == "invalid"


async def test_an_approver_is_shown_no_default_at_any_depth_of_a_patch():
    app = app_with(two_bodies, method="PATCH", approval=True)
    session = Agent(tools=route_tools(app)).session(principal=ALICE)
    arguments = {"edit": {"title": "a"}, "why": "b"}
    assert (await session.call("it", arguments)).pending[0].arguments == arguments


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    kind: str


async def queries(tag: Annotated[list[str], Query()], on: bool, q: str | None = None):
    return {"tag": tag, "on": on, "q": q}


async def query_model(edit: Annotated[Edit, Query()]):
    return edit


async def list_body(numbers: list[int]):
    return {"body": numbers}


async def two_bodies(edit: Edit, why: Annotated[str, Body()]):
    return {"edit": edit, "why": why}


async def optional_body(edit: Edit | None = None):
    return {"body": edit}


async def open_body(data: Open):
    return data


async def form(name: Annotated[str, Form()]):
    return {"name": name}


@pytest.mark.parametrize(
    ("endpoint", "arguments"),
    [
        (queries, {"tag": ["a&b=c", "é"], "on": False, "q": None}),
        (query_model, {"title": "a+b", "priority": 1}),
        (list_body, {"body": [1, 2]}),
        (two_bodies, {"edit": {"title": "a", "priority": 1}, "why": "b"}),
        (optional_body, {"body": None}),
        (open_body, {"kind": "a", "more": [1]}),
        (form, {"name": "a&b=c"}),
    ],
)
async def test_each_kind_of_input_arrives_as_it_was_given(endpoint, arguments):
    assert json.loads((await call(app_with(endpoint), "it", arguments)).text) == arguments


@pytest.mark.parametrize(
    ("status", "outcome", "text"),
    [
        (403, "denied", "403 Forbidden: Not yours."),
        (404, "error", "404 Not Found: Not yours."),
        (429, "rate_limited", "429 Too Many Requests: Not yours."),
    ],
)
async def test_a_4xx_tells_the_model_why(status, outcome, text):
    async def route():
        raise HTTPException(status, "Not yours.")

    finished = await call(app_with(route), "it")
    assert (finished.outcome, finished.text) == (outcome, text)


async def test_a_408_may_have_come_after_the_commit():
    async def route():
        raise HTTPException(408)

    assert (await call(app_with(route), "it")).outcome == "unknown"


async def test_a_422_names_the_field_and_does_not_echo_its_value():
    class Payment(BaseModel):
        iban: str

        @field_validator("iban")
        @classmethod
        def check(cls, _):
            raise ValueError("bad checksum")

    async def pay(payment: Payment): ...

    audit = []
    app = app_with(pay, redact=["iban"])
    finished = await call(app, "it", {"iban": "DE001234"}, plugins=[Audit(audit.append)])
    assert finished.outcome == "invalid"
    assert finished.text.endswith("iban: Value error, bad checksum")
    assert audit[0].arguments == {"iban": "[redacted]"}
    assert "DE001234" not in repr(audit)


@pytest.mark.parametrize("error", [RuntimeError("db-secret"), HTTPException(503, "db-secret")])
async def test_a_5xx_leaks_nothing_even_in_debug_mode(error):
    async def route():
        raise error

    app = app_with(route)
    app.debug = True
    finished = await call(app, "it")
    assert "answered 50" in finished.text
    assert "db-secret" not in finished.text


@pytest.mark.parametrize("respond", [lambda: 1 / 0, lambda: RedirectResponse("/receipt")])
async def test_a_write_that_ends_in_a_5xx_or_a_redirect_is_not_repeated_unasked(respond):
    paid = []

    async def pay():
        paid.append(1)
        return respond()

    session = Agent(tools=route_tools(app_with(pay))).session(principal=ALICE)
    assert (await session.call("it")).calls[0].outcome == "unknown"
    assert ((await session.call("it")).status, paid) == ("waiting", [1])


async def test_declared_fields_of_a_result_are_hidden():
    async def route():
        return {"people": [{"name": "a", "email": "a@example.com"}]}

    finished = await call(app_with(route, redact_result=["email"]), "it")
    assert json.loads(finished.text) == {"people": [{"name": "a", "email": "[redacted]"}]}


async def endless(chunk):
    for _ in range(1000):
        yield chunk


@pytest.mark.parametrize(
    ("respond", "outcome", "words"),
    [
        (lambda: Response(status_code=204), "ok", "204 No Content"),
        (lambda: Response(b"\xe9", media_type="text/plain; charset=latin-1"), "ok", "é"),
        (lambda: RedirectResponse("/elsewhere"), "error", "not followed"),
        (
            lambda: StreamingResponse(endless("a"), media_type="text/event-stream"),
            "error",
            "stream",
        ),
        (lambda: StreamingResponse(endless(b"a" * 10**6)), "error", "over 20,000,000 bytes"),
    ],
)
async def test_other_responses_are_told_truthfully(respond, outcome, words):
    finished = await call(app_with(respond, method="GET"), "it")
    assert finished.outcome == outcome
    assert words in finished.text


async def test_an_image_reaches_the_model_as_an_image():
    finished = await call(app_with(lambda: Response(b"GIF89a", media_type="image/gif")), "it")
    assert finished.content == (Image(b"GIF89a", "image/gif"),)


async def test_a_bound_method_is_exposed_under_its_own_name():
    class Till:
        def __init__(self, cents):
            self.cents = cents

        async def total(self, tip: int) -> int:
            return self.cents + tip

    app = FastAPI()
    for name, cents in (("front", 10), ("back", 20)):
        app.add_api_route(f"/{name}", expose(name)(Till(cents).total))
    assert [(await call(app, it, {"tip": 1})).text for it in ("front", "back")] == ["11", "21"]


async def test_a_body_that_repeats_the_paths_argument_gets_the_same_value():
    class Shelf(BaseModel):
        code: str
        size: int

    def replace(code: str, shelf: Shelf):
        return [code, shelf.code]

    finished = await call(app_with(replace, "/it/{code}", "PUT"), "it", {"code": "B", "size": 1})
    assert finished.text == '["B","B"]'


@pytest.mark.parametrize("status", [200, 400, 500])
@pytest.mark.parametrize("caught", [Exception, ResponseValidationError])
async def test_a_handler_cannot_hide_that_a_write_broke(caught, status):
    def pay() -> int:
        return "paid"

    app = app_with(pay)
    app.add_exception_handler(caught, lambda *_: Response("Sorry.", status))
    assert (await call(app, "it")).outcome == "unknown"
