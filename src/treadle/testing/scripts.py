"""What a test says that models will answer, and how that becomes a reply."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from inspect import isawaitable
from typing import Any

from msgspec.structs import replace

from treadle.errors import ConfigError, ModelError
from treadle.models import Request
from treadle.models.adapter import Piece
from treadle.tools.plain import jsonable
from treadle.types import Part, Pricing, Reply, Source, ToolCall, Usage
from treadle.types.data import new_id
from treadle.workflows.flow import tagged

Script = Sequence[Any] | Mapping[str, Sequence[Any]]
"""Replies in order: one list, or a list for each agent's name."""

_NOT_OUTPUT = Part | Reply | Source | Usage | BaseException
_FREE = Reply(usage=Usage(output_tokens=1), pricing=Pricing(input=0, output=0))
"""A reply of unknown cost would stop any agent that has `max_cost`."""


def tool_call(tool: Any, /, **arguments: Any) -> ToolCall:
    """A reply that calls a tool, given by its name or as the function, `Tool` or agent itself."""
    return ToolCall("", name_of(tool), jsonable(arguments))


def name_of(tool: Any) -> str:
    return tool if isinstance(tool, str) else getattr(tool, "name", None) or tool.__name__


def by_name(script: Script, default: str) -> dict[str, list[Any]]:
    """The replies for each name. Those of a plain list are for `default`."""
    named = script if isinstance(script, Mapping) else {default: script}
    for replies in named.values():
        if not isinstance(replies, list | tuple):
            raise ConfigError(
                "A script is a list of replies, or a dict of such lists by agent name. "
                f"Put {replies!r:.80} in a list."
            )
    return {name: list(replies) for name, replies in named.items()}


async def pieces_of(reply: Any, request: Request) -> list[Piece | BaseException]:
    """A scripted reply as a model streams it. An exception is to be raised where it stands."""
    if callable(reply):
        reply = reply(request)
    if isawaitable(reply):
        reply = await reply
    several = isinstance(reply, list | tuple) and any(isinstance(it, _NOT_OUTPUT) for it in reply)
    pieces = [piece for it in (reply if several else [reply]) for piece in _streamed(it, request)]
    return pieces if any(isinstance(it, Usage | Reply) for it in pieces) else [*pieces, _FREE]


def _streamed(item: Any, request: Request) -> Iterator[Piece | BaseException]:
    if isinstance(item, ToolCall) and not item.id:
        yield replace(item, id=f"fake_{new_id()}")
    elif isinstance(item, ModelError):
        error = copy(item)  # It may be raised many times.
        error.retry_after = item.retry_after or 0  # A test has no server to spare.
        yield error
    elif isinstance(item, _NOT_OUTPUT):
        yield item
    else:
        # The output's schema may ask which member of a union it is, or list it as a choice.
        value = (request.output_schema or {}).get("properties", {}).get("value", {})
        if not isinstance(item, str) or item in value.get("enum", ()):
            item = json.dumps(tagged(jsonable(item), item, value), ensure_ascii=False)
        yield from re.findall(r"\s*\S+|\s+", item)
