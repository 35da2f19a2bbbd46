"""A model behind HTTP: its key, the exact request, and one attempt at a reply."""

import logging
from collections.abc import Sequence
from functools import cached_property
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

from msgspec import Raw, ValidationError, json
from msgspec.structs import replace

from treadle.errors import ConfigError, MediaRefused, ModelError
from treadle.models.backend import Attempt, Backend, PreparedRequest, asking_for_output
from treadle.models.builder import ReplyBuilder
from treadle.models.encoding import Piece, in_pieces, to_json
from treadle.models.failures import unreadable
from treadle.models.history import ONE_OFF, History
from treadle.models.offers import once_an_offer
from treadle.models.options import Options
from treadle.models.protocols import get_protocol
from treadle.models.protocols.base import Json, WireProtocol
from treadle.models.quirks import merged, thinking_level
from treadle.models.request import Request
from treadle.models.schemas import portable, wire_name, with_types
from treadle.models.target import SECRET_NAME, Target, secrets_in, without_secrets
from treadle.types.live import Emit
from treadle.types.messages import File, Image, Message, ToolResult
from treadle.types.reply import Reply
from treadle.types.settings import Settings, ToolSpec

if TYPE_CHECKING:
    from treadle.models.transport import Route

logger = logging.getLogger("treadle.models")


class _ToolSet:
    """Tools as a protocol writes them."""

    def __init__(self, specs: Sequence[ToolSpec], protocol: WireProtocol, typed: bool) -> None:
        self.real_names = {wire_name(spec.name): spec.name for spec in specs}
        self.encoded = []
        for spec in specs:
            schema = with_types(portable(spec.parameters)) if typed else portable(spec.parameters)
            adapted = ToolSpec(wire_name(spec.name), spec.description, schema)
            self.encoded.append(Raw(to_json(protocol.tool(adapted))))


_tool_set = once_an_offer(_ToolSet)


class Endpoint(Backend):
    def __init__(self, target: Target, options: Options) -> None:
        self.target = target
        self.options = options
        self.protocol = get_protocol(target.protocol)
        self._route: Route | None = None
        self._secrets: list[str] = []
        self._output: tuple[Json, Json | None] | None = None

    def prepare(self, request: Request, native: Request) -> PreparedRequest:
        body, _, _ = self._encode(request, native)
        headers = {
            name: value for name, value in self._headers.items() if not SECRET_NAME.search(name)
        }
        url = without_secrets(self._url(self.target.base_url))
        return PreparedRequest(url, headers, json.decode(b"".join(body)))

    async def begin(self, request: Request, native: Request) -> Attempt:
        route = self._route or await self._connect()
        body, tools, origin = self._encode(request, native)
        target = self.target
        pricing = self.options.pricing or target.provider.pricing

        async def attempt(emit: Emit | None) -> Reply:
            reply = ReplyBuilder(emit, tools.real_names, bool(request.settings.web_search))
            parser = self.protocol.parser(reply)
            try:
                await route.exchange(parser).run(body)
                parser.finish()
                if not target.quirks.reports_cost:  # Elsewhere the unit is anyone's guess.
                    reply.billed = None
                return reply.build(target.model, target.provider.name, origin, pricing)
            except ModelError as error:
                failed = self._attributed(error, request)
            except (AttributeError, TypeError, ValidationError) as error:
                if not _arose_in_reading(error):
                    raise
                failed = self._attributed(unreadable(error), request)
            raise failed  # Out here it has no context, in which a key could still be found.

        return attempt

    async def aclose(self) -> None:
        if self._route:
            from treadle.models.pool import release

            await release(self._route)

    def _encode(self, request: Request, native: Request) -> tuple[list[Piece], _ToolSet, str]:
        target, protocol, quirks = self.target, self.protocol, self.target.quirks
        is_explained = request.system != native.system
        request = protocol.resume(request, target)
        settings, origin = request.settings, target.origin
        level = thinking_level(settings.thinking)
        thinks = quirks.thinks_by_default if level is None else level != "off"
        allowed = ("always",) if thinks else ("always", "without_thinking")

        tools = _tool_set(request.tools, protocol, quirks.strict_types)
        if request.forced_tool:
            name = wire_name(request.forced_tool)
            if quirks.forced_tool in allowed:
                request = replace(request, forced_tool=name)
            else:
                ask = Message("user", f"Call the tool {name} now.")
                request = replace(request, forced_tool=None, messages=[*request.messages, ask])
        if native.forced_tool and not request.forced_tool:  # Words that later requests lack.
            origin += ONE_OFF
        history = History.of(request, target, protocol)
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

        body = protocol.body(request, target, history.items, tools.encoded, self.options.stream)
        thinking = quirks.thinking or protocol.thinking
        for fields in (quirks.fields, level and thinking.fields(level), output, settings.options):
            if fields:
                body = merged(body, fields)
        body = protocol.finish_body(body)
        return in_pieces(body) if history.has_large_items else [to_json(body)], tools, origin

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
        if support == "without_tools" and self.target.protocol == "openai-chat":
            # These servers compile any schema to a grammar, so it goes as it is.
            described = {"name": "output", "schema": schema}
            return {"response_format": {"type": "json_schema", "json_schema": described}}
        cached = self._output
        if cached is None or cached[0] is not schema:
            cached = self._output = (schema, self.protocol.output_fields(schema))
        return cached[1]

    @cached_property
    def _headers(self) -> dict[str, str]:
        provider = self.target.provider
        own = provider.headers if self.target.protocol == provider.protocol else {}
        basic = {"Content-Type": "application/json", "User-Agent": "treadle"}
        return _overlaid(basic | self.protocol.headers() | own, self.options.headers or {})

    def _url(self, base_url: str) -> str:
        address, _, query = base_url.partition("?")
        url = address.rstrip("/") + self.protocol.path(self.target.model, self.options.stream)
        return f"{url}{'&' if '?' in url else '?'}{query}" if query else url

    async def _connect(self) -> "Route":
        from treadle.models.transport import Route

        options, provider, base_url = self.options, self.target.provider, self.target.base_url
        if provider.name == "local" and not base_url:
            from treadle.models.local import serve

            server = await serve(self.target.model, options.context_window)
            base_url, key, self.context_window = (
                server.base_url,
                server.api_key,
                server.context_window,
            )
        elif not base_url:
            variable = f"Set {provider.url_variable}, or give" if provider.url_variable else "Give"
            raise ConfigError(f"{provider.name} has no address. {variable} base_url=.")
        else:
            key = self._key()
        if not key:
            key_headers = {}
        elif provider.key_header:
            bearer = provider.key_header == "Authorization"
            key_headers = {provider.key_header: f"Bearer {key}" if bearer else key}
        else:
            key_headers = self.protocol.key_headers(key)
        headers = _overlaid(key_headers, self._headers)
        for name, value in headers.items():
            if not (name + value).isprintable():
                raise ConfigError(
                    f"The header {name!r}, or the key in it, has a control character."
                )
        secrets = [
            value.split(" ")[-1] for name, value in headers.items() if SECRET_NAME.search(name)
        ]
        secrets += secrets_in(base_url)
        self._secrets = [secret for secret in secrets if len(secret) >= 6]
        self._route = Route(
            self._url(base_url),
            headers,
            stall_timeout=options.stall_timeout,
            max_bytes=options.max_reply_bytes,
            proxy=options.proxy,
            ca_file=options.ca_file,
        )
        return self._route

    def _key(self) -> str:
        options, provider = self.options, self.target.provider
        if options.api_key is not None:
            return options.api_key.strip()
        if options.api_key_env:
            provider = replace(provider, key_variables=(options.api_key_env,), needs_key=True)
        key = provider.key_from_environment()
        in_headers = any(map(SECRET_NAME.search, options.headers or ()))
        if not key and provider.needs_key and provider.key_variables and not in_headers:
            variables = " or ".join(provider.key_variables)
            raise ConfigError(
                f"{self.target.model} needs a key. Set {variables}, or give api_key=."
            )
        return key

    def _attributed(self, error: ModelError, request: Request) -> ModelError:
        """The error with its source named, and with no key, since some servers quote it."""
        message, kind, retryable = error.message, type(error), error.retryable
        for secret in self._secrets:
            message = message.replace(secret, "[key]")
        if kind is MediaRefused and not _has_media(request):
            kind, retryable = ModelError, error.status in (200, 500)
        source = ":".join(filter(None, (self.target.provider.name, self.target.model)))
        if error.status not in (None, 200):
            source += f" answered HTTP {error.status}"
        if error.status == 401:
            self._route = None  # The next request reads the key again.
            variables = self.options.api_key_env or " or ".join(self.target.provider.key_variables)
            given = self.options.api_key is not None or not variables
            source += f" (check {'api_key' if given else variables})"
        return kind(
            message,
            status=error.status,
            retryable=retryable,
            retry_after=error.retry_after,
            source=source,
        )


def _arose_in_reading(error: Exception) -> bool:
    """Whether the response is to blame, and not a listener that was called on the way."""
    modules = (frame.f_globals["__name__"] for frame, _ in walk_tb(error.__traceback__))
    return all(module.startswith(("treadle.models", "treadle.types")) for module in modules)


def _overlaid(headers: dict[str, str], others: dict[str, str]) -> dict[str, str]:
    replaced = {name.lower() for name in others}
    return {name: value for name, value in headers.items() if name.lower() not in replaced} | others


def _has_media(request: Request) -> bool:
    parts: list[Any] = [part for message in request.messages for part in message.parts]
    parts += [each for part in parts if type(part) is ToolResult for each in part.content]
    return any(isinstance(part, Image | File) for part in parts)
