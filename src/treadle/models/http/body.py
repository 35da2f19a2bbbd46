"""The body of a request, as one model takes it."""

import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter

from msgspec import Raw
from msgspec.structs import replace

from treadle.errors import ConfigError
from treadle.models.arguments import to_json
from treadle.models.history import LARGE, ONE_OFF, History
from treadle.models.protocols.base import Json, WireProtocol
from treadle.models.providers.target import Target
from treadle.models.providers.thinking import merged, thinking_level
from treadle.models.request import Request, asking_for_output
from treadle.models.schemas import plainly_named, portable, strict_arguments, wire_name, with_types
from treadle.models.toolset import ToolSet
from treadle.types.messages import Message
from treadle.types.settings import Settings, ToolSpec

logger = logging.getLogger("treadle.models")

Body = list[bytes | Raw]
_Terms = tuple[bool, bool, int, bool]
_TOOL_QUIRKS = attrgetter("strict_types", "plain_properties", "strict_tools", "eager_input")
_GAP = Raw(b"\0")  # JSON has this byte nowhere else.


class BodyWriter:
    """Applies a target's quirks to a request, and has the protocol write what is left."""

    def __init__(self, target: Target, protocol: WireProtocol, stream: bool) -> None:
        self.target = target
        self.protocol = protocol
        self.stream = stream
        self._tool_terms: _Terms = _TOOL_QUIRKS(target.quirks)
        self._output: tuple[Json, Json | None] | None = None

    def write(
        self, request: Request, native: Request, tokens: Mapping[str, str] | None = None
    ) -> tuple[Body, str]:
        """The body, and the origin that marks a reply to it. `tokens` are for hosted servers."""
        target, protocol, quirks = self.target, self.protocol, self.target.quirks
        is_explained = request.system != native.system
        request = protocol.resume(request, target)
        settings, origin = request.settings, target.origin
        level = None if settings.thinking is None else thinking_level(settings.thinking)
        level = level and quirks.thinking_levels.get(level, level)
        thinks = quirks.thinks_by_default if level is None else level != "off"
        allowed = ("always",) if thinks else ("always", "without_thinking")

        toolset = ToolSet.of(request.tools)
        tools = toolset.derived(_written_tools, protocol, self._tool_terms)
        if name := request.forced_tool:
            is_own = not settings.hosted_tools or any(it.name == name for it in request.tools)
            name = wire_name(name) if is_own else name
            if quirks.forced_tool in allowed and (is_own or protocol.forces_hosted):
                request = replace(request, forced_tool=name)
            else:
                ask = Message("user", f"Call the tool {name} now.")
                request = replace(request, forced_tool=None, messages=[*request.messages, ask])
        if native.forced_tool and not request.forced_tool:  # Later requests lack the order.
            origin += ONE_OFF
        renames = toolset.real_properties if quirks.plain_properties else None
        history = History.of(request, target, protocol, renames or None)
        if history.system:
            system = "\n\n".join(filter(None, (request.system, *history.system)))
            request = replace(request, system=system)
        if not history.items:
            raise ConfigError("The request has nothing to answer. Give it a message with content.")
        if settings.temperature is not None or settings.top_p is not None:
            request = replace(
                request, settings=self._sampling(settings, quirks.sampling in allowed)
            )
        output = None
        if request.output_schema is not None:
            output = self._output_fields(request.output_schema, bool(request.tools))
            # Servers that only constrain decoding never show the schema to the model.
            if output is None or (quirks.structured_output != "always" and not is_explained):
                request = asking_for_output(request)

        body = protocol.body(request, target, history.items, tools, self.stream)
        if settings.hosted_tools:
            from treadle.models.hosted import with_hosted_tools

            body = with_hosted_tools(body, request, target, protocol, tokens or {})
        thinking = quirks.thinking or protocol.thinking
        added = quirks.fields, thinking.fields(level) if level else None, output, settings.options
        for fields in filter(None, added):
            body = merged(body, fields)
        body = protocol.finish_body(body)
        return _in_pieces(body) if history.has_large_items else [to_json(body)], origin

    def _sampling(self, settings: Settings, accepted: bool) -> Settings:
        if not accepted:
            logger.info(
                "%s refuses temperature and top_p, so they are not sent.", self.target.model
            )
            return replace(settings, temperature=None, top_p=None)
        highest = self.target.quirks.max_temperature
        if highest is not None and (settings.temperature or 0) > highest:
            return replace(settings, temperature=highest)
        return settings

    def _output_fields(self, schema: Json, has_tools: bool) -> Json | None:
        support = self.target.quirks.structured_output
        if support == "never" or (has_tools and support == "without_tools"):
            return None
        cached = self._output
        if cached is None or cached[0] is not schema:
            protocol = self.protocol
            write = protocol.output_fields if support == "always" else protocol.grammar_fields
            cached = self._output = (schema, write(schema))
        return cached[1]


def _written_tools(specs: Sequence[ToolSpec], protocol: WireProtocol, terms: _Terms) -> list[Raw]:
    typed, plain, most_strict, eager = terms
    tools = []
    for spec in specs:
        schema = with_types(portable(spec.parameters)) if typed else portable(spec.parameters)
        schema = plainly_named(schema) if plain else schema
        closed = strict_arguments(schema) if most_strict and protocol.strict_fields else None
        tool = protocol.tool(ToolSpec(wire_name(spec.name), spec.description, closed or schema))
        if closed:
            tool, most_strict = merged(tool, protocol.strict_fields), most_strict - 1
        tools.append(Raw(to_json(tool | protocol.eager_fields if eager else tool)))
    return tools


def _in_pieces(body: Json) -> Body:
    """The body's JSON, in which each large message is a piece of its own, and is not copied."""
    large: list[Raw] = []

    def or_gap(item: object) -> object:
        if type(item) is not Raw or len(item) < LARGE:
            return item
        large.append(item)
        return _GAP

    frame = {k: list(map(or_gap, v)) if type(v) is list else v for k, v in body.items()}
    first, *between = to_json(frame).split(bytes(_GAP))
    return [first, *chain.from_iterable(zip(large, between, strict=True))]
