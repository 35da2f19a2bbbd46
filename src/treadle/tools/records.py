"""The named fields of a signature, a dataclass, a TypedDict and their like, in one form."""

import dataclasses
import sys
import typing
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, ForwardRef, get_args, get_origin

import msgspec

from treadle.errors import ConfigError
from treadle.tools.descriptions import describe

MISSING: Any = dataclasses.MISSING


class Field(msgspec.Struct):
    name: str
    annotation: Any
    default: Any = MISSING
    factory: Callable[[], Any] | None = None
    description: str = ""
    key: str = ""
    """Its name in JSON, where that differs."""
    optional: bool = False
    """It may be left out, and whoever makes the record knows what to do then."""


class Record(msgspec.Struct):
    fields: list[Field]
    owner: str
    make: Callable[..., Any] | None = None
    """Takes the fields as keywords. With none, the record is a dict."""
    description: str = ""
    tag: tuple[str, Any] | None = None
    """A field with a fixed value, that tells it from the other members of a union."""


class Habits(msgspec.Struct):
    """What a signature's types do, such that its typed arguments may not identify a call."""

    runs_code: bool = False
    """A user's validator, alias or `__post_init__` has a hand in the values."""
    differs_from_json: bool = False
    """A record gains a made-up or secret default, or hides a field when it is dumped."""
    private_defaults: dict[str, Any] = msgspec.field(default_factory=dict)
    """The parameters' own defaults that are secret, and `MISSING` for those that are made up."""


def resolve(annotation: Any, module: dict[str, Any], local_types: Mapping[str, Any]) -> Any:
    """Evaluate an annotation that is, or that holds, text."""
    if not _holds_text(annotation):
        return annotation
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, module, dict(local_types), include_extras=True)["it"]
    except Exception as error:
        raise ConfigError(
            f"its annotation {annotation!r} cannot be evaluated ({error}). Define or import the "
            "type at the top of the module, outside `if TYPE_CHECKING`."
        ) from None


def _holds_text(annotation: Any) -> bool:
    return isinstance(annotation, (str, ForwardRef)) or any(map(_holds_text, get_args(annotation)))


def record_of(cls: type, local_types: Mapping[str, Any]) -> Record | None:
    """`None` if the class is no kind of record."""
    is_typed_dict = issubclass(cls, dict) and hasattr(cls, "__required_keys__")
    tag = None
    if dataclasses.is_dataclass(cls):
        fields = _dataclass_fields(cls)
    elif is_typed_dict:
        fields = [
            Field(name, annotation, optional=name in cls.__optional_keys__)  # type: ignore[attr-defined]
            for name, annotation in cls.__annotations__.items()
        ]
    elif issubclass(cls, msgspec.Struct):
        fields, config = _struct_fields(cls), cls.__struct_config__
        tag = (config.tag_field, config.tag) if config.tag_field else None
    elif issubclass(cls, tuple) and hasattr(cls, "_field_defaults"):
        defaults = cls._field_defaults
        fields = [Field(name, Any, defaults.get(name, MISSING)) for name in cls._fields]  # type: ignore[attr-defined]
    elif hasattr(cls, "__attrs_attrs__"):
        fields = _attrs_fields(cls)
    else:
        return None
    summary, described = describe(cls)
    for field in fields:
        field.description = field.description or described.get(field.name, "")
        _annotate(field, cls, local_types)
    fields = [field for field in fields if get_origin(field.annotation) is not typing.ClassVar]
    return Record(fields, cls.__qualname__, None if is_typed_dict else cls, summary, tag)


def _annotate(field: Field, cls: type, local_types: Mapping[str, Any]) -> None:
    """Find a field's type in the class that declares it, and evaluate it in that one's module."""
    for base in cls.__mro__:
        declared = getattr(base, "__annotations__", {})
        if name := next((n for n in (field.name, f"_{field.name}") if n in declared), None):
            module = getattr(sys.modules.get(base.__module__), "__dict__", {})
            nested = {key: value for key, value in vars(base).items() if isinstance(value, type)}
            variables = {each.__name__: each for each in getattr(base, "__type_params__", ())}
            names = {**local_types, **nested, **variables, base.__name__: base}
            try:
                field.annotation = resolve(declared[name], module, names)
            except ConfigError as error:
                raise ConfigError(f"field {cls.__qualname__}.{name}: {error}") from None
            break
    if isinstance(field.annotation, dataclasses.InitVar):
        field.annotation = field.annotation.type
    # A TypedDict with postponed annotations does not know which of its keys are required.
    marked = field.annotation
    while origin := getattr(get_origin(marked), "__name__", ""):
        if origin not in ("Required", "NotRequired", "ReadOnly", "Annotated"):
            break
        field.optional = {"Required": False, "NotRequired": True}.get(origin, field.optional)
        marked = get_args(marked)[0]


def _dataclass_fields(cls: Any) -> list[Field]:
    # Unlike `dataclasses.fields`, this has the InitVars.
    code = cls.__init__.__code__
    taken = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    return [
        Field(
            field.name,
            field.type,
            field.default,
            None if field.default_factory is MISSING else field.default_factory,
            field.metadata.get("description", ""),
        )
        for field in cls.__dataclass_fields__.values()
        if field.name in taken
    ]


def _struct_fields(cls: Any) -> list[Field]:
    # `msgspec.structs.fields` evaluates annotations, and knows nothing of local classes.
    names, defaults = cls.__struct_fields__, cls.__struct_defaults__
    padded: list[Any] = [msgspec.NODEFAULT] * (len(names) - len(defaults)) + list(defaults)
    fields = []
    for name, key, default in zip(names, cls.__struct_encode_fields__, padded, strict=True):
        fields.append(field := Field(name, Any, key=key, optional=default is msgspec.UNSET))
        if type(default).__name__ == "Factory":
            field.factory = default.factory
        elif default is not msgspec.NODEFAULT and not field.optional:
            field.default = default
    return fields


def _attrs_fields(cls: Any) -> list[Field]:
    from attr import NOTHING

    fields = []
    for each in cls.__attrs_attrs__:
        if each.init:
            fields.append(field := Field(each.alias, each.type or Any))
            if not hasattr(each.default, "factory"):
                field.default = MISSING if each.default is NOTHING else each.default
            elif each.default.takes_self:
                field.optional = True
            else:
                field.factory = each.default.factory
    return fields
