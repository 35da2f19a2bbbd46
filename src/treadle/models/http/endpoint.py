"""A model behind HTTP: its address, its key, and one attempt at a reply."""

import asyncio
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

from msgspec import ValidationError, json
from msgspec.structs import replace

from treadle.errors import ConfigError, MediaRefused, ModelError, TreadleError
from treadle.models.builder import ReplyBuilder
from treadle.models.failures import unreadable
from treadle.models.http.auth import KeyAuth, overlaid
from treadle.models.http.body import Body, BodyWriter
from treadle.models.options import EndpointOptions
from treadle.models.protocols import get_protocol
from treadle.models.providers.target import Target
from treadle.models.request import Attempt, Backend, PreparedRequest, Request
from treadle.models.secrets import SECRET_NAME, secrets_in, without_secrets
from treadle.models.toolset import ToolSet
from treadle.types.live import Emit
from treadle.types.messages import media_in
from treadle.types.reply import Reply

if TYPE_CHECKING:
    from treadle.models.http.transport import Route


class Endpoint(Backend):
    """Sends one model's requests. A provider's row may name a subclass."""

    default_auth: Any = None
    """Gives the `Auth` that all of a provider's models share when they have no key."""

    def __init__(self, target: Target, options: EndpointOptions) -> None:
        self.target = target
        self.options = options
        self.protocol = get_protocol(target.protocol)
        self.writer = BodyWriter(target, self.protocol, options["stream"])
        key = options.get("api_key")
        self.auth = KeyAuth(key, self._key_headers) if callable(key) else options.get("auth")
        self._route: Route | None = None
        self._fixed_headers: dict[str, str] = {}

    def with_target(self, target: Target) -> Self:
        """A copy that writes its requests for `target`, and signs in as this one does."""
        other = copy(self)
        other.target, other.protocol, other._route = target, get_protocol(target.protocol), None
        other.writer = BodyWriter(target, other.protocol, self.options["stream"])
        return other

    def prepare(self, request: Request, native: Request) -> PreparedRequest:
        body, _ = self.writer.write(request, native)
        headers = self.protocol.hosted_headers(self._headers, request.settings)
        headers = {k: v for k, v in headers.items() if not SECRET_NAME.search(k)}
        url = without_secrets(self._url(self.target.base_url))
        return PreparedRequest(url, headers, json.decode(b"".join(body)))

    async def begin(self, request: Request, native: Request) -> Attempt:
        route = self._route or await self._connect()
        body, origin = self.writer.write(request, native, self.options.get("mcp_tokens"))
        return partial(self._attempt, route, request, body, origin)

    async def _attempt(
        self,
        route: "Route",
        request: Request,
        body: Body,
        origin: str,
        emit: Emit | None,
        renews: bool = True,
    ) -> Reply:
        target, tools, headers = self.target, ToolSet.of(request.tools), self._fixed_headers
        if self.auth:
            headers = await self.signed_headers("POST", str(route.url), body)
        if request.settings.hosted_tools:
            headers = self.protocol.hosted_headers(headers, request.settings)
        renames = tools.real_properties if target.quirks.plain_properties else None
        searching = bool(request.settings.web_search)
        reply = ReplyBuilder(emit, tools.real_names, searching, tools.parameterless, renames)
        parser = self.protocol.parser(reply)
        try:
            await route.exchange(parser).run(headers, body)
            parser.finish()
            if not target.quirks.reports_cost:  # Elsewhere the unit is anyone's guess.
                reply.billed = None
            pricing = self.options.get("pricing") or target.provider.pricing
            return reply.build(target.model, target.provider.name, origin, pricing)
        except (ModelError, AttributeError, TypeError, ValidationError) as error:
            if error is reply.listener_error:
                raise
            failed = error if isinstance(error, ModelError) else unreadable(error)
        is_stale = failed.status == 403 and "security token" in failed.message  # AWS's 401.
        if self.auth and renews and (failed.status == 401 or is_stale):
            self.auth.refused(headers)
            return await self._attempt(route, request, body, origin, emit, renews=False)
        # Raised out here, the error has no context in which a key could still be found.
        raise self._attributed(failed, request, headers)

    async def aclose(self) -> None:
        if self._route:
            from treadle.models.http.pool import release

            await release(self._route)

    async def address_and_key(self) -> tuple[str, str]:
        """The base URL, and the key that every request carries. The key may be empty."""
        options, provider = self.options, self.target.provider
        if not (url := self.target.base_url):
            variable = f"Set {provider.url_variable}, or give" if provider.url_variable else "Give"
            raise ConfigError(f"{provider.name} has no address. {variable} base_url=.")
        if self.auth:
            return url, ""
        if isinstance(key := options.get("api_key"), str):
            return url, key.strip()
        if own := options.get("api_key_env"):
            provider = replace(provider, key_variables=(own,), needs_key=True)
        key = provider.key_from_environment()
        in_headers = any(map(SECRET_NAME.search, options.get("headers") or ()))
        if self.default_auth and not (key or own or in_headers):
            self.auth = self.default_auth()
        elif not key and provider.needs_key and provider.key_variables and not in_headers:
            variables = " or ".join(provider.key_variables)
            raise ConfigError(
                f"{self.target.model} needs a key. Set {variables}, or give api_key=."
            )
        return url, key

    async def signed_headers(self, method: str, url: str, body: Body) -> dict[str, str]:
        """The headers of one attempt. If signing in fails or stalls, the attempt has failed."""
        headers = self._fixed_headers
        if not self.auth:
            return headers
        try:
            async with asyncio.timeout(self.options["stall_timeout"]):
                added = await self.auth.sign(method, url, dict(headers), b"".join(body))
        except TreadleError:
            raise
        except Exception as error:
            problem = f"Signing in for {self.target.model} failed ({type(error).__name__})."
            raise ModelError(problem, retryable=True) from error
        return overlaid(headers, added)

    @cached_property
    def _headers(self) -> dict[str, str]:
        provider = self.target.provider
        own = provider.headers if self.target.protocol == provider.protocol else {}
        basic = {"Content-Type": "application/json", "User-Agent": "treadle"}
        return overlaid(basic | self.protocol.headers() | own, self.options.get("headers") or {})

    def _key_headers(self, key: str) -> dict[str, str]:
        if not (name := self.target.provider.key_header):
            return self.protocol.key_headers(key)
        return {name: f"Bearer {key}" if name == "Authorization" else key}

    def _url(self, base_url: str) -> str:
        address, _, query = base_url.partition("?")
        url = address.rstrip("/") + self.protocol.path(self.target.model, self.options["stream"])
        return f"{url}{'&' if '?' in url else '?'}{query}" if query else url

    async def _connect(self) -> "Route":
        from treadle.models.http.transport import Route

        base_url, key = await self.address_and_key()
        keyed = overlaid({}, self._key_headers(key)) if key else {}
        self._fixed_headers = overlaid(keyed, self._headers)
        self._route = Route(self._url(base_url), self.protocol, self.options)
        return self._route

    def _attributed(self, error: ModelError, request: Request, sent: dict[str, str]) -> ModelError:
        """The error with its source named, and with no key, since some servers quote it."""
        message, kind, retryable = error.message, type(error), error.retryable
        secrets = [v for k, v in sent.items() if SECRET_NAME.search(k) or k not in self._headers]
        secrets += (self.options.get("mcp_tokens") or {}).values()
        secrets += secrets_in(self.target.base_url, request.settings)
        for secret in (it.split(" ")[-1] for it in secrets):  # Without a scheme such as "Bearer"
            message = message.replace(secret, "[key]") if len(secret) >= 6 else message
        if kind is MediaRefused and not any(map(media_in, request.messages)):
            kind, retryable = ModelError, error.status in (200, 500)
        source = ":".join(filter(None, (self.target.provider.name, self.target.model)))
        if error.status not in (None, 200):
            source += f" answered HTTP {error.status}"
        if error.status == 401:
            self._route = None  # The next request reads the key again.
            given = (name for name in ("auth", "api_key") if name in self.options)
            variables = " or ".join(self.target.provider.key_variables) or "api_key"
            variables = "your sign-in" if self.auth else variables
            source += f" (check {next(given, self.options.get('api_key_env') or variables)})"
        return kind(
            message,
            status=error.status,
            retryable=retryable,
            retry_after=error.retry_after,
            source=source,
        )
