"""Any Python value as plain JSON."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from enum import Enum
from functools import lru_cache, reduce
from itertools import islice
from operator import iadd
from types import NoneType, SimpleNamespace
from typing import Any

import msgspec

from treadle.errors import ConfigError, ToolError
from treadle.tools.annotations import fields_of, named_in
from treadle.types.data import encodable

MAX_DEPTH = 100
MAX_VALUES = 5_000_000
MAX_STREAM_ITEMS = 100_000

Level = tuple[list[Any], set[type]]
"""The values at one depth, and their types."""
_CONTAINERS = frozenset({dict, list, tuple})
_PLAIN_TYPES = _CONTAINERS | {str, int, float, bool, NoneType}
_TOO_LARGE = f"written out, it has more than {MAX_VALUES:,} values"


class Unconvertible(ToolError):
    """A value cannot be written as JSON. The text says why, and holds none of the value."""


def jsonable(value: Any) -> Any:
    """Dicts, lists and scalars that any encoder takes. What JSON cannot hold becomes text."""
    if type(value) in (dict, list) and (encoded := if_plain(levels(value))):
        return msgspec.json.decode(encoded)
    return Walk().visit(value)


def canonical(value: Any) -> Any:
    """One spelling for equal JSON: keys are sorted, and 10.0 is 10."""
    if not isinstance(value, dict):
        return _decode_normally(_encode_sorted(value))
    plain = {}
    for name in sorted(value):  # Long text is not copied.
        kind = type(item := value[name])
        is_final = kind is str or kind is int or item is None
        plain[name] = item if is_final else _decode_normally(_encode_sorted(item))
    return plain


def exact(value: Any) -> Any:
    """One spelling for equal typed values. Nothing is masked, so it is not for showing."""
    return canonical(_ExactWalk().visit(value))


def levels(value: Any, depth: int = MAX_DEPTH, most: int = MAX_VALUES) -> list[Level]:
    """What dicts and lists hold, level by level. Nothing, if that is too deep or too much."""
    found, items = [], [value]
    for _ in range(depth + 1):
        found.append((items, kinds := set(map(type, items))))
        groups: list[Any] = []
        for kind in kinds.intersection(_CONTAINERS):
            alike = items if len(kinds) == 1 else filter(kind.__instancecheck__, items)
            groups += map(dict.values, alike) if kind is dict else alike
        if not (count := groups and sum(map(len, groups))):
            return found
        if (most := most - count) < 0:
            break
        items = reduce(iadd, groups, [])
    return []


def if_plain(found: list[Level]) -> bytes | None:
    """The JSON of the value with these `levels`, if it is plain. That spares most a `Walk`."""
    for items, kinds in found:
        if not kinds <= _PLAIN_TYPES:
            return None
        if float in kinds and not math.isfinite(sum(filter(float.__instancecheck__, items))):
            return None  # msgspec would write it as null.
    try:
        return msgspec.json.encode(found[0][0][0]) if found else None
    except (TypeError, ValueError):  # It has half a character, or a key that is no scalar.
        return None


def _normal_number(written: str) -> int | float:
    number = float(written)  # A larger one has lost its last digits.
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


_encode_sorted = msgspec.json.Encoder(enc_hook=exact, order="sorted").encode
_decode_normally = msgspec.json.Decoder(float_hook=_normal_number).decode


class Walk:
    """Converts one value. Each object in it is converted once, however often it is held."""

    def __init__(self) -> None:
        self._ancestors: set[int] = set()
        self._done: dict[int, tuple[object, Any, int]] = {}
        """Each object, so that its id stays its own, with its plain form and the size of that."""
        self._size = 0
        self._has_cycle = False
        self._model_sizes: dict[int, tuple[object, int]] = {}

    def visit(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return value if value.isascii() else encodable(value)
        if value is None or kind is int or kind is bool or (kind is float and math.isfinite(value)):
            return value
        if kind is float:
            return str(value).replace("nan", "NaN").replace("inf", "Infinity")
        if (identity := id(value)) in self._ancestors:
            self._has_cycle = True
            return "[circular reference]"
        if done := self._done.get(identity):
            if self._has_cycle:  # The paths through a graph can be too many to write out.
                return "[shown above]"
            self._grow(done[2])
            return done[1]
        if len(self._ancestors) > MAX_DEPTH:
            return "[nested too deeply]"
        self._ancestors.add(identity)
        before = self._size
        try:
            plain = self._contents(self.simpler(value))
        except Unconvertible:
            raise
        except Exception as error:  # A user's `__str__`, serializer or iterator.
            why = f"reading {kind.__name__} raised {type(error).__name__}"
            raise Unconvertible(why) from error
        self._ancestors.remove(identity)
        if self._size > before:
            self._done[identity] = value, plain, self._size - before
        return plain

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_VALUES:
            raise Unconvertible(_TOO_LARGE)

    def _contents(self, value: Any) -> Any:
        if type(value) not in (dict, list, tuple):
            return self.visit(value)
        self._grow(len(value))
        if type(value) is not dict:
            return list(map(self.visit, value))
        keys = [key if type(key) is str and key.isascii() else self._key(key) for key in value]
        return _labelled(keys, list(map(self.visit, value.values())))

    def _key(self, key: Any) -> str:
        plain = self.visit(key)
        return plain if type(plain) is str else msgspec.json.encode(plain).decode()

    def simpler(self, value: Any) -> Any:
        """A value that is one step nearer to JSON."""
        kind: Any = type(value)
        if kind in (dict, list, tuple):
            return value
        if serializer := _pydantic_serializer(kind):
            return self._dumped(value, serializer)
        if read_fields := _field_reader(kind):
            return read_fields(value)
        if isinstance(value, Enum):
            return value.value
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        if isinstance(value, date | time):
            return value.isoformat()
        if isinstance(value, timedelta):
            return msgspec.to_builtins(timedelta(value.days, value.seconds, value.microseconds))
        if isinstance(value, bytes | bytearray | memoryview):
            return _readable(bytes(value))
        if isinstance(value, set | frozenset):
            items = list(map(self.visit, value))
            return sorted(items, key=None if {*map(type, items)} <= {int, float} else str)
        if isinstance(value, Iterator | range):
            return first_items(value)
        return self.described(value) if (held := _held_by(value)) is value else held

    def described(self, value: Any) -> Any:
        """What stands for an object of no known kind. The default text would hold an address."""
        kind: Any = type(value)
        has_text = kind.__str__ is not object.__str__ or kind.__repr__ is not object.__repr__
        return str(value) if has_text and not callable(value) else f"<{kind.__name__}>"

    def _dumped(self, model: Any, serializer: Any) -> Any:
        """As pydantic writes its JSON, so that a mask holds."""
        if self._dumped_size(model) > MAX_VALUES:
            raise Unconvertible(_TOO_LARGE)
        options = {"mode": "json", "by_alias": True, "fallback": self.visit}
        if hasattr(model, "model_dump"):
            return model.model_dump(**options)
        return serializer.to_python(model, **options)

    def _dumped_size(self, value: Any) -> int:
        """pydantic writes a shared object out each time, and cannot be stopped."""
        if isinstance(value, str | int | float | None):
            return 1
        if id(value) not in self._model_sizes:
            self._model_sizes[id(value)] = value, 0
            names = getattr(type(value), "__pydantic_fields__", None)
            names = names or getattr(value, "__dataclass_fields__", ())
            # Reading a field also loads it, for a SQLModel row that a commit has expired.
            held = [getattr(value, name, None) for name in names]
            if isinstance(value, dict | list | tuple | set | frozenset):
                held += value.values() if isinstance(value, dict) else value
            self._model_sizes[id(value)] = value, 1 + sum(map(self._dumped_size, held))
        return self._model_sizes[id(value)][1]


class _ExactWalk(Walk):
    def simpler(self, value: Any) -> Any:
        kind = type(value)
        if hasattr(kind, "get_secret_value"):
            return value.get_secret_value()
        if dataclasses.is_dataclass(kind):  # A dump may mask a field.
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
        if fields := getattr(kind, "__pydantic_fields__", None):
            extra = getattr(value, "__pydantic_extra__", None) or {}
            return {it.alias or name: getattr(value, name) for name, it in fields.items()} | extra
        if isinstance(value, bytes | bytearray):
            return value.hex()
        if isinstance(value, datetime) and value.tzinfo:
            return value.astimezone(UTC).isoformat()
        if kind.__name__ == "Decimal" and abs(value.adjusted()) < 100:
            digits = format(value, "f")
            return digits.rstrip("0").rstrip(".") if "." in digits else digits
        return super().simpler(value)


def _held_by(value: Any) -> Any:
    """The rows or items of a table, a series, an array or a query. Else the value itself."""
    kind = type(value)
    if names := getattr(getattr(value, "dtype", None), "names", None):  # A structured array
        columns = [value[name] for name in names]
        return _rows(names, columns) if value.shape else _labelled(names, columns)
    if hasattr(kind, "shape") and hasattr(kind, "columns"):
        index = value.index if hasattr(kind, "reset_index") else None
        if index is not None and (index.name or list(index) != [*range(len(value))]):
            value = value.reset_index(allow_duplicates=True)  # Its labels become columns.
        if hasattr(kind, "items"):
            return _rows(value.columns, [column.array for _, column in value.items()])
        names = getattr(value, "column_names", value.columns)
        return _rows(names, [value[name] for name in names])
    if hasattr(kind, "keys") and hasattr(kind, "items"):  # A series, or headers that may repeat
        pairs = list(value.items())
        return _labelled([key for key, _ in pairs], [item for _, item in pairs])
    if getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M"):
        value = value.astype(str)  # NumPy would give its times as numbers.
    for method in ("tolist", "to_pylist"):  # NumPy's and Arrow's
        if hasattr(kind, method):
            return getattr(value, method)()
    # Not every iterable is a collection: an IP network and an HTTP response are not.
    is_collection = isinstance(value, Sized) or hasattr(kind, "all")
    return list(value) if is_collection and isinstance(value, Iterable) else value


def _rows(names: Iterable[Any], columns: list[Any]) -> list[Any]:
    keys = list(names)
    return [_labelled(keys, row) for row in zip(*map(_held_by, columns), strict=True)]


def _labelled(keys: list[Any], items: Sequence[Any]) -> Any:
    """A dict or, where labels repeat, a list of one for each."""
    whole = dict(zip(keys, items, strict=True))
    return whole if len(whole) == len(keys) else [{k: v} for k, v in zip(keys, items, strict=True)]


@lru_cache(256)
def _pydantic_serializer(kind: Any) -> Any:
    """That of a model, or one for a plain dataclass that uses pydantic's serializers."""
    if hasattr(kind, "__pydantic_serializer__") or not hasattr(kind, "__dataclass_fields__"):
        return getattr(kind, "__pydantic_serializer__", None)
    parts = [it for base in kind.__mro__ for it in vars(base).values()]
    with suppress(ConfigError):  # Its annotations may name what cannot be found.
        parts += [
            it for field in fields_of(kind).values() for it in named_in(field, in_fields=False)
        ]
    if not any(hasattr(getattr(it, "decorator_info", it), "when_used") for it in parts):
        return None
    from pydantic import TypeAdapter

    return TypeAdapter(kind).serializer


@lru_cache(256)
def _field_reader(kind: Any) -> Callable[[Any], Any] | None:
    """How to get the fields of a mapping or of any record but pydantic's."""
    if issubclass(kind, Enum):
        return None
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


def _struct_fields(struct: msgspec.Struct) -> dict[str, Any]:
    pairs = zip(struct.__struct_encode_fields__, msgspec.structs.astuple(struct), strict=True)
    config = struct.__struct_config__
    tag = {config.tag_field: config.tag} if config.tag_field else {}
    return tag | {name: item for name, item in pairs if item is not msgspec.UNSET}


def first_items(stream: Iterable[Any]) -> list[Any]:
    items = list(islice(stream, MAX_STREAM_ITEMS + 1))
    if len(items) > MAX_STREAM_ITEMS:
        items[MAX_STREAM_ITEMS:] = [f"[stopped after {MAX_STREAM_ITEMS} items]"]
    return items


def _readable(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return f"[{len(data)} bytes of binary data]"
