"""One app with the usual parts together, set up as the manual says."""

import json
from typing import Annotated

import pytest
from fastapi import APIRouter, Cookie, Depends, FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import OAuth2PasswordBearer
from pydantic import BaseModel, Field

from treadle import Agent, Principal
from treadle.routes import expose, principal_of, route_tools

ALICE = Principal("alice", ["tools:*"])
Token = Annotated[str | None, Depends(OAuth2PasswordBearer("/token", auto_error=False))]


def current_user(request: Request, token: Token, sid: Annotated[str | None, Cookie()] = None):
    if principal := principal_of(request):
        return principal.id
    raise HTTPException(401)


User = Annotated[str, Depends(current_user)]


class Filters(BaseModel):
    page_size: int = Field(10, alias="pageSize")
    tags: list[str] = []


class Public(BaseModel):
    owner: str
    filters: Filters


class SoldOut(Exception): ...


def ordinary_app():
    app, billing = FastAPI(), FastAPI()
    app.root_path = "/api"
    shops, orders = APIRouter(prefix="/shops/{shop}"), APIRouter(prefix="/orders")

    @orders.get("/", response_model=Public)
    @expose("orders.list")
    def listing(shop: int, filters: Annotated[Filters, Query()], user: User):
        return {"owner": user, "filters": filters, "password": "hunter2"}

    @orders.delete("/{id}", status_code=204)
    @expose("orders.cancel")
    def cancel(id: int, user: User):
        if id == 2:
            raise SoldOut
        if id == 3:
            raise RuntimeError("db-secret")
        if id == 4:
            raise RequestValidationError([])

    @billing.get("/total")
    @expose("billing.total")
    def total(request: Request, user: User):
        return [user, request.path_params["tenant"]]

    shops.include_router(orders)
    app.include_router(shops, prefix="/v1")
    app.mount("/tenants/{tenant}", billing)
    app.exception_handler(SoldOut)(lambda *_: JSONResponse({"code": "sold_out"}, 409))
    app.exception_handler(RequestValidationError)(lambda *_: PlainTextResponse("Bad id", 400))
    app.exception_handler(Exception)(lambda _, error: PlainTextResponse(str(error), 500))
    return app


AGENT = Agent(tools=route_tools(ordinary_app()))


async def call(name, **arguments):
    return (await AGENT.call(name, arguments, principal=ALICE)).calls[0]


async def test_nested_routers_aliases_and_the_response_model_hold():
    filters = {"pageSize": 3, "tags": ["a", "b,c"]}
    finished = await call("orders.list", shop=1, **filters)
    assert json.loads(finished.text) == {"owner": "alice", "filters": filters}


async def test_a_mounted_app_gets_the_user_and_its_mounts_parameter():
    assert json.loads((await call("billing.total", tenant="a?b")).text) == ["alice", "a?b"]
    assert (await call("billing.total", tenant="a/total")).outcome == "invalid"


@pytest.mark.parametrize(
    ("id", "outcome", "words"),
    [
        (1, "ok", "204 No Content"),
        (2, "error", '409 Conflict: {"code":"sold_out"}'),
        (3, "unknown", "the app answered 500 Internal Server Error"),
        (4, "error", "400 Bad Request: Bad id"),
    ],
)
async def test_the_apps_exception_handlers_are_heard_except_on_a_5xx(id, outcome, words):
    finished = await call("orders.cancel", shop="1", id=id)
    assert finished.outcome == outcome
    assert words in finished.text and "db-secret" not in finished.text
