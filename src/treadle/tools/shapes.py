"""A Python type as a JSON Schema, and the way back from JSON to a value of that type."""

import re
import sys
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import cache, partial
from itertools import count
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, LiteralString, TypeVar, Union, get_args, get_origin

import msgspec

from treadle.errors import ConfigError, ToolError
from treadle.tools.checking import Checker
from treadle.tools.containers import LateChecker, array, fixed_tuple, mapping, union
from treadle.tools.context import Context
from treadle.tools.corrections import Invalid, correction
from treadle.tools.leaves import BUILT_IN, CONSTRAINTS, NULL, Node, choice, constrained, leaf, same
from treadle.tools.plain import canonical, jsonable
from treadle.tools.pydantic_types import is_field_info, is_pydantic, pydantic_node
from treadle.tools.records import MISSING, Field, Habits, Record, record_of, resolve
from treadle.tools.redaction import holds_secret
from treadle.tools.schemas import Schema

_EMPTY_FACTORIES = (list, dict, set, tuple, frozenset, str, int)
_HOOKS = ("__post_init__", "__attrs_attrs__")
_WRAPPERS = ("Required", "NotRequired", "ReadOnly", "Final")


class Given(dict[str, Any]):
    """Typed arguments whose plain form cannot be read off their values."""

    plain: dict[str, Any]


class Shape:
    """For any type that a parameter may have. One that JSON cannot express is a `ConfigError`."""

    def __init__(self, annotation: Any, *, local_types: Mapping[str, Any] | None = None) -> None:
        compiler = _Compiler(local_types or {})
        is_signature = isinstance(annotation, Record)
        root = (
            compiler.record(annotation, "parameter") if is_signature else compiler.node(annotation)
        )
        self.schema: Schema = compiler.standalone(root.schema)
        self._build = root.build
        self._habits = compiler.habits if is_signature and compiler.habits != Habits() else None
        self._checker = Checker(self.schema, annotation.owner if is_signature else repr(annotation))
        if re.search("'pattern': ['\"]", repr(self.schema)):  # The keyword, not a field's name.
            self._checker.compile()  # Not every pattern of Python's is one of JSON Schema's.

    def convert(self, value: Any) -> Any:
        """The typed value for some JSON. A `ToolError` says what to correct."""
        checked = self._checker.check(value)
        try:
            built = self._build(checked)
            if self._habits:
                built = Given(built)
                built.plain = self._plain(built, self._checker.check(value), self._habits)
        except Invalid as invalid:
            raise correction(invalid.problems) from None
        return built

    def _plain(self, built: Given, sent: dict[str, Any], habits: Habits) -> dict[str, Any]:
        """Without what a type makes up, such as a fresh id, which would disguise a repeat."""
        as_sent = canonical(self._checker.with_defaults(sent))
        if habits.differs_from_json:
            return as_sent
        defaults = habits.private_defaults.items()
        private = [name for name, it in defaults if name not in sent or built[name] == it]

        def read_off(typed: dict[str, Any]) -> dict[str, Any]:
            return canonical({name: it for name, it in typed.items() if name not in private})

        plain = read_off(built)
        if not habits.runs_code or plain == as_sent:
            return plain
        # Under other names, a field would escape `redact`. And only a second run shows whether a
        # validator tidies values or invents them.
        is_faithful = self._checker.accepts(plain) and plain == read_off(self._build(sent))
        return plain if is_faithful else as_sent


class _Compiler:
    def __init__(self, local_types: Mapping[str, Any]) -> None:
        self.habits = Habits()
        self._local_types = local_types
        self._variables: dict[Any, Node] = {}
        self._nodes: dict[object, Node] = {}
        self._cyclic: dict[object, str] = {}
        self._open: set[object] = set()
        self._definitions: dict[str, Schema] = {}

    def standalone(self, schema: Schema) -> Schema:
        """With the definitions that it may refer to, and no `$ref` at its root."""
        schema = dict(schema)
        if name := schema.pop("$ref", "").rpartition("/")[2]:
            schema = self._definitions[name] | schema
        return schema | {"$defs": self._definitions} if self._definitions else schema

    def node(self, annotation: Any) -> Node:
        if type(annotation) is type and annotation in BUILT_IN:
            return BUILT_IN[annotation]
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if annotation is Any or getattr(annotation, "__name__", "") == "JsonValue":
            return Node({})
        if annotation is LiteralString:
            return self.node(str)
        if annotation is None:
            return NULL
        if origin is Annotated:
            return self._annotated(args[0], args[1:])
        if origin is Literal:
            return choice(args)
        if origin in (Union, UnionType):
            nodes = [self.node(arg) for arg in args if arg is not msgspec.UnsetType]
            exact = {kind for kind in (NoneType, bool, int, float) if kind in args}
            return union(nodes, self._checker, exact)
        if isinstance(annotation, TypeVar):
            return self._variables.get(annotation) or self.node(annotation.__bound__ or Any)
        if hasattr(annotation, "__supertype__"):  # NewType
            return self.node(annotation.__supertype__)
        if args and not isinstance(origin, type) and getattr(origin, "__name__", "") in _WRAPPERS:
            return self.node(args[0])
        if type(origin).__name__ == "TypeAliasType":
            module = vars(sys.modules[origin.__module__])
            aliased = resolve(origin.__value__, module, self._local_types)
            return self._generic(origin, args, partial(self.node, aliased))
        if isinstance(origin, type) and (found := self._class(annotation, origin, args)):
            return found
        raise ConfigError(
            f"{getattr(origin, '__qualname__', origin)} cannot be written as JSON. Use plain "
            "types, a dataclass, a TypedDict or a pydantic model. To hand a tool an object, use "
            "functools.partial or `Context.deps`."
        )

    def record(self, record: Record, noun: str = "field") -> Node:
        properties: Schema = {record.tag[0]: choice([record.tag[1]]).schema} if record.tag else {}
        required = list(properties)
        steps = []
        for field in record.fields:
            key = field.key or field.name
            try:
                properties[key], build, fallback = self._field(field)
            except ConfigError as error:
                raise ConfigError(f"{record.owner}, {noun} {field.name!r}: {error}") from None
            steps.append((field.name, key, build, fallback))
            if fallback is None and not field.optional:
                required.append(key)

        def build_record(value: dict[str, Any]) -> Any:
            built = {}
            for name, key, build, fallback in steps:
                if key in value:
                    try:
                        built[name] = value[key] if build is same else build(value[key])
                    except Invalid as invalid:
                        raise invalid.under(key) from None
                elif fallback:
                    built[name] = fallback()
            try:
                return record.make(**built) if record.make else built
            except (ValueError, TypeError, AssertionError, ToolError) as error:  # Its own checks
                raise Invalid(f"is not valid: {error}") from None

        schema = {
            "type": "object",
            **({"description": record.description} if record.description else {}),
            "properties": properties,
            **({"required": required} if required else {}),
            "additionalProperties": False,
        }
        return Node(schema, build_record)

    def _field(self, field: Field) -> tuple[Schema, Callable[[Any], Any], Callable[[], Any] | None]:
        """Its schema, how to build it, and how to make it when it is left out."""
        annotation, default, factory = field.annotation, field.default, field.factory
        if is_field_info(default):
            annotation, default = Annotated[annotation, default], MISSING
        for info in filter(is_field_info, getattr(annotation, "__metadata__", ())):
            if default is MISSING and not info.is_required():
                default, factory = info.default, info.default_factory
        schema, build = self.node(annotation)
        if field.description and not _is_described(annotation):
            schema = schema | {"description": field.description}
        is_secret = False
        if factory is not None:
            is_private = factory not in _EMPTY_FACTORIES
        elif default is MISSING:
            return schema, build, None
        else:
            shown = None if isinstance(default, abc.Iterator) else jsonable(default)
            is_private = is_secret = holds_secret(field.name, shown)
            if not isinstance(default, str | int | float | Enum | list | tuple | dict):
                # A time or a UUID that was made at import differs from process to process.
                is_private |= hasattr(default, "isoformat") or hasattr(default, "urn")
            elif not is_private and shown not in ([], {}):
                schema = schema | {"default": shown}
        if is_private and self._open:
            self.habits.differs_from_json = True
        elif is_private:
            self.habits.private_defaults[field.name] = default if is_secret else MISSING
        return schema, build, factory or (lambda: default)

    def _class(self, annotation: Any, cls: type, args: tuple[Any, ...]) -> Node | None:
        if cls is Context:
            raise ConfigError("a Context must be a parameter of its own.")
        if is_pydantic(cls):
            return pydantic_node(annotation, self._define, self.habits)
        if found := leaf(cls):
            return found
        if record := record_of(cls, self._local_types):
            self.habits.runs_code |= any(hasattr(cls, name) for name in _HOOKS)
            return self._generic(cls, args, partial(self.record, record))
        if cls is tuple and args and args[-1] is not ...:
            return fixed_tuple([self.node(arg) for arg in args])
        if issubclass(cls, abc.Mapping):
            key, item = (*args, Any, Any)[:2]
            keys = self.node(str if key is Any else key)
            return mapping(keys, self._checker(keys), self.node(item))
        if issubclass(cls, abc.Set):
            make: Any = frozenset if cls is frozenset else set
        elif cls in (list, abc.Iterable, abc.Collection, abc.Sequence, abc.MutableSequence):
            make = list
        elif cls is tuple or cls.__name__ == "deque":
            make = cls
        else:
            return None
        return array(make, self.node(args[0] if args else Any))

    def _annotated(self, base: Any, metadata: Iterable[Any]) -> Node:
        facts: dict[str, Any] = {}
        rules = []
        for each in metadata:
            if isinstance(text := getattr(each, "documentation", each), str):
                facts["description"] = text
            elif is_field_info(each):
                facts |= _constraints(each)
                rules += each.metadata
            elif type(each).__module__.startswith(("pydantic", "annotated_types", "msgspec")):
                rules.append(each)
        if any(type(rule) is not msgspec.Meta and _needs_pydantic(rule) for rule in rules):
            node = pydantic_node(Annotated[base, *rules], self._define, self.habits)
            return constrained(node, facts)
        for rule in rules:
            facts |= _constraints(rule)
        return constrained(self.node(base), facts)

    def _generic(self, origin: Any, args: tuple[Any, ...], make: Callable[[], Node]) -> Node:
        given = [self.node(arg) for arg in args]
        outer = self._variables
        self._variables = outer | dict(
            zip(getattr(origin, "__parameters__", ()), given, strict=False)
        )
        for base in getattr(origin, "__orig_bases__", ()):
            inherited = getattr(get_origin(base), "__parameters__", ())
            self._variables |= zip(inherited, map(self.node, get_args(base)), strict=False)
        try:
            return self._define(
                (origin, repr([node.schema for node in given])), origin.__name__, make
            )
        finally:
            self._variables = outer

    def _define(self, key: object, name: str, make: Callable[[], Node]) -> Node:
        """A named type is written out in place, unless it holds itself."""
        if key in self._open:
            if key not in self._cyclic:
                names = (f"{name}{number or ''}" for number in count())
                self._cyclic[key] = next(n for n in names if n not in self._cyclic.values())
            reference = {"$ref": f"#/$defs/{self._cyclic[key]}"}
            return Node(reference, lambda value: self._nodes[key].build(value))
        self._open.add(key)
        node = self._nodes[key] if key in self._cyclic else make()
        self._open.remove(key)
        if key in self._cyclic:
            self._definitions.setdefault(self._cyclic[key], node.schema)
            node = self._nodes[key] = Node({"$ref": f"#/$defs/{self._cyclic[key]}"}, node.build)
        return node

    def _checker(self, node: Node) -> LateChecker:
        """Made on first use, when the definitions are complete."""
        return cache(lambda: Checker(self.standalone(node.schema)))


def _constraints(source: object) -> dict[str, Any]:
    found = {name: getattr(source, name, None) for name in CONSTRAINTS}
    return {name: value for name, value in found.items() if value is not None}


def _needs_pydantic(rule: object) -> bool:
    return type(rule).__module__.startswith("pydantic") or not _constraints(rule)


def _is_described(annotation: Any) -> bool:
    notes = getattr(annotation, "__metadata__", ())
    return any(isinstance(note, str) or getattr(note, "description", None) for note in notes)
