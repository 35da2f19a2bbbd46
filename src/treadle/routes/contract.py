"""What a route takes and gives, read from the OpenAPI document that FastAPI makes of it."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_typed_return_annotation
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute, RouteContext
from fastapi.security.base import SecurityBase
from starlette.responses import FileResponse, StreamingResponse

from treadle.routes.exposure import Entry
from treadle.tools.redaction import without_fields
from treadle.types.schemas import Schema, reachable, rewritten

Place = Literal["path", "query", "field", "body"]
"""A `field` is one of the body's, and `body` is the whole of it."""

FORM = "application/x-www-form-urlencoded"
_COMPONENTS = "#/components/schemas/"
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description"}
_DATA = {"default", "const", "enum", "examples", "example"}


class Unfit(Exception):
    """Why a route cannot be a tool."""


@dataclass(slots=True)
class Contract:
    method: str
    input: Schema
    """Path, query and body, merged into one object."""
    output: Schema | None = None
    places: dict[str, Place] = field(default_factory=dict)
    """Where each argument goes. Any other is a field of the body."""
    repeated: set[str] = field(default_factory=set)
    """The arguments of the path that are fields of the body too."""
    blanks: dict[str, tuple[object, ...]] = field(default_factory=dict)
    """For each argument in a query or a form, the values that FastAPI takes for none at all."""
    media_type: str = ""
    needs_body: bool = False

    def add(self, name: str, place: Place, schema: Schema, required: bool) -> None:
        if name in self.places:
            first, second = (it.replace("field", "body") for it in (self.places[name], place))
            raise Unfit(
                f"{name!r} names both a {first} parameter and a {second} one. Rename one, "
                "or give it an alias."
            )
        self.places[name] = place
        self.input["properties"][name] = schema
        if required:
            self.input.setdefault("required", []).append(name)
        if place == "query":
            self.blanks[name] = (None, [])
        elif place == "field" and self.media_type == FORM:
            self.blanks[name] = (None, [], "")

    def add_body(self, body: Schema, components: Schema) -> None:
        self.media_type, schema = _body(body)
        self.needs_body = body.get("required", False)
        model = dict(_resolved(schema, components))
        has_fields = "properties" in model and model.keys() - _DATA <= _PLAIN_OBJECT
        if not has_fields or (model.get("required") and not self.needs_body):
            return self.add("body", "body", schema, self.needs_body)
        _tighten(model, self.method)
        for name, part in model["properties"].items():
            if self.places.get(name) == "path":  # One argument, so that the two cannot differ.
                self.repeated.add(name)
            else:
                self.add(name, "field", part, name in model.get("required", ()))
        self.input["additionalProperties"] = model["additionalProperties"]


def read_contract(entry: Entry, headers: Collection[str] | None, hidden: Sequence[str]) -> Contract:
    """`headers` are the names of those that will be sent, or `None` if they are not known yet.

    `hidden` are the fields that are redacted from the result.
    """
    _check_kind(entry)
    route = entry.route
    [method] = route.methods or set[str]()
    operation, components = _operation(entry)
    _check_demands(route, headers)
    contract = Contract(method, {"type": "object", "properties": {}, "additionalProperties": False})
    for given in operation.get("parameters", ()):
        if given["in"] in ("path", "query"):
            schema = given["schema"] | _only(given, "description")
            contract.add(given["name"], given["in"], schema, given.get("required", False))
    for name, convertor in entry.parameters.items():  # One that only `request.path_params` reads.
        if contract.places.get(name) != "path":
            contract.add(name, "path", {"type": "string", "pattern": f"^{convertor.regex}$"}, True)
    if body := operation.get("requestBody"):
        contract.add_body(body, components)
    contract.input = _standalone(contract.input, components)
    for model in contract.input.get("$defs", {}).values():
        _tighten(model, method)
    if result := _result(route, operation):
        contract.output = _standalone(_resolved(result, components), components, hidden)
    return contract


def _tighten(model: Schema, method: str) -> None:
    """Make a model of the input show policies and approvers what the route will act on."""
    if "properties" not in model:
        return
    # Else a field could get past them under its Python name, while they judge its alias.
    model.setdefault("additionalProperties", False)
    if method == "PATCH":  # What is left out stays as it is, so a default would mislead.
        model["properties"] = {
            name: _without(part, "default") for name, part in model["properties"].items()
        }


def _check_kind(entry: Entry) -> None:
    route = entry.route
    if not isinstance(route.original_route, APIRoute):
        raise Unfit("it is not a FastAPI path operation, so it declares no input and no result.")
    if entry.host:
        raise Unfit(f"it is served only under the host {entry.host}. Pass that host's own app.")
    if len(route.methods or ()) != 1:
        raise Unfit("it has several methods. Give the one to expose a function of its own.")
    endpoint = inspect.unwrap(route.dependant.call)
    returns = get_typed_return_annotation(endpoint)
    declared = getattr(route.response_class, "value", route.response_class)
    if _yields(endpoint) or any(
        isinstance(kind, type) and issubclass(kind, StreamingResponse | FileResponse)
        for kind in (declared, returns, *get_args(returns))
    ):
        raise Unfit("it streams its response. Expose a route that returns a whole result.")


def has_exit_code(dependant: Dependant) -> bool:
    """Whether FastAPI runs the rest of a dependency that yields, often a commit, after answering.

    It does so after the background tasks too, unless the dependency's scope is the function.
    """
    below = dependant.dependencies
    return any((_yields(it.call) and it.scope != "function") or has_exit_code(it) for it in below)


def _yields(call: Any) -> bool:
    return any(
        inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
        for function in map(inspect.unwrap, (call, type(call).__call__))
    )


def _check_demands(route: RouteContext, headers: Collection[str] | None) -> None:
    """Refuse a route that requires something which no call could give it."""
    overridden = getattr(route.dependency_overrides_provider, "dependency_overrides", {})
    for place, name, remedy in _demands(route.dependant, overridden):
        if place == "query":
            raise Unfit(f"it requires {name!r}, which its schema hides. {remedy}.")
        if headers is not None and ("cookie" if place == "cookie" else name.lower()) not in headers:
            raise Unfit(
                f"it requires the {place} {name!r}, which a model may not set. {remedy}, "
                "or send it with route_tools(app, headers=...)."
            )


def _demands(dependant: Dependant, overridden: Collection[Any]) -> Iterator[tuple[str, str, str]]:
    """What is required and is no argument: its place, its name, and how to do without it."""
    call: Any = dependant.call
    # A scheme with a `__call__` of the app's own may look elsewhere.
    is_stock = isinstance(call, SecurityBase) and type(call).__call__.__module__.startswith(
        "fastapi."
    )
    if is_stock and call.auto_error:
        place = call.model.in_.value if hasattr(call.model, "in_") else "header"
        remedy = f"Give {type(call).__name__} auto_error=False and use principal_of(request)"
        yield place, getattr(call.model, "name", "Authorization"), remedy
    for parameter in (*dependant.header_params, *dependant.cookie_params, *dependant.query_params):
        info: Any = parameter.field_info
        is_argument = info.in_.value == "query" and info.include_in_schema
        if info.is_required() and not (is_argument or hasattr(info.annotation, "model_fields")):
            yield info.in_.value, parameter.alias, "Give that a default"
    for inner in dependant.dependencies:
        if inner.call not in overridden:
            yield from _demands(inner, overridden)


def _operation(entry: Entry) -> tuple[Schema, Schema]:
    """From a copy of the route, as the original may be mounted or left out of the schema."""
    route = entry.route
    kept = ("methods", "dependencies", "response_model", "response_class", "status_code")
    copy = APIRoute(
        entry.path,
        route.dependant.call,
        openapi_extra=route.openapi_extra,
        **{name: getattr(route, name) for name in kept},
    )
    document = get_openapi(title="-", version="-", routes=[copy])
    [[operation]] = (path.values() for path in document["paths"].values())
    return operation, document.get("components", {}).get("schemas", {})


def _body(body: Schema) -> tuple[str, Schema]:
    content = body["content"]
    for media_type, described in content.items():
        if media_type in (FORM, "application/json") or media_type.endswith("+json"):
            return media_type, described.get("schema", {})
    raise Unfit(f"it takes an upload ({', '.join(content)}). A tool can send JSON or a plain form.")


def _result(route: RouteContext, operation: Schema) -> Schema | None:
    trimmed = route.response_model_include or route.response_model_exclude
    if trimmed or route.response_model_exclude_none or not route.response_model_by_alias:
        return None  # The response is not what its model describes.
    response = next(iter(operation["responses"].values()))
    schema: Schema | None = response.get("content", {}).get("application/json", {}).get("schema")
    return schema


def _resolved(schema: Schema, components: Schema) -> Schema:
    name = schema.get("$ref", "").removeprefix(_COMPONENTS)
    return components[name] | _without(schema, "$ref") if name in components else schema


def _standalone(root: Schema, components: Schema, hidden: Sequence[str] = ()) -> Schema:
    """With the components that it uses as `$defs`, and without titles, which only cost tokens."""

    def tidy(part: Schema) -> Schema:
        part = _without(part, "title", "discriminator")
        for key, value in part.items():
            if key == "$ref":
                part[key] = value.replace(_COMPONENTS, "#/$defs/")
            elif key == "properties":
                gone = without_fields(dict.fromkeys(value), hidden)
                value |= {name: {"type": "string"} for name in gone if gone[name]}
            elif isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
                part[key] = int(value)  # FastAPI writes ge=1 as 1.0.
        return part

    schema: Schema = rewritten(root, tidy) | _only(root, "title")
    if used := reachable(schema, {name: rewritten(it, tidy) for name, it in components.items()}):
        schema.setdefault("$defs", {}).update(used)
    return schema


def _only(schema: Schema, key: str) -> Schema:
    return {key: schema[key]} if key in schema else {}


def _without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}
