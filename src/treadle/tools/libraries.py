"""msgspec and pydantic each describe and build their own types. This file only asks them."""

import re
from collections.abc import Callable
from datetime import datetime, time
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import msgspec

from treadle.errors import ConfigError, ToolError
from treadle.tools.annotations import fields_of, is_field_info, named_in, replaced
from treadle.tools.corrections import Invalid, Path, Problem
from treadle.tools.plain import canonical
from treadle.tools.schemas import is_tangled, overlap
from treadle.types.schemas import Schema

_BOUNDS = ("ge", "gt", "le", "lt", "multiple_of", "min_length", "max_length", "pattern")
_NOTES = ("description", "examples", "discriminator", "json_schema_extra")


class Reader(NamedTuple):
    """A type's schema, and how its value is built from JSON.

    `build` also gets what the schema has against that JSON, and raises `Invalid`.
    """

    schema: Schema
    build: Callable[[Any, list[Problem]], Any]


def is_pydantic(part: Any) -> bool:
    """Whether a type, or a piece of metadata, is pydantic's to judge."""
    module = (part if isinstance(part, type) else type(part)).__module__
    return _has_validator(part) or is_field_info(part) or module.startswith("annotated_types")


def _has_validator(part: Any) -> bool:
    return hasattr(part, "__get_pydantic_core_schema__") or hasattr(part, "__pydantic_validator__")


def msgspec_reader(annotation: Any, parts: list[Any]) -> Reader | None:
    """`None` if msgspec does not take the type. `parts` are all that it names."""
    for cls in parts:  # msgspec sets a record's fields itself, and never calls `__init__`.
        if any(not field.init for field in getattr(cls, "__dataclass_fields__", {}).values()):
            return None
        for field in getattr(cls, "__attrs_attrs__", ()):
            if field.converter or not field.init:
                raise ConfigError(
                    f"{cls.__name__}.{field.name} has a converter or init=False, which msgspec "
                    "would ignore. Use __attrs_post_init__, a dataclass or a pydantic model."
                )
    try:
        schema = _msgspec_schema(annotation)
        decode = msgspec.json.Decoder(annotation, dec_hook=lambda cls, value: cls(value)).decode
    except (TypeError, NameError):
        return None
    for cls in filter(fields_of, parts):  # `replaced` does not reach into a record.
        properties = schema.get("$defs", {}).get(cls.__name__, {}).get("properties", {})
        fields = fields_of(cls)
        keys = getattr(cls, "__struct_encode_fields__", fields)
        for name, key in zip(getattr(cls, "__struct_fields__", fields), keys, strict=True):
            if key in properties and replaced(fields[name], _dated) is not fields[name]:
                properties[key] |= _msgspec_schema(fields[name])
                properties[key].pop("$defs", None)

    def build(value: Any, problems: list[Problem]) -> Any:
        if problems:
            raise Invalid(*problems)
        try:
            try:
                return decode(msgspec.json.encode(value))
            except msgspec.ValidationError as error:
                if "got `float`" not in str(error):
                    raise
                return decode(msgspec.json.encode(canonical(value)))  # 3.0 is an integer too.
        except (msgspec.ValidationError, AssertionError, ToolError) as error:
            text, _, place = str(error).partition(" - at `")
            steps = re.findall(r"\.([^.\[`]+)|\[(\d+)\]", place)
            path = tuple(name or int(index) for name, index in steps)
            raise Invalid(Problem(path, f"is not valid: {text}")) from None

    return Reader(schema, build)


def _msgspec_schema(annotation: Any) -> Schema:
    return msgspec.json.schema(replaced(annotation, _dated), schema_hook=_scalar_schema)


def _dated(part: Any) -> Any:
    """msgspec calls a time with no zone just a string, which tells a model nothing."""
    format = "date-time" if part is datetime else "time" if part is time else ""
    return Annotated[part, msgspec.Meta(extra_json_schema={"format": format})] if format else part


def _scalar_schema(cls: Any) -> Schema:
    """For a class that msgspec leaves to us, and that is made by calling it with one scalar."""
    if issubclass(cls, str) or cls.__module__.startswith(("pathlib", "ipaddress")):
        return {"type": "string"}
    if issubclass(cls, int | float):
        return {"type": "integer" if issubclass(cls, int) else "number"}
    if cls.__module__ == "collections":
        raise TypeError(cls)  # pydantic knows these.
    raise ConfigError(
        f"{cls.__qualname__} cannot be written as JSON. Use plain types, a dataclass, a TypedDict "
        "or a pydantic model. To hand a tool an object, use functools.partial or `Context.deps`."
    )


def pydantic_reader(annotation: Any, parts: list[Any], *, for_result: bool) -> Reader:
    import pydantic

    fields = (it for cls in parts if not _has_validator(cls) for it in fields_of(cls).values())
    if any(isinstance(it, msgspec.Meta) for field in fields for it in named_in(field)):
        raise ConfigError("it needs pydantic, which ignores msgspec.Meta in a field. Use Field.")
    annotation = replaced(annotation, _for_pydantic)
    config = pydantic.ConfigDict(val_json_bytes="base64", ser_json_bytes="base64")
    try:
        # In a tuple, because a dataclass at the top may be given no config.
        adapter = pydantic.TypeAdapter(tuple[annotation], config=config)
        written = adapter.json_schema(mode="serialization" if for_result else "validation")
    except Exception as error:  # Its own errors, its core's, and that of a missing extra.
        cause = getattr(error, "message", error)
        raise ConfigError(f"pydantic has no JSON Schema for it: {cause}") from None
    schema = written["prefixItems"][0] | {"$defs": written.get("$defs", {})}
    # An alias or a validator may take what the schema does not show.
    knows_better, ways = any(map(_has_validator, parts)), overlap(schema, "anyOf")

    def build(value: Any, problems: list[Problem]) -> Any:
        if problems and (not knows_better or any(map(_is_no_number, problems))):
            raise Invalid(*problems)
        if is_tangled(value, ways):  # pydantic would try each member of each union at each level.
            raise Invalid(Problem((), "is nested too deeply for a union with no discriminator"))
        # A mistyped field must not be dropped in silence.
        extra: Any = "forbid" if any(problem.is_unknown for problem in problems) else None
        try:
            # As JSON, because a strict model takes a string for a date only from JSON.
            return adapter.validate_json(msgspec.json.encode([value]), extra=extra)[0]
        except pydantic.ValidationError as error:
            found = error.errors(include_input=False, include_url=False)
        own = [Problem(_path(value, it), f"is not valid: {it['msg']}") for it in found]
        places = {problem.path for problem in own}
        raise Invalid(*([it for it in problems if it.path in places] or own))

    return Reader(schema, build)


def _is_no_number(problem: Problem) -> bool:
    """pydantic would read `true` as 1, and "NaN" as an amount that passes every limit."""
    return bool(re.fullmatch(r"(?i)\s*[-+]?(true|false|nan|inf|infinity)\s*", str(problem.value)))


def _for_pydantic(part: Any) -> Any:
    from pydantic import Field, WrapValidator

    if isinstance(part, msgspec.Meta):  # pydantic would ignore it.
        rules: Any = {name: getattr(part, name, None) for name in (*_BOUNDS, *_NOTES)}
        return Field(**rules)
    if get_origin(part) is Annotated:  # An alias or a default is the parameter's, not its type's.
        base, *notes = get_args(part)
        for note in notes:
            if is_field_info(note):
                kept = {name: it for name in _NOTES if (it := getattr(note, name)) is not None}
                base = Annotated[base, *note.metadata, Field(**kept)]
            else:
                base = Annotated[base, note]
        return base
    if getattr(part, "model_config", {}).get("table"):
        # A SQLModel table validates nothing, except in this method.
        return Annotated[part, WrapValidator(lambda value, _: part.model_validate(value))]
    return part


def _path(value: Any, error: Any) -> Path:
    """An error's place in the JSON. pydantic's also names the members of unions."""
    path = []
    for step in error["loc"][1:]:
        places = range(len(value)) if type(value) is list else value if type(value) is dict else ()
        if step in places:
            path.append(step)
            value = value[step]
    return (*path, error["loc"][-1]) if error["type"] == "missing" else tuple(path)
