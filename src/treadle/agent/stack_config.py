"""A stack file's plain data, as the checked arguments of a Python function or class."""

import os
import sys
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from treadle.agent.code import import_object
from treadle.agent.failures import users_code
from treadle.errors import ConfigError, ToolError, unknown_name
from treadle.tools.shapes import Field, Parameters, Shape
from treadle.tools.signature import innermost, parameters_of, type_of


def arguments_for(
    function: Callable[..., Any], config: Any, folder: Path, *, skip: int = 0
) -> tuple[list[Any], dict[str, Any]]:
    """Check `config` against the parameters after the first `skip`. Paths start at `folder`.

    A config that is not a mapping is the value of the first of them.
    """
    parameters = dict(list(parameters_of(function).items())[skip:])
    named = {name: it for name, it in parameters.items() if it.kind is not it.VAR_KEYWORD}
    if config is None:
        config = {}
    elif not isinstance(config, dict):
        if not named:
            raise ConfigError("it takes no settings.")
        config = {next(iter(named)): config}
    if len(named) == len(parameters):
        refuse_unknown(config, named)
    module = vars(sys.modules[function.__module__])
    module = module if isinstance(function, type) else innermost(function).__globals__
    fields = [
        Field(name, _annotation(parameter, module))
        for name, parameter in named.items()
        if name in config
        or (parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL)
    ]
    values = config | checked(fields, config, folder)
    positional = []
    spread = any(it.kind is it.VAR_POSITIONAL and it.name in values for it in named.values())
    for name, parameter in named.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional += values.pop(name, ())
        elif parameter.kind is parameter.POSITIONAL_ONLY or (
            spread and parameter.kind is not parameter.KEYWORD_ONLY
        ):
            positional.append(values.pop(name, parameter.default))
    return positional, values


def checked(fields: list[Field], config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Each value as its field's type. Where that can only be code, the value names the code."""
    data, code = [], {}
    for field in fields:
        if (annotation := _as_data(field.annotation)) is None:
            code[field.name] = _named_code(field.name, config.get(field.name), folder)
        else:
            data.append(Field(field.name, annotation))
    given = {field.name: config[field.name] for field in data if field.name in config}
    try:
        values = Parameters(data, owner="It").convert(given)
    except ToolError as error:
        raise ConfigError(str(error)) from None
    return code | {name: _anchored(value, folder) for name, value in values.items()}


def refuse_unknown(config: dict[str, Any], known: Collection[str]) -> None:
    for key in config:
        if key not in known:
            raise ConfigError(unknown_name("key", key, known))


def _named_code(key: str, value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_named_code(key, item, folder) for item in value]
    if not isinstance(value, str) or ":" not in value:
        raise ConfigError(f"`{key}` takes a Python object. Name one: file.py:name or module:name.")
    with users_code(key):
        return import_object(value, folder)


def _annotation(parameter: Parameter, module: dict[str, Any]) -> Any:
    with users_code(f"`{parameter.name}`"):
        annotation = type_of(parameter, module)
    return list[annotation] if parameter.kind is parameter.VAR_POSITIONAL else annotation  # type: ignore[valid-type]


def _as_data(annotation: Any) -> Any:
    """The part of a type that YAML can express, or `None`."""
    origin, members = get_origin(annotation) or annotation, get_args(annotation)
    if origin is os.PathLike:
        return Path
    if origin in (Union, UnionType):
        kept = [data for member in members if (data := _as_data(member)) is not None]
        kept = [member for member in kept if member is not str or Path not in kept]
        return Union[*kept] if set(kept) - {NoneType} else None
    if origin in (list, Sequence, Collection) and members:
        item = _as_data(members[0])
        return None if item is None else list[item]  # type: ignore[valid-type]
    if origin is Annotated and (inner := _as_data(members[0])) is not None:
        return Annotated[inner, *members[1:]]
    try:
        Shape(annotation)
    except ConfigError:
        return None
    return annotation


def _anchored(value: Any, folder: Path) -> Any:
    if isinstance(value, Path):
        return folder / os.path.expanduser(value)
    if type(value) in (list, tuple, set):
        return type(value)(_anchored(item, folder) for item in value)
    if type(value) is dict:
        return {key: _anchored(item, folder) for key, item in value.items()}
    return value
