"""Any Python value as plain JSON."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence, Set
from datetime import date, time, timedelta
from enum import Enum
from functools import lru_cache
from gc import get_referents
from itertools import islice
from types import NoneType, SimpleNamespace
from typing import Any, Literal

import msgspec

from treadle.types.data import encodable

MAX_DEPTH = 100
MAX_STREAM_ITEMS = 100_000

_PLAIN_TYPES = frozenset({dict, list, tuple, str, int, float, bool, NoneType})


def jsonable(value: Any) -> Any:
    """Dicts, lists and scalars that any encoder takes. What JSON cannot hold becomes text."""
    if type(value) in (dict, list) and (found := if_plain(value)):
        return msgspec.json.decode(found[0])
    return _Walk(normal=False).visit(value)


def canonical(arguments: dict[str, Any]) -> dict[str, Any]:
    """One spelling for equal arguments: keys and sets are sorted, and 10.0 is 10."""
    plain = {}
    for name in sorted(arguments):
        value = arguments[name]
        if (kind := type(value)) is int or kind is bool or (kind is str and value.isascii()):
            plain[name] = value
        elif kind in (dict, list) and (found := if_plain(value, order="sorted")):
            plain[name] = _decode_normally(found[0])
        else:
            plain[name] = _Walk(normal=True).visit(value)
    return plain


def if_plain(
    value: Any, depth: int = MAX_DEPTH, order: Literal["sorted"] | None = None
) -> tuple[bytes, list[Any]] | None:
    """The JSON of a value and a list of all that it holds, if it is plain and within `depth`.

    Most large values are, and this spares them a walk in Python.
    """
    try:
        encoded = msgspec.json.encode(value, order=order)
    except Exception:  # It has a cycle, half a character, or an object of any other kind.
        return None
    level, everything = [value], []
    for _ in range(depth + 1):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN_TYPES:
            return None
        if float in kinds and not math.isfinite(sum(filter(float.__instancecheck__, level))):
            return None  # msgspec has written it as null.
        everything += level
        if not (level := get_referents(*level)):  # The items of every container, in one C call.
            return encoded, everything
    return None


def _normal_number(number: str | float) -> int | float:
    return int(exact) if (exact := float(number)).is_integer() else exact


_decode_normally = msgspec.json.Decoder(float_hook=_normal_number).decode


class _Walk:
    def __init__(self, normal: bool) -> None:
        self._normal = normal
        self._ancestors: set[int] = set()
        # Kept once a cycle is met: the paths through a graph can be too many to write out.
        self._written: dict[int, object] | None = None

    def visit(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return value if value.isascii() else encodable(value)
        if value is None or kind is int or kind is bool:
            return value
        if kind is float:
            if not math.isfinite(value):
                return str(value).replace("nan", "NaN").replace("inf", "Infinity")
            return _normal_number(value) if self._normal else value
        identity = id(value)
        if identity in self._ancestors or (self._written and identity in self._written):
            self._written = self._written or {}
            return "[circular reference]" if identity in self._ancestors else "[shown above]"
        if len(self._ancestors) > MAX_DEPTH:
            return "[nested too deeply]"
        self._ancestors.add(identity)
        try:
            plain = self._contents(value)
        except Exception as error:  # A user's `__str__`, property or iterator.
            plain = f"[{kind.__name__} could not be read: {type(error).__name__}]"
        self._ancestors.remove(identity)
        if self._written is not None and type(plain) in (dict, list) and plain:
            self._written[identity] = value
        return plain

    def _contents(self, value: Any) -> Any:
        visit = self.visit
        if self._normal and hasattr(type(value), "get_secret_value"):
            return visit(value.get_secret_value())
        if self._normal and hasattr(type(value), "model_dump"):  # A dump may mask a field.
            return visit(dict(value))
        if read_fields := _field_reader(type(value)):  # type: ignore[arg-type]
            value = read_fields(value)
        if type(value) is dict:
            pairs = {
                key if type(key) is str and key.isascii() else self._key(key): visit(item)
                for key, item in value.items()
            }
            return dict(sorted(pairs.items())) if self._normal else pairs
        if type(value) in (list, tuple):
            return list(map(visit, value))
        if isinstance(value, (set, frozenset)):
            return _in_order(list(map(visit, value)))
        return visit(value if read_fields else self._simpler(value))

    def _key(self, key: Any) -> str:
        plain = self.visit(key)
        return plain if type(plain) is str else msgspec.json.encode(plain).decode()

    def _simpler(self, value: Any) -> Any:
        """A value that is one step nearer to JSON."""
        kind: Any = type(value)
        if isinstance(value, Enum):
            return value.value
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if isinstance(value, date | time):
            return value.isoformat()
        if isinstance(value, timedelta):
            return msgspec.to_builtins(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return msgspec.to_builtins(value) if self._normal else _readable(bytes(value))
        if kind.__name__ == "Decimal" and self._normal and abs(value.adjusted()) < 100:
            digits = format(value, "f")
            return digits.rstrip("0").rstrip(".") if "." in digits else digits
        if hasattr(kind, "tolist"):  # NumPy's arrays and scalars
            return value.tolist()
        if isinstance(value, Iterator | range):
            return first_items(list(islice(value, MAX_STREAM_ITEMS + 1)))
        if isinstance(value, Sequence | Set | MappingView):
            return list(value)  # type: ignore[arg-type]
        # The default text holds an address, which differs from one process to the next.
        described = kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__
        return str(value) if described and not callable(value) else f"<{kind.__name__}>"


@lru_cache(256)
def _field_reader(kind: Any) -> Callable[[Any], Any] | None:
    """How to get the fields of a mapping or of any kind of record."""
    if kind is dict or issubclass(kind, Enum):
        return None
    if hasattr(kind, "model_dump"):
        return _model_fields
    if issubclass(kind, msgspec.Struct):
        return _struct_fields
    if (is_attrs := hasattr(kind, "__attrs_attrs__")) or dataclasses.is_dataclass(kind):
        fields = kind.__attrs_attrs__ if is_attrs else dataclasses.fields(kind)
        return lambda value: {field.name: getattr(value, field.name) for field in fields}
    if hasattr(kind, "_asdict"):
        return lambda value: dict(value._asdict())
    if kind is SimpleNamespace:
        return vars
    # Database rows have keys without being mappings.
    if issubclass(kind, Mapping) or (issubclass(kind, Sequence) and hasattr(kind, "keys")):
        return dict
    return None


def _model_fields(model: Any) -> Any:
    try:
        return model.model_dump(mode="python", by_alias=True)
    except ValueError:  # It holds itself.
        return dict(model)


def _struct_fields(struct: msgspec.Struct) -> dict[str, Any]:
    pairs = zip(struct.__struct_encode_fields__, msgspec.structs.astuple(struct), strict=True)
    config = struct.__struct_config__
    tag = {config.tag_field: config.tag} if config.tag_field else {}
    return tag | {name: item for name, item in pairs if item is not msgspec.UNSET}


def first_items(items: list[Any]) -> list[Any]:
    if len(items) > MAX_STREAM_ITEMS:
        items[MAX_STREAM_ITEMS:] = [f"[stopped after {MAX_STREAM_ITEMS} items]"]
    return items


def _readable(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return f"[{len(data)} bytes of binary data]"


def _in_order(items: list[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=repr)
