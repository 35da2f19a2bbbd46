"""Gives an approval predicate or a reconcile function what its parameters ask for."""

from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Any

from treadle.errors import ConfigError, unknown_name
from treadle.tools.calling import run_body
from treadle.tools.context import Context
from treadle.tools.signature import is_context, parameters_of

Getter = Callable[[dict[str, Any], Context], Any]


class Binding:
    """A parameter gets the tool's argument of that name, the `Context`, or all the arguments."""

    def __init__(
        self, function: Callable[..., Any], names: Collection[str], *, owner: str, instance: object
    ) -> None:
        self._function = function
        self._positional: list[Getter] = []
        self._named: dict[str, Getter] = {}
        self._takes_the_rest = False
        for name, parameter in parameters_of(function).items():
            if parameter.kind in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL):
                self._takes_the_rest |= parameter.kind is Parameter.VAR_KEYWORD
                continue
            getter = _getter(parameter, names, instance)
            if getter is None:
                # Were it handed all of them, `lambda curency: curency == "EUR"` would never ask.
                raise ConfigError(
                    f"{owner}: {unknown_name('parameter', name, names)} "
                    "It may also take `context`, and `arguments` for all of them as a dict."
                )
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                self._positional.append(getter)
            else:
                self._named[name] = getter

    async def __call__(self, arguments: dict[str, Any], context: Context) -> Any:
        args = [get(arguments, context) for get in self._positional]
        kwargs = {name: get(arguments, context) for name, get in self._named.items()}
        if self._takes_the_rest:
            kwargs = arguments | kwargs
        return await run_body(self._function, args, kwargs, drain=False)


def _getter(parameter: Parameter, names: Collection[str], instance: object) -> Getter | None:
    name = parameter.name
    default = None if parameter.default is Parameter.empty else parameter.default
    if is_context(parameter.annotation) or (name in ("ctx", "context") and name not in names):
        return lambda _, context: context
    if name in names:
        return lambda arguments, _: arguments.get(name, default)
    if name in ("arguments", "args", "_"):
        return lambda arguments, _: dict(arguments)
    if name == "self":
        return lambda *_: instance
    return None if parameter.default is Parameter.empty else lambda *_: default
