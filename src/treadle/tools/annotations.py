"""Reading type annotations: evaluating them, and finding all that they name."""

import dataclasses
import typing
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from treadle.errors import ConfigError


def resolve(annotation: Any, module: dict[str, Any]) -> Any:
    """Evaluate whatever text an annotation is or holds. `None` becomes its type."""
    if type(annotation) is type:
        return annotation
    return _hints(SimpleNamespace(__annotations__={"it": annotation}), module, {})["it"]


def _hints(holder: Any, module: dict[str, Any] | None, names: dict[str, Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(holder, module, names, include_extras=True)
    except Exception as error:
        raise ConfigError(
            f"an annotation cannot be evaluated ({error}). Define or import the type at the top "
            "of the module, outside any function and `if TYPE_CHECKING`."
        ) from None


def fields_of(cls: Any) -> dict[str, Any]:
    """The annotations of any kind of record's fields. Other types have none."""
    if not isinstance(cls, type):
        return {}
    if fields := getattr(cls, "__pydantic_fields__", None):
        return {name: Annotated[info.annotation, info] for name, info in fields.items()}
    marks = ("__dataclass_fields__", "__struct_fields__", "__attrs_attrs__", "__total__", "_fields")
    return _declared_in(cls) if any(hasattr(cls, mark) for mark in marks) else {}


@lru_cache(256)
def _declared_in(cls: type) -> dict[str, Any]:
    nested = {name: it for name, it in vars(cls).items() if isinstance(it, type)}
    hints = _hints(cls, None, nested | {cls.__name__: cls})
    for name, field in getattr(cls, "__dataclass_fields__", {}).items():
        if is_field_info(field.default):
            hints[name] = Annotated[hints[name], field.default]
    return {name: it for name, it in hints.items() if get_origin(it) is not typing.ClassVar}


def named_in(annotation: Any, *, in_fields: bool = True) -> list[Any]:
    """An annotation, with all the types and the metadata in it."""
    found: dict[int, Any] = {}
    for part in (waiting := [annotation]):
        if part is not None and id(part) not in found:
            found[id(part)] = part
            waiting += [get_origin(part), *get_args(part)]
            waiting += fields_of(part).values() if in_fields else ()
            # What a type alias or a NewType stands for
            waiting += [getattr(part, name, None) for name in ("__value__", "__supertype__")]
            waiting += part.metadata if is_field_info(part) else ()
            waiting += [part.type] if isinstance(part, dataclasses.InitVar) else ()
    return list(found.values())


def replaced(annotation: Any, change: Callable[[Any], Any]) -> Any:
    """The annotation with `change` applied to it and to its type arguments."""
    origin, args = get_origin(annotation), get_args(annotation)
    changed = args if origin is Literal else tuple(replaced(arg, change) for arg in args)
    if any(new is not old for new, old in zip(changed, args, strict=True)):
        annotation = (Union if origin is UnionType else origin)[changed]
    return change(annotation)


def is_field_info(value: object) -> bool:
    """What pydantic's `Field(...)` returns, or FastAPI's `Query(...)`."""
    return any(base.__name__ == "FieldInfo" for base in type(value).__mro__)


def aliases_of(info: Any) -> list[str]:
    """The keys under which a `Field(...)` is read. For a path, that is its last step."""
    alias = info.validation_alias or info.alias
    keys = (getattr(each, "path", [each])[-1] for each in getattr(alias, "choices", [alias]))
    return [key for key in keys if isinstance(key, str)]


def spellings_in(fields: dict[str, Any]) -> Iterator[tuple[list[str], bool]]:
    """For each field at any depth: its names, and whether its type is one of pydantic's secrets."""
    inner = (fields_of(part) for annotation in fields.values() for part in named_in(annotation))
    for name, annotation in (pair for layout in (fields, *inner) for pair in layout.items()):
        parts = named_in(annotation, in_fields=False)
        aliases = [key for info in filter(is_field_info, parts) for key in aliases_of(info)]
        yield [name, *aliases], any(hasattr(part, "get_secret_value") for part in parts)
