"""The ASGI app: its settings and its routes."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from inspect import signature
from mimetypes import MimeTypes
from pathlib import Path
from typing import Any

from msgspec import NODEFAULT, defstruct, structs
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.agent import Agent
from treadle.errors import ConfigError, StoreError, TreadleError
from treadle.types import Principal
from treadle.web import ag_ui, api, deciding, vercel
from treadle.web.access import Authenticate, CanApprove, CanInspect, Site, Visit
from treadle.web.controller import Action, ChatController
from treadle.web.guard import LOOPBACK, Guard, json_response, on_error, problem
from treadle.web.snapshot import Show

Handler = Callable[..., Awaitable[Any]]
_API: list[tuple[str, str, Handler]] = [
    ("GET", "/about", api.about),
    ("GET", "/approvals", deciding.list_approvals),
    ("GET", "/desk", deciding.list_entries),
    ("GET", "/marks", api.list_marks),
    ("GET", "/sessions", api.list_sessions),
    ("POST", "/sessions", api.send_message),
    ("POST", "/sessions/{chat}", api.label),
    ("DELETE", "/sessions/{chat}", api.delete),
    ("POST", "/sessions/{chat}/versions", api.add_version),
    ("GET", "/sessions/{chat}/events", api.stream_events),
    ("GET", "/sessions/{chat}/messages", api.list_messages),
    ("POST", "/sessions/{chat}/messages", api.send_message),
    ("POST", "/sessions/{chat}/stop", api.stop),
    ("POST", "/sessions/{chat}/resume", api.resume),
    ("POST", "/sessions/{chat}/fork", api.fork),
    ("POST", "/sessions/{session}/approvals/{id}", deciding.decide),
    ("POST", "/sessions/{session}/outcomes/{id}", deciding.resolve),
    ("POST", "/sessions/{chat}/claims/{id}", api.claim),
    ("POST", "/sessions/{chat}/answers/{id}", api.answer),
    ("POST", "/sessions/{chat}/actions/{name}", api.act),
    ("GET", "/sessions/{chat}/attachments/{id}", api.download),
    ("GET", "/sessions/{chat}/steps", api.list_steps),
    ("GET", "/sessions/{chat}/steps/{step}", api.show_request),
    ("POST", "/ag-ui", ag_ui.run),
    ("POST", "/vercel", vercel.run),
    ("GET", "/vercel/{thread:path}/stream", vercel.reattach),
    ("POST", "/threads/{thread:path}/stop", api.stop_thread),
]
_STATIC = Path(__file__).parent / "static"
_TYPES = MimeTypes()
"""Python's own table, since the system's may call scripts plain text, as on Windows."""
_READY_SECONDS = 3


def create_app(
    agent: Agent[Any],
    *,
    authenticate: Authenticate | None = None,
    anonymous: bool = False,
    can_approve: CanApprove | None = None,
    can_inspect: CanInspect | None = None,
    hosts: Collection[str] = LOOPBACK,
    origins: Collection[str] = (),
    show: Show | None = None,
    actions: Mapping[str, Action] | None = None,
    title: str | None = None,
    suggestions: Collection[str] = (),
    max_body: int = 25_000_000,
    max_rate: int = 600,
) -> Starlette:
    """The chat page and its API. It keeps the agent waking, and leaves closing it to its owner.

    Args:
        authenticate: Gives a request's `Principal`, or `None` for a 401.
        anonymous: In its place: all visitors are one user, who may use every tool.
        can_approve: Whether a user may decide, answer or settle a request. By default nobody may.
        can_inspect: Whether a user may see exact requests, and the texts of errors.
        hosts: The names that it is served under. `*` is a wildcard.
        origins: Other origins whose pages may call it.
        show: Changes or hides each message before a client sees it.
        actions: The app's own actions, by name.
        title: What the page calls the agent.
        suggestions: First messages that an empty chat offers.
        max_body: The largest request, in bytes.
        max_rate: The most POST requests of one user in a minute. Stopping is never refused.
    """
    if (authenticate is None) != anonymous:
        raise ConfigError(
            "Pass either authenticate=, a function from a request to a Principal or None, or "
            "anonymous=True, to let every visitor use all tools and read all web sessions."
        )
    for name, given in {"hosts": hosts, "origins": origins, "suggestions": suggestions}.items():
        if isinstance(given, str):
            raise ConfigError(f"`{name}` takes a list, not {given!r}.")
    if "*" in origins:
        raise ConfigError("Any website could then act for your users. Name each of the `origins`.")
    if agent.principal:
        raise ConfigError("The app acts for each of its users in turn. Pass the agent unbound.")
    agent.session("any")  # Raises if there is no store.
    site = Site(
        agent,
        authenticate=authenticate or (lambda _: Principal("anonymous", ["tools:*"])),
        can_approve=can_approve,
        can_inspect=can_inspect,
        controller=partial(ChatController, agent, show=show, actions=actions),
        title=title or agent.name,
        suggestions=suggestions,
        max_body=max_body,
        max_rate=max_rate,
    )
    cors = Middleware(
        CORSMiddleware,
        allow_origins=list(origins),
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials=True,
        expose_headers=["x-treadle-session"],
    )
    guarded = Starlette(
        routes=[
            *(_route(site, *row) for row in _API),
            Route("/", partial(_file, _STATIC / "index.html")),
            *(
                Route(f"/static/{path.relative_to(_STATIC).as_posix()}", partial(_file, path))
                for path in _STATIC.rglob("*.*")
            ),
        ],
        middleware=[Middleware(Guard, hosts, origins), *([cors] if origins else [])],
        exception_handlers={HTTPException: on_error, TreadleError: on_error},
    )
    # Probes come by address and with no credentials, so they stand outside the guard.
    probes = [Route("/healthz", _health), Route("/readyz", partial(_readiness, site))]
    app = Starlette(routes=[*probes, Mount("", guarded)], middleware=[Middleware(_waking, agent)])
    app.state.closing = site.closing
    return app


def _waking(app: ASGIApp, agent: Agent[Any]) -> ASGIApp:
    """A mounted app is not told that its server has started, so whatever comes first counts."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        agent.keep_waking()
        await app(scope, receive, send)

    return call


def _route(site: Site, method: str, pattern: str, handler: Handler) -> Route:
    """Call a handler with its path's parameters, and with the body's fields as its keyword ones."""
    fields = [
        (it.name, it.annotation, NODEFAULT if it.default is it.empty else it.default)
        for it in signature(handler).parameters.values()
        if it.kind is it.KEYWORD_ONLY
    ]
    shape = defstruct("Body", fields, forbid_unknown_fields=True)

    async def handle(request: Request) -> Response:
        if site.agent.closed:
            return problem(503, "The agent has been closed, as at a shutdown. Try again shortly.")
        visit = await Visit.of(site, request)
        if method == "POST" and handler not in (api.stop, api.stop_thread):
            await visit.count()
        # The request also has the parameters of the path that the app is mounted at.
        path = {name: request.path_params[name] for name in route.param_convertors}
        if len(id := path.get("chat") or path.get("session", "")) > 256 or not id.isprintable():
            return problem(404, "You have no such session.")
        if "chat" in path:
            path["chat"] = await visit.chat(id, reading=method == "GET")
        body = structs.asdict(await visit.body(shape)) if fields else {}
        if (result := await handler(visit, *path.values(), **body)) is None:
            return Response(status_code=204)
        return result if isinstance(result, Response) else json_response(result)

    route = Route(f"/api{pattern}", handle, methods=[method])
    return route


async def _file(path: Path, request: Request) -> Response:
    return FileResponse(path, media_type=_TYPES.types_map[True].get(path.suffix, "text/plain"))


async def _health(request: Request) -> Response:
    return json_response({"status": "ok"})


async def _readiness(site: Site, request: Request) -> Response:
    if site.closing.is_set() or site.agent.closing:
        return problem(503, "The server is shutting down.")
    try:
        async with asyncio.timeout(_READY_SECONDS):
            await site.agent.session("readiness probe").events()
    except (StoreError, TimeoutError):
        return problem(503, "The session store is not available.")
    return json_response({"status": "ready"})
