"""Marking routes, and finding the marked ones in an app."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar, Unpack, cast

from fastapi.routing import RouteContext, iter_route_contexts
from starlette.convertors import Convertor
from starlette.routing import BaseRoute, Host, Mount, WebSocketRoute, compile_path

from treadle.errors import ConfigError
from treadle.tools.base import Facts

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])
_MARK = "__treadle_exposure__"
_NAME = re.compile(r"[\w-]+(\.[\w-]+)*")


@dataclass(frozen=True, slots=True)
class Exposure:
    name: str
    description: str | None
    facts: Facts


def expose(
    name: str | None = None, *, description: str | None = None, **facts: Unpack[Facts]
) -> Callable[[Endpoint], Endpoint]:
    """Let a route be a tool. It goes above or below the route's own decorator.

    Args:
        name: The tool's name, such as `tickets.show`. By default the function's.
        description: By default the route's, which is its docstring.
        facts: Those of any tool. `read_only` is by default true of GET routes.
    """
    if name is not None and not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ConfigError(
            f"{name!r} cannot name a tool. Write @expose(), or give it a name of letters, "
            'digits, "_" and "-" with dots between the parts, as in @expose("tickets.show").'
        )

    def mark(endpoint: Endpoint) -> Endpoint:
        if isinstance(endpoint, MethodType):  # It takes no mark, and its function is shared.
            endpoint = cast(Endpoint, update_wrapper(partial(endpoint), endpoint))
        setattr(endpoint, _MARK, Exposure(name or endpoint.__name__, description, facts))
        return endpoint

    return mark


@dataclass(frozen=True, slots=True)
class Entry:
    """A row of an app's routing table, with the prefixes of its routers and mounts."""

    path: str
    route: RouteContext
    host: str = ""
    """Set if the route is served under one host name only."""

    def __str__(self) -> str:
        return f"{'/'.join(sorted(self.route.methods or ['WebSocket']))} {self.path}"

    @property
    def exposure(self) -> Exposure | None:
        return getattr(self.route.endpoint, _MARK, None)

    @property
    def parameters(self) -> dict[str, Convertor[Any]]:
        return compile_path(self.path)[2]


def routing_table(routes: Sequence[BaseRoute], prefix: str = "", host: str = "") -> Iterator[Entry]:
    """Every route, in the order in which the app tries them."""
    for route in iter_route_contexts(routes):
        path = prefix + (route.path or "")
        if isinstance(route.original_route, Host):
            yield from routing_table(route.routes, prefix, route.host)
        elif isinstance(route.original_route, Mount):
            yield from routing_table(route.routes, path, host)
            yield Entry(path + "/{_rest:path}", route, host)  # Nothing gets past a mount.
        else:
            yield Entry(path, route, host)


def rivals(entry: Entry, method: str, routes: Sequence[BaseRoute]) -> list[re.Pattern[str]]:
    """The patterns of earlier routes that could take a request that is meant for `entry`."""
    found, start = [], entry.path.partition("{")[0]
    for other in routing_table(routes):
        if other.path == entry.path and other.route.original_route is entry.route.original_route:
            break
        if other.host or isinstance(other.route.original_route, WebSocketRoute):
            continue
        theirs = other.path.partition("{")[0]
        overlaps = theirs.startswith(start) or start.startswith(theirs)
        if overlaps and method in (other.route.methods or [method]):
            found.append(compile_path(other.path)[0])
    return found
