"""Typed values as JSON that gives them back, for the log. Nothing is masked or cut short."""

from collections.abc import Callable
from functools import partial
from os import PathLike, fspath
from types import UnionType
from typing import Any, Union, get_args, get_origin

import msgspec

from treadle.errors import ConfigError
from treadle.tools.annotations import named_in
from treadle.tools.libraries import is_pydantic
from treadle.tools.plain import jsonable
from treadle.tools.results import ToolReturn


def lossless(value: Any, *, in_order: bool = False) -> Any:
    """Plain JSON: sorted, so that it is the same in every process, or else `in_order`."""
    hook = partial(_simpler, by_alias=True)
    order: Any = None if in_order else "deterministic"
    plain = msgspec.to_builtins(value, enc_hook=hook, str_keys=True, order=order)
    return msgspec.json.decode(msgspec.json.encode(plain))


def dumped(value: Any) -> tuple[str, str]:
    """The value's class, which tells apart the members of a union, and its JSON."""
    hook = partial(_simpler, by_alias=False)
    value = value.value if isinstance(value, ToolReturn) else value
    return type(value).__name__, msgspec.json.encode(value, enc_hook=hook).decode()


def loader(kind: Any) -> Callable[[str, str], Any]:
    """Reads what `dumped` gives as this type. It raises `ValueError` for what does not fit."""
    if get_origin(kind) not in (Union, UnionType):
        read = _reader(kind)
        return lambda name, text: read(text)
    members = {getattr(it, "__name__", ""): _reader(it) for it in get_args(kind)}
    return lambda name, text: (members.get(name) or _reader(kind))(text)


def _reader(kind: Any) -> Callable[[str], Any]:
    if not any(map(is_pydantic, named_in(kind))):
        try:
            msgspec.json.schema(kind)  # Unlike its decoder, this refuses a class that it lacks.
            return msgspec.json.Decoder(kind, strict=False).decode
        except TypeError:
            pass
    import pydantic

    try:
        return partial(pydantic.TypeAdapter(kind).validate_json, by_alias=True, by_name=True)
    except pydantic.PydanticUserError:
        raise ConfigError(
            f"A {getattr(kind, '__name__', kind)} cannot be read back from the log. Use a "
            "dataclass, a pydantic model, a msgspec struct or plain data."
        ) from None


def _simpler(value: Any, by_alias: bool) -> Any:
    if hasattr(value, "get_secret_value"):
        return _bytes_as_text(value.get_secret_value())
    if hasattr(value, "__pydantic_serializer__"):
        dump = partial(value.__pydantic_serializer__.to_python, value, by_alias=by_alias)
        plain = dump(round_trip=True)  # A URL gives itself.
        return dump(mode="json") if type(plain) is type(value) else _bytes_as_text(plain)
    return fspath(value) if isinstance(value, PathLike) else jsonable(value)


def _bytes_as_text(value: Any) -> Any:
    """pydantic reads bytes from JSON as UTF-8, where msgspec would write base64."""
    if isinstance(value, dict):
        return {key: _bytes_as_text(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [_bytes_as_text(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
