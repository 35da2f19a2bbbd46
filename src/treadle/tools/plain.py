"""Any Python value as plain JSON."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, MappingView, Sequence, Set
from datetime import date, time, timedelta
from enum import Enum
from itertools import islice
from typing import Any

import msgspec

from treadle.types.data import encodable

MAX_DEPTH = 100
MAX_STREAM_ITEMS = 100_000


class Given(dict[str, Any]):
    """Typed arguments that keep their JSON, as they may hold a made-up default such as a UUID."""

    json: dict[str, Any]


def jsonable(value: Any) -> Any:
    """Dicts, lists and scalars that any encoder takes. What JSON cannot hold becomes text."""
    return _Walk(normal=False).visit(value)


def canonical(arguments: dict[str, Any]) -> dict[str, Any]:
    """One spelling for equal arguments: keys and sets are sorted, and 10.0 is 10."""
    if type(arguments) is Given:
        arguments = arguments.json
    for value in arguments.values():
        if not (type(value) in (int, bool) or (type(value) is str and value.isascii())):
            return _Walk(normal=True).visit(arguments)  # type: ignore[no-any-return]
    return dict(sorted(arguments.items()))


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
            return int(value) if self._normal and value.is_integer() else value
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
        if type(value) is dict:
            pairs = {
                key if type(key) is str and key.isascii() else self._key(key): visit(item)
                for key, item in value.items()
            }
            return dict(sorted(pairs.items())) if self._normal else pairs
        if type(value) in (list, tuple):
            return list(map(visit, value))
        if isinstance(value, set | frozenset):
            return _in_order(list(map(visit, value)))
        return visit(self._simpler(value))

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
        if (fields := _fields_of(value)) is not None:
            return fields
        if hasattr(kind, "tolist"):  # NumPy's arrays and scalars
            return value.tolist()
        if isinstance(value, Iterator | range):
            return first_items(list(islice(value, MAX_STREAM_ITEMS + 1)))
        if isinstance(value, Sequence | Set | MappingView):
            return list(value)  # type: ignore[arg-type]
        # The default text holds an address, which differs from one process to the next.
        described = kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__
        return str(value) if described and not callable(value) else f"<{kind.__name__}>"


def _fields_of(value: Any) -> Any:
    """The fields of a mapping or of any kind of record. `None` for other values."""
    kind = type(value)
    if hasattr(kind, "model_dump"):
        try:
            return value.model_dump(mode="python", by_alias=True)
        except ValueError:  # It holds itself.
            return dict(value)
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    if isinstance(value, msgspec.Struct):
        pairs = zip(kind.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        config = value.__struct_config__
        tag = {config.tag_field: config.tag} if config.tag_field else {}
        return tag | {name: item for name, item in pairs if item is not msgspec.UNSET}
    if hasattr(kind, "__attrs_attrs__"):
        return {field.name: getattr(value, field.name) for field in kind.__attrs_attrs__}
    if hasattr(kind, "_asdict"):
        return dict(value._asdict())
    if kind.__name__ == "SimpleNamespace":
        return vars(value)
    # Database rows have keys without being mappings.
    if isinstance(value, Mapping) or (isinstance(value, Sequence) and hasattr(kind, "keys")):
        return dict(value)
    return None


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
