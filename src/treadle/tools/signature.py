"""What a function takes and returns, read from its signature."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING
from functools import cached_property, partial
from inspect import Parameter
from types import FunctionType, MethodType, NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from treadle.errors import ConfigError
from treadle.tools.annotations import named_in, resolve
from treadle.tools.context import Context
from treadle.tools.descriptions import describe
from treadle.tools.results import ToolReturn
from treadle.tools.shapes import Field, Parameters, Shape, naming
from treadle.types.messages import File, Image, Text
from treadle.types.schemas import rewritten

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_NOT_JSON = (Text, Image, File, bytes, ToolReturn)


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        source = innermost(function)
        self._owner = qualified_name(function)
        self._module = getattr(source, "__globals__", {})
        # What a partial has set, such as a tenant or a key, is not the model's to see or change.
        fixed = {name for it in layers(function) if isinstance(it, partial) for name in it.keywords}
        written = _inspect(function)
        self._returns = written.return_annotation
        free = [p for p in written.parameters.values() if p.name not in fixed]
        self.contexts = [p.name for p in free if self._is_context(p)]
        self.positional = [p.name for p in free if p.kind is p.POSITIONAL_ONLY]
        self._parameters = {p.name: p for p in free if p.name not in self.contexts}
        # A wrapper may have been given a docstring of its own.
        outer = function.__doc__ if type(function) is FunctionType else None
        self.description, self._described = describe(source, outer, self._parameters)
        if _is_instance(function):
            self.description = self.description or describe(type(function))[0]

    @cached_property
    def shape(self) -> Parameters:
        return Parameters(list(map(self._field, self._parameters.values())), self._owner)

    @cached_property
    def returns(self) -> Any:
        """The type of its result, or `Any` if it does not say."""
        return Any if self._returns is Parameter.empty else resolve(self._returns, self._module)

    def type_of(self, parameter: str) -> Any:
        return self._field(self._parameters[parameter]).annotation

    @cached_property
    def output_schema(self) -> dict[str, Any] | None:
        with suppress(ConfigError):
            if not any(it in _NOT_JSON for it in named_in(self.returns)):
                return rewritten(Shape(self.returns, for_result=True).schema, _opened) or None
        return None

    def _is_context(self, parameter: Parameter) -> bool:
        if parameter.annotation is Parameter.empty:
            return parameter.name == "ctx"
        try:
            return is_context(resolve(parameter.annotation, self._module))
        except ConfigError:
            return is_context(parameter.annotation)

    def _field(self, parameter: Parameter) -> Field:
        name = parameter.name
        with naming(self._owner, name):
            if parameter.kind in VARIADIC:
                raise ConfigError(
                    "a model needs named parameters. Name each one, take a list or a dict, or "
                    "give a JSON Schema with ProxyTool."
                )
            if name == "self" and parameter.annotation is Parameter.empty:
                raise ConfigError("give the method of an instance, not of its class.")
            annotation = type_of(parameter, self._module)
        default = MISSING if parameter.default is Parameter.empty else parameter.default
        return Field(name, annotation, default, self._described.get(name, ""))


def signature_of(function: Callable[..., Any]) -> Signature:
    """Kept on the function, since an app may build an agent of the same ones for each request."""
    plain = getattr(function, "__func__", function)
    if type(plain) is not FunctionType:
        return Signature(function)
    key = (plain, plain is function)  # `functools.wraps` copies attributes to another function.
    known, signature = vars(plain).get("_treadle_signature", (None, None))
    if known != key:
        vars(plain)["_treadle_signature"] = (key, signature := Signature(function))
    return signature  # type: ignore[no-any-return]


def type_of(parameter: Parameter, module: dict[str, Any]) -> Any:
    """Its annotation, or else the type of its default if that is a scalar, or else `Any`."""
    if parameter.annotation is not Parameter.empty:
        return resolve(parameter.annotation, module)
    return kind if (kind := type(parameter.default)) in (str, int, float, bool) else Any


def parameters_of(function: Callable[..., Any]) -> Mapping[str, Parameter]:
    return _inspect(function).parameters


def is_context(annotation: Any) -> bool:
    """`Context`, also with a type argument, optional, or as text that cannot be evaluated."""
    if type(annotation) is type:
        return annotation is Context
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        return bool(re.match(r"['\"]?(Optional\[)?(\w+\.)*Context\b", annotation))
    origin = get_origin(annotation)
    if origin in (Annotated, Union, UnionType):
        return is_context(next(arg for arg in get_args(annotation) if arg is not NoneType))
    return (origin or annotation) is Context


def layers(function: Any) -> list[Any]:
    """A callable and all that it wraps, through partials, bindings and decorators."""
    inner: Any
    if isinstance(function, partial):
        inner = function.func
    elif isinstance(function, MethodType):
        inner = function.__func__
    else:
        inner = getattr(function, "__dict__", {}).get("__wrapped__")
        if inner is None and _is_instance(function):
            inner = type(function).__call__
    return [function] if inner is None else [function, *layers(inner)]


def innermost(function: Any) -> Any:
    """What was written in the source."""
    return layers(function)[-1]


def qualified_name(function: Any) -> str:
    source = innermost(function)
    return f"{getattr(source, '__module__', '')}.{getattr(source, '__qualname__', source)}"


def _opened(part: dict[str, Any]) -> dict[str, Any]:
    """A result may have fields that its constructor does not take."""
    return dict(pair for pair in part.items() if pair != ("additionalProperties", False))


def _inspect(function: Callable[..., Any]) -> inspect.Signature:
    try:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            return inspect.signature(function, annotation_format=Format.FORWARDREF)
        return inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"The signature of {qualified_name(function)} cannot be read. Wrap it in a function."
        ) from error


def _is_instance(function: Any) -> bool:
    """An object whose class has a `__call__` written in Python."""
    is_object = callable(function) and not isinstance(function, type)
    return is_object and type(type(function).__call__) is FunctionType
