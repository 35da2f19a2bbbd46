"""A function as a tool."""

from collections.abc import Callable
from dataclasses import MISSING
from functools import cached_property, partial
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from treadle.errors import ConfigError
from treadle.tools.base import Facts, Tool, snake_case
from treadle.tools.signature import layers, qualified_name

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")


class FunctionTool(Tool, Generic[P, R]):
    """What `tool` returns. It can still be called as the function could."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None = None,
        description: str | None = None,
        **facts: Unpack[Facts],
    ) -> None:
        if isinstance(function, staticmethod | classmethod):
            kind = type(function).__name__
            raise ConfigError(f"{qualified_name(function)}: put @{kind} above @tool, not below.")
        if not callable(function):
            raise ConfigError(
                f"{function!r} is not a tool. Give a function, a Tool or a ProxyTool. "
                "To name a tool, write @tool(name=...)."
            )
        self.run = self.__wrapped__ = function
        self.name = self.__name__ = _name_of(function) if name is None else name
        self.__doc__ = function.__doc__
        if description is not None:
            self.description = description
        self._options = (self.name, description, facts)
        self._declare(facts)

    @cached_property
    def description(self) -> str:
        return self._signature.description

    @property
    def origin(self) -> str:
        return qualified_name(self.run)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.run(*args, **kwargs)  # type: ignore[no-any-return]

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(
        self: "FunctionTool[Concatenate[Any, Rest], R]", instance: object, owner: type
    ) -> "FunctionTool[Rest, R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        # A tool that was defined outside a class is only kept in this one.
        scope = getattr(self.run, "__qualname__", "").rpartition(".")[0]
        is_method = scope and not scope.endswith("<locals>") and type(self.run) is not MethodType
        if instance is None or not is_method:
            return self
        name, description, facts = self._options
        return FunctionTool(MethodType(self.run, instance), name, description, **facts)


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> FunctionTool[P, R]: ...


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **facts: Unpack[Facts],
) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **facts: Unpack[Facts]
) -> _Decorator: ...
def tool(
    function: Any = MISSING,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **facts: Unpack[Facts],
) -> Any:
    """Add facts to a function: `@tool(approval=True)`, or `tool(function, read_only=True)`."""
    if function is MISSING:
        return partial(tool, name=name, description=description, **facts)
    if declared := next((it for it in layers(function) if isinstance(it, FunctionTool)), None):
        # Renaming or wrapping a tool must not shed its need for approval.
        old_name, old_description, old_facts = declared._options
        name, description = name or old_name, description or old_description
        facts = old_facts | facts
        function = declared.run if function is declared else function
    return FunctionTool(function, name, description, **facts)


def as_tool(source: object) -> Tool:
    """Take a `Tool`, a subclass of it, a function, a bound method, a partial or any callable."""
    if isinstance(source, Tool):
        return source
    if isinstance(source, type) and issubclass(source, Tool):
        try:
            return source()
        except TypeError as error:
            raise ConfigError(f"Give an instance of {source.__qualname__}: {error}") from error
    return tool(source)  # type: ignore[call-overload,no-any-return]


def _name_of(function: Callable[..., Any]) -> str:
    function = next(it for it in layers(function) if not isinstance(it, partial))
    name = getattr(function, "__name__", None) or snake_case(type(function).__name__)
    if name == "<lambda>":
        raise ConfigError(
            f"{qualified_name(function)} has no name. Write tool(lambda ..., name=...), or a def."
        )
    return name
