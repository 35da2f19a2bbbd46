"""A route as a tool: from its arguments to a request."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import urlencode

import msgspec
from fastapi import FastAPI
from starlette.routing import compile_path

from treadle.errors import ConfigError, ToolError, unknown_name
from treadle.routes.contract import FORM, Unfit, has_exit_code, read_contract
from treadle.routes.dispatch import Dispatcher, Headers, Request, RouteError, result_of
from treadle.routes.exposure import Entry, Exposure, rivals, routing_table
from treadle.tools import Context, Tool
from treadle.tools.base import Arguments
from treadle.tools.checking import Checker, Given

# Clients and proxies resolve dot segments, so apps do not expect them, nor control characters.
_UNSAFE_IN_PATH = re.compile(r"(^|[/\\])\.\.?($|[/\\])|^/|[\x00-\x1f\x7f]")


def route_tools(
    app: FastAPI,
    names: Iterable[str] | None = None,
    *,
    headers: Headers | None = None,
    state: Mapping[str, Any] | None = None,
) -> "list[RouteTool]":
    """The app's exposed routes as tools: all of them, or those in `names`.

    Args:
        headers: Sent with every request. A function gets the principal, and may be async.
        state: `request.state`, where this is called too late to see the app's lifespan begin.
    """
    if not isinstance(app, FastAPI):
        raise ConfigError(f"route_tools takes a FastAPI app, not {app!r:.80}.")
    if isinstance(names, str):
        raise ConfigError(f"`names` takes a list, not {names!r}.")
    exposed: dict[str, list[tuple[Entry, Exposure]]] = {}
    for entry in routing_table(app.routes):
        if exposure := entry.exposure:
            exposed.setdefault(exposure.name, []).append((entry, exposure))
    if not exposed:
        raise ConfigError(
            "This app exposes no route. Mark some with @expose(...), and call route_tools once "
            "they have been added to the app."
        )
    dispatcher = Dispatcher(app, headers or {}, state)
    tools, problems = [], []
    for name in exposed if names is None else dict.fromkeys(names):
        found = exposed.get(name, [])
        where = " and ".join(str(entry) for entry, _ in found)
        if not found:
            problems.append(unknown_name("exposed route", name, exposed))
        elif len(found) > 1:
            problems.append(f"{name} names {where}. Give each a function and a name of its own.")
        else:
            try:
                tools.append(RouteTool(*found[0], dispatcher))
            except (Unfit, ConfigError) as reason:
                problems.append(f"{name} ({where}): {reason}")
    if problems:
        raise ConfigError("\n".join(["These routes cannot be tools:", *problems]))
    return tools


class _Filled(Given):
    """Arguments with their defaults, for policies to judge. The route gets only what was `sent`."""

    path: str


class RouteTool(Tool):
    """Made by `route_tools`."""

    needs_principal = True

    def __init__(self, entry: Entry, exposure: Exposure, dispatcher: Dispatcher) -> None:
        route = entry.route
        self._entry = entry
        self._dispatcher = dispatcher
        redacted = exposure.facts.get("redact_result", ())
        self._contract = contract = read_contract(entry, dispatcher.header_names, redacted)
        self._pattern, self._template, _ = compile_path(entry.path)
        self._in_path = list(self._pattern.groupindex)
        self.name = exposure.name
        self.description = exposure.description or route.description or route.summary or str(entry)
        self.parameters = contract.input
        self._declare({"read_only": contract.method in ("GET", "HEAD"), **exposure.facts})
        self._commits_late = not self.read_only and has_exit_code(route.dependant)
        self.output_schema = contract.output
        self._hidden = [*self.redact, *([redacted] if isinstance(redacted, str) else redacted)]
        _ = self.spec  # A mistake in a fact shows now, with the others.

    @property
    def origin(self) -> str:
        return str(self._entry)

    def validate(self, arguments: Arguments) -> _Filled:
        checker = self._input
        assert isinstance(checker, Checker)
        given = checker.check(arguments)
        for name, blanks in self._contract.blanks.items():
            if name in given and given[name] in blanks:
                del given[name]  # The route takes its default, so that is what must be judged.
        filled = _Filled(checker.with_defaults(given))
        filled.sent, filled.path = given, self._path(given)
        return filled

    async def execute(self, arguments: Arguments, context: Context) -> Any:
        if context.principal is None:
            raise RouteError(
                f"{self.name} acts for a user, and this run has no principal.", "denied"
            )
        filled = arguments if type(arguments) is _Filled else self.validate(arguments)
        response = await self._dispatcher.send(self._request(filled), context, self._commits_late)
        return result_of(response, self.read_only, self._hidden)

    def _request(self, arguments: _Filled) -> Request:
        contract = self._contract
        query: Arguments = {}
        fields: Arguments = {}
        body: Any = fields
        for name, value in arguments.sent.items():
            place = contract.places.get(name, "field")
            if place == "query":
                query[name] = value
            elif place == "field" or name in contract.repeated:
                fields[name] = value
            elif place == "body":
                body = value
        request = Request(contract.method, arguments.path, _urlencoded(query))
        if fields or contract.needs_body or body is not fields:
            request.media_type = contract.media_type
            is_form = contract.media_type == FORM
            request.body = (
                _urlencoded(body or {}).encode() if is_form else msgspec.json.encode(body)
            )
        return request

    def _path(self, arguments: Arguments) -> str:
        """A path that leads to this route and no other, with exactly these values."""
        values = {name: _text(arguments[name]) for name in self._in_path}
        path = self._template.format_map(values)
        match = self._pattern.match(path)
        if (
            not match
            or match.groupdict() != values
            or any(map(_UNSAFE_IN_PATH.search, values.values()))
            or any(rival.match(path) for rival in self._rivals)
        ):
            if not values:
                raise ToolError(f"An earlier route of the app hides {self.origin}.")
            raise ToolError(
                f"Invalid {' or '.join(values)}: this value cannot stand in {self._template}. "
                "Give one plain value, such as an id."
            )
        return path

    @cached_property
    def _rivals(self) -> list[re.Pattern[str]]:
        """Found on first use, when the app has all its routes."""
        return rivals(self._entry, self._contract.method, self._dispatcher.app.routes)


def _urlencoded(fields: Arguments) -> str:
    return urlencode(
        [
            (name, _text(item))
            for name, value in fields.items()
            for item in (value if isinstance(value, list) else [value])
            if item is not None
        ]
    )


def _text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
