from collections.abc import AsyncIterator
from typing import Annotated

import pytest
from fastapi import APIRouter, Cookie, Depends, FastAPI, Header, Query, UploadFile, WebSocket
from fastapi.responses import FileResponse, StreamingResponse
from fastapi.security import APIKeyCookie, APIKeyQuery, OAuth2PasswordBearer
from pydantic import BaseModel, Field

from tests.support.server import PROTOCOLS, Call, Server
from treadle import Agent, ConfigError, Principal
from treadle.models.schemas import wire_name
from treadle.routes import expose, route_tools

ALICE = Principal("alice", ["tools:*"])


class Author(BaseModel):
    name: str


class Note(BaseModel):
    title: str = Field(description="One line.")
    author: Author | None = None
    stars: int = Field(3, ge=1)


def paging(limit: int = 10):
    return limit


def notes_app():
    app, router = FastAPI(), APIRouter(prefix="/books/{book}", dependencies=[Depends(paging)])

    @router.post("/notes")
    @expose("notes.add")
    async def add(book: int, note: Note, agent: Annotated[str, Header()] = "") -> Note:
        """Add a note."""
        return note

    @expose(description="All of them.")
    @router.get("/notes", include_in_schema=False)
    async def listing(book: int) -> list[Note]:
        return []

    @router.delete("/notes")
    async def wipe(book: int): ...

    app.include_router(router, prefix="/v1")
    return app


def test_only_exposed_routes_are_tools_and_only_gets_are_read_only():
    tools = route_tools(notes_app())
    assert [(it.name, it.description, it.read_only) for it in tools] == [
        ("notes.add", "Add a note.", False),
        ("listing", "All of them.", True),
    ]
    assert [it.name for it in route_tools(notes_app(), ["listing"])] == ["listing"]


def test_path_query_and_body_are_one_input_without_headers():
    [add] = route_tools(notes_app(), ["notes.add"])
    schema = add.spec.parameters
    assert set(schema["properties"]) == {"book", "limit", "title", "author", "stars"}
    assert schema["required"] == ["book", "title"]
    assert schema["properties"]["title"] == {"type": "string", "description": "One line."}
    assert schema["properties"]["stars"] == {"type": "integer", "minimum": 1, "default": 3}
    assert list(schema["$defs"]) == ["Author"]
    assert list(add.output_schema["properties"]) == ["title", "author", "stars"]


def test_a_redacted_field_of_the_result_is_described_as_text():
    app = FastAPI()

    @app.get("/note")
    @expose(redact_result=["stars"])
    async def note() -> Note: ...

    assert route_tools(app)[0].output_schema["properties"]["stars"] == {"type": "string"}


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_dotted_name_is_safe_on_the_wire_and_whole_in_the_log(protocol):
    call = Call(wire_name("notes.add"), {"book": 1, "title": "Hi"})
    async with (
        Server(call, "Done.") as server,
        Agent(server.model(protocol), tools=route_tools(notes_app())) as agent,
    ):
        [finished] = (await agent.run("Go", principal=ALICE)).calls
    assert (finished.name, finished.outcome, server.refused) == ("notes.add", "ok", [])


def test_every_route_that_cannot_be_a_tool_is_named_with_its_reason():
    app = FastAPI()

    async def upload(file: UploadFile): ...
    async def stream() -> StreamingResponse: ...
    async def download() -> FileResponse | None: ...
    async def clash(title: str, note: Note): ...
    async def header(x_tenant: Annotated[str, Header()]): ...
    async def cookie(sid: Annotated[str, Cookie()]): ...
    async def hidden(key: Annotated[str, Query(include_in_schema=False)]): ...
    async def methods(): ...
    async def twice(): ...
    async def typo(cents: int): ...
    async def socket(websocket: WebSocket): ...
    async def lines() -> AsyncIterator[int]:
        yield 1

    for endpoint in (upload, stream, lines, clash, header, cookie, hidden, twice):
        app.post(f"/{endpoint.__name__}")(expose()(endpoint))
    app.get("/download", response_model=None)(expose()(download))
    app.post("/again")(twice)
    app.post("/typo")(expose(approval=lambda cent: cent > 1)(typo))
    app.api_route("/methods", methods=["GET", "POST"])(expose()(methods))
    app.websocket("/socket")(expose()(socket))
    with pytest.raises(ConfigError) as caught:
        route_tools(app)
    reasons = {line.split()[0]: line for line in str(caught.value).splitlines()[1:]}
    expected = {
        "upload": "(POST /upload): it takes an upload",
        "stream": "streams",
        "lines": "streams",
        "download": "streams",
        "clash": "'title' names both a query parameter and a body one",
        "header": "requires the header 'x-tenant'",
        "cookie": "requires the cookie 'sid'",
        "hidden": "requires 'key'",
        "twice": "POST /twice and POST /again",
        "typo": "Did you mean 'cents'?",
        "methods": "several methods",
        "socket": "not a FastAPI path operation",
    }
    assert reasons.keys() == expected.keys()
    for name, words in expected.items():
        assert words in reasons[name]
    assert route_tools(app, ["header"], headers={"X-Tenant": "a"})


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        (OAuth2PasswordBearer("/token"), "header 'Authorization'.*auto_error=False"),
        (APIKeyCookie(name="sid"), "cookie 'sid'.*auto_error=False"),
        (APIKeyQuery(name="key"), "requires 'key'.*auto_error=False"),
    ],
)
def test_a_sign_in_that_would_turn_every_call_away_is_refused_unless_overridden(scheme, words):
    app, router = FastAPI(), APIRouter()
    router.get("/me")(expose("me")(lambda: 1))
    app.include_router(router, dependencies=[Depends(scheme)])
    with pytest.raises(ConfigError, match=words):
        route_tools(app)
    app.dependency_overrides[scheme] = lambda: "token"
    assert route_tools(app)


def test_slips_in_the_set_up_name_their_remedy():
    with pytest.raises(ConfigError, match=r"(?s)Did you mean 'notes.add'.*'wipe'"):
        route_tools(notes_app(), ["note.add", "wipe"])
    with pytest.raises(ConfigError, match="exposes no route"):
        route_tools(FastAPI())
    with pytest.raises(ConfigError, match=r"Write @expose\(\)"):
        expose(paging)


def test_bind_reports_every_mistake_in_the_scopes_at_once():
    scopes = ["tool:notes.gone", "tools:refunds.*", "notes", "tools:notes.*"]
    agent = Agent(tools=route_tools(notes_app()), scopes=scopes)
    with pytest.raises(ConfigError) as caught:
        agent.bind(Principal("alice", ["tool:"]))
    for words in (
        "'tool:notes.gone'",
        "'tools:refunds.*'",
        "'notes' is",
        "'tool:' is",
        "'listing'",
    ):
        assert words in str(caught.value)


async def test_a_users_narrower_scopes_only_hide_tools():
    agent = Agent(tools=route_tools(notes_app()), scopes=["tools:notes.*", "tool:listing"])
    bound = agent.bind(Principal("alice", ["tools:read", "tool:elsewhere"]))
    assert [tool.name for tool in await bound.available_tools()] == ["listing"]


async def test_a_run_with_no_principal_is_refused():
    agent = Agent("echo-model", tools=route_tools(notes_app()))
    with pytest.raises(ConfigError, match="principal"):
        await agent.run("Go")
    [finished] = (await agent.call("listing", {"book": 1})).calls
    assert finished.outcome == "denied"
