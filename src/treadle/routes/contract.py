"""What a route takes and gives, read from the OpenAPI document that FastAPI makes of it."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_typed_return_annotation
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute, RouteContext
from starlette.responses import FileResponse, StreamingResponse

from treadle.routes.exposure import Entry
from treadle.tools.redaction import without_fields

Schema = dict[str, Any]
Place = Literal["path", "query", "field", "body"]
"""A `field` is one of the body's, and `body` is the whole of it."""

FORM = "application/x-www-form-urlencoded"
_COMPONENTS = "#/components/schemas/"
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description"}
_DATA = {"default", "const", "enum", "examples", "example"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}


class Unfit(Exception):
    """Why a route cannot be a tool."""


@dataclass(slots=True)
class Contract:
    method: str
    input: Schema = field(default_factory=dict)
    output: Schema | None = None
    places: dict[str, Place] = field(default_factory=dict)
    """Where each argument goes. Any other is a field of the body."""
    media_type: str = ""
    needs_body: bool = False


def read_contract(entry: Entry, headers: Collection[str] | None, hidden: Sequence[str]) -> Contract:
    """`headers` are the names of those that will be sent, or `None` if they are not known yet.

    `hidden` are the fields that are redacted from the result.
    """
    _check_kind(entry)
    route = entry.route
    [method] = route.methods or set[str]()
    operation, components = _operation(entry)
    _check_unlisted(route.dependant, headers)
    contract, merged = Contract(method), _Input()
    for parameter in operation.get("parameters", ()):
        if parameter["in"] in ("path", "query"):
            schema = parameter["schema"] | _only(parameter, "description")
            merged.add(parameter["name"], parameter["in"], schema, parameter.get("required", False))
    for name, convertor in entry.parameters.items():  # One that only `request.path_params` reads.
        if merged.places.get(name) != "path":
            merged.add(name, "path", {"type": "string", "pattern": f"^{convertor.regex}$"}, True)
    if body := operation.get("requestBody"):
        contract.media_type, schema = _body(body)
        contract.needs_body = body.get("required", False)
        merged.add_body(schema, components, contract)
    contract.input, contract.places = _standalone(merged.schema, components), merged.places
    if result := _result(route, operation):
        contract.output = _standalone(_resolved(result, components), components, hidden)
    return contract


class _Input:
    """Path, query and body, merged into one object."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self.schema: Schema = {"type": "object", "properties": {}, "additionalProperties": False}

    def add(self, name: str, place: Place, schema: Schema, required: bool) -> None:
        if name in self.places:
            first, second = (it.replace("field", "body") for it in (self.places[name], place))
            raise Unfit(
                f"{name!r} names both a {first} parameter and a {second} one. Rename one, "
                "or give it an alias."
            )
        self.places[name] = place
        self.schema["properties"][name] = schema
        if required:
            self.schema.setdefault("required", []).append(name)

    def add_body(self, schema: Schema, components: Schema, contract: Contract) -> None:
        model = _resolved(schema, components)
        has_fields = "properties" in model and model.keys() - _DATA <= _PLAIN_OBJECT
        if not has_fields or (model.get("required") and not contract.needs_body):
            return self.add("body", "body", schema, contract.needs_body)
        for name, part in model["properties"].items():
            # What a PATCH leaves out stays as it is, so a default would mislead an approver.
            shown = _without(part, "default") if contract.method == "PATCH" else part
            self.add(name, "field", shown, name in model.get("required", ()))
        self.schema |= _only(model, "additionalProperties")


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
    if (
        inspect.isgeneratorfunction(endpoint)
        or inspect.isasyncgenfunction(endpoint)
        or any(
            isinstance(kind, type) and issubclass(kind, StreamingResponse | FileResponse)
            for kind in (declared, returns, *get_args(returns))
        )
    ):
        raise Unfit("it streams its response. Expose a route that returns a whole result.")


def _check_unlisted(dependant: Dependant, headers: Collection[str] | None) -> None:
    """Refuse a route that requires something which no call could give it."""
    for part in _dependants(dependant):
        for parameter in (*part.header_params, *part.cookie_params, *part.query_params):
            info: Any = parameter.field_info
            if not info.is_required() or hasattr(info.annotation, "model_fields"):
                continue
            kind, name = info.in_.value, parameter.alias
            if kind == "query" and not info.include_in_schema:
                raise Unfit(f"it requires {name!r}, which its schema hides. Give that a default.")
            sent = "cookie" if kind == "cookie" else name.lower()
            if kind != "query" and headers is not None and sent not in headers:
                raise Unfit(
                    f"it requires the {kind} {name!r}, which a model may not set. Give that a "
                    "default, or send it with route_tools(app, headers=...)."
                )


def _dependants(dependant: Dependant) -> Iterator[Dependant]:
    yield dependant
    for inner in dependant.dependencies:
        yield from _dependants(inner)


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
    used: list[str] = []

    def rewrite(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(rewrite, node))
        if not isinstance(node, dict):
            return node
        copy: Schema = {}
        for key, value in _without(node, "title", "discriminator").items():
            if key == "$ref" and (name := value.removeprefix(_COMPONENTS)) in components:
                used.extend({name}.difference(used))
                copy[key] = f"#/$defs/{name}"
            elif key in _SCHEMA_MAPS:
                gone = without_fields(dict.fromkeys(value), hidden)
                copy[key] = {
                    name: {"type": "string"} if gone[name] else rewrite(item)
                    for name, item in value.items()
                }
            elif isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
                copy[key] = int(value)  # FastAPI writes ge=1 as 1.0.
            else:
                copy[key] = value if key in _DATA else rewrite(value)
        return copy

    schema: Schema = rewrite(root) | _only(root, "title")
    for name in used:  # It grows as components refer to others.
        schema.setdefault("$defs", {})[name] = rewrite(components[name])
    return schema


def _only(schema: Schema, key: str) -> Schema:
    return {key: schema[key]} if key in schema else {}


def _without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}
