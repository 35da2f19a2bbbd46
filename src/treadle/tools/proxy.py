"""A tool whose body runs somewhere else."""

from collections.abc import Callable
from functools import cached_property
from inspect import Parameter
from typing import Any, Unpack

from treadle.errors import ConfigError
from treadle.tools.base import Arguments, Facts, Parked, Tool
from treadle.tools.calling import run_body
from treadle.tools.context import Context
from treadle.tools.signature import VARIADIC, is_context, parameters_of


class ProxyTool(Tool):
    """A name, a description and a JSON Schema.

    The callback gets the arguments as a dict, and the `Context` if it takes a second parameter.
    With no callback, a call is parked until a client hands in its result.
    """

    def __init__(
        self,
        name: str,
        description: str,
        parameters: dict[str, Any],
        callback: Callable[..., Any] | None = None,
        **facts: Unpack[Facts],
    ) -> None:
        if callback is not None and not callable(callback):
            raise ConfigError(f"Tool {name!r}: callback must be a function, not {callback!r}.")
        self.name = name
        self.description = description or ""
        self.parameters = {} if parameters is None else parameters
        self.callback = callback
        self._declare(facts)

    async def execute(self, arguments: Arguments, context: Context) -> Any:
        if self.callback is None:
            raise Parked
        return await run_body(self.callback, *self._for_callback(arguments, context))

    def _for_callback(self, arguments: Arguments, context: Context) -> tuple[list[Any], Arguments]:
        if (wanted := self._context_parameter) is None:
            return [arguments], {}
        if wanted.kind is Parameter.POSITIONAL_ONLY:
            return [arguments, context], {}
        return [arguments], {wanted.name: context}

    @cached_property
    def _context_parameter(self) -> Parameter | None:
        assert self.callback is not None
        for parameter in list(parameters_of(self.callback).values())[1:]:
            # One with a default may be a captured variable, as in `lambda args, name=name: ...`.
            named = parameter.name in ("ctx", "context") or is_context(parameter.annotation)
            if (named or parameter.default is Parameter.empty) and parameter.kind not in VARIADIC:
                return parameter
        return None
