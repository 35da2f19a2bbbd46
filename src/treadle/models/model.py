"""`Model`: one request to one reply, with its strategy, retries and fallbacks."""

import asyncio
import os
import random
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Annotated, Any, Unpack

import msgspec
from msgspec.structs import replace

from treadle.concurrency.gate import next_ticket
from treadle.errors import ConfigError, ContextOverflow, MediaRefused, ModelError, unknown_name
from treadle.models.adapter import ADAPTERS, AdapterBackend, ModelAdapter, interceptor
from treadle.models.http.auth import Auth
from treadle.models.options import EndpointOptions
from treadle.models.presets import presets
from treadle.models.providers import PROVIDERS, provider_named
from treadle.models.providers.target import Target, find_target, same_server, serves
from treadle.models.providers.thinking import thinking_level
from treadle.models.request import Backend, PreparedRequest, Request
from treadle.models.secrets import hidden, without_secrets
from treadle.models.strategies import Strategy, get_strategy
from treadle.models.throttle import Throttle, shared_throttle
from treadle.types.hosted import HostedTool
from treadle.types.live import Emit, Retrying
from treadle.types.reply import Reply
from treadle.types.settings import ModelRef, Settings, Thinking, WebSearching

_NO_SETTINGS = Settings()
_NATIVE = Strategy()
_OBJECTS = ("api_key", "auth", "ca_file", "fallbacks", "retry_if", "strategy")
"""The options that may hold more than data, which msgspec cannot check."""
_SIGN_INS = frozenset(("api_key", "api_key_env", "auth"))
_Seconds = Annotated[float, msgspec.Meta(ge=0)]


class ModelOptions(EndpointOptions, total=False):
    """The keywords of `Model`. docs/models.md describes each."""

    max_retries: Annotated[int, msgspec.Meta(ge=0)]
    retry_delay: _Seconds
    max_retry_delay: _Seconds
    max_retry_after: _Seconds
    retry_if: Callable[[ModelError], bool] | None
    rate_limit_wait: _Seconds
    max_concurrency: Annotated[int, msgspec.Meta(gt=0)] | None
    strategy: str | Strategy | None
    native_tools: bool | None
    fallbacks: "Sequence[Model | ModelAdapter | str]"
    # The rest are the fields of `Settings`, which checks them.
    temperature: float | None
    top_p: float | None
    max_tokens: int | None
    stop: Sequence[str] | None
    seed: int | None
    thinking: Thinking | None
    web_search: WebSearching | None
    hosted_tools: Sequence[HostedTool] | None
    cache: bool | None
    options: dict[str, Any] | None


_DEFAULTS: ModelOptions = {
    "stream": True,
    "max_retries": 3,
    "retry_delay": 0.5,
    "max_retry_delay": 8,
    "max_retry_after": 120,
    "stall_timeout": 300,
    "max_reply_bytes": 128 << 20,
    "strategy": "auto",
    "fallbacks": (),
}


class Model:
    """A model by name, such as `"claude-sonnet-5-6"` or `"ollama:qwen3:8b"`, or an adapter.

    Building one opens no connection and needs no key. It can serve many requests at once.
    """

    def __init__(self, name: str | ModelAdapter, **options: Unpack[ModelOptions]) -> None:
        given = {key: value for key, value in options.items() if value is not None}
        if isinstance(name, str):
            name = name.strip()
            if name not in ADAPTERS.current and (preset := presets().get(name)):
                base = {key: value for key, value in preset.items() if key != "model"}
                name = preset["model"]
                given = _overridden(name, base, given)
        elif not callable(getattr(name, "stream", None)):
            raise ConfigError(f"A model is a name or a ModelAdapter, not {name!r:.80}.")
        self._source, self._given = name, given
        self._options, self.settings = _checked(given)
        self.fallbacks = tuple(map(as_model, self._options["fallbacks"]))
        self._target: Target | None = None
        adapter = ADAPTERS.current.get(name) if isinstance(name, str) else name
        if isinstance(name, str) and adapter is None:
            try:
                self._target = _target_of(name, given)
            except ConfigError:
                if (adapter := interceptor()) is None:  # Under a test double, any name will do.
                    raise
        self._backend: Backend | None = None
        if self._target:
            self.name = self._target.model
        elif adapter is not None:
            own_name = getattr(adapter, "name", type(adapter).__name__)
            self.name = name if name and isinstance(name, str) else own_name
            self._backend = AdapterBackend(adapter, self.name, self._options.get("pricing"))

    def __repr__(self) -> str:
        provider = self.ref.provider
        return f"Model({f'{provider}:{self.name}' if provider else self.name!r})"

    async def complete(self, request: Request, emit: Emit | None = None) -> Reply:
        """Get one reply. `emit` is called with each live event as it happens."""
        own = self._with_settings(request)
        if (double := interceptor()) is not None:
            pricing = self._options.get("pricing")
            stand_in = AdapterBackend(double, self.name, pricing, explains_output=False)
            return await self._with_retries(stand_in, _NATIVE, own, emit)
        backend, strategy = self.backend, self._strategy(own)
        try:
            try:
                return await self._with_retries(backend, strategy, own, emit)
            except ModelError as error:
                from treadle.models.mending import mended

                send = partial(self._with_retries, emit=emit)
                self._backend, reply = await mended(error, backend, strategy, own, send)
                return reply
        except (ContextOverflow, MediaRefused):
            raise  # The caller can mend these.
        except ModelError as error:
            if not self.fallbacks:
                raise
            failed = error
        for number, fallback in enumerate(self.fallbacks, 1):
            if emit:
                emit(Retrying(number, 0, f"{failed} Falling back to {fallback.name}."))
            try:
                return await fallback.complete(request, emit)
            except (ConfigError, ModelError) as error:
                error.add_note(f"Before that: {failed}")
                if isinstance(error, ConfigError | ContextOverflow | MediaRefused):
                    raise
                failed = error
        raise failed

    async def send_once(self, request: Request) -> Reply:
        """Get one reply with no retry, change or fallback, for a request that has an effect."""
        own, double = self._with_settings(request), interceptor()
        backend = self.backend if double is None else AdapterBackend(double, self.name, None)
        return await (await backend.begin(own, own))(None)

    async def _with_retries(
        self, backend: Backend, strategy: Strategy, request: Request, emit: Emit | None
    ) -> Reply:
        attempt = await backend.begin(strategy.encode(request), request)
        ticket = next_ticket() if (throttle := self._throttle) else 0
        failures = retries = 0
        while True:
            reader = strategy.reader(request, emit)
            if throttle:
                await throttle.enter(ticket)
            try:
                while throttle and throttle.resumes_at > time.monotonic():
                    await asyncio.sleep(throttle.resumes_at - time.monotonic())
                reply = await attempt(reader.feed if reader else emit)
                if throttle:
                    throttle.served()
                return reader.finish(reply) if reader else reply
            except ModelError as error:
                if (wait := self._wait_after(error, failures)) is None:
                    raise
                if not (queues := self._queues_after(error, wait)):
                    retries += 1
                if retries > self._options["max_retries"]:
                    raise
                failures += 1
                if emit:
                    emit(Retrying(failures, wait, str(error)))
            finally:
                if throttle:
                    throttle.leave()
            if not queues:
                await asyncio.sleep(wait)

    def _wait_after(self, error: ModelError, earlier: int) -> float | None:
        """Seconds until the next attempt, or `None` if none should be made."""
        options, asked = self._options, error.retry_after
        retry_if = options.get("retry_if") if type(error) is ModelError else None
        if not (retry_if(error) if retry_if else error.retryable):
            return None
        delay = min(options["retry_delay"] * 2.0 ** min(earlier, 30), options["max_retry_delay"])
        if asked is None:
            return delay * random.uniform(0.5, 1)
        if asked > options["max_retry_after"]:
            return None
        if error.status == 429 and earlier:  # These go uncounted, so they must not be a busy loop.
            asked = max(asked, delay / 2)
        return asked * random.uniform(1, 1.1)

    def _queues_after(self, error: ModelError, wait: float) -> bool:
        """Whether the request goes back in line, which uses up none of its retries."""
        is_eager = self.fallbacks or not self._options["max_retries"]
        patience = self._options.get("rate_limit_wait", 0 if is_eager else 90)
        if not (error.status == 429 and patience and self._throttle):
            return False
        return self._throttle.refused(wait, error.retry_after is not None, patience)

    @cached_property
    def _throttle(self) -> Throttle | None:
        most = self._options.get("max_concurrency")
        if not (target := self._target):
            return Throttle(most) if most else None
        # A provider keeps its limits for each key and model.
        terms = list(map(self._given.get, (*sorted(_SIGN_INS), "headers", "rate_limit_wait")))
        return shared_throttle((target.base_url, target.model, terms), most)

    def prepare(self, request: Request) -> PreparedRequest:
        """The exact request that `complete` would send, less its secrets. Nothing is sent."""
        request = replace(request, settings=hidden(self.settings | request.settings))
        return self.backend.prepare(self._strategy(request).encode(request), request)

    def _with_settings(self, request: Request) -> Request:
        if self.settings == _NO_SETTINGS:
            return request
        return replace(request, settings=self.settings | request.settings)

    def _strategy(self, request: Request) -> Strategy:
        chosen = request.strategy if request.strategy not in (None, "auto") else self.strategy
        return get_strategy(chosen) if isinstance(chosen, str) else chosen

    @cached_property
    def strategy(self) -> Any:
        """The model's own strategy, with `auto` resolved."""
        if self._options["strategy"] != "auto":
            return self._options["strategy"]
        quirks = self._target.quirks if self._target else None
        native = self._options.get("native_tools")
        if (not quirks or quirks.native_tools) if native is None else native:
            return "native"
        return "constrained" if quirks and quirks.structured_output != "never" else "xml"

    @property
    def backend(self) -> Backend:
        """What sends its requests: an HTTP endpoint or an adapter."""
        if self._backend is None:
            assert self._target
            endpoint = resolve_name(self._target.provider.endpoint)
            self._backend = endpoint(self._target, self._options)
        return self._backend

    @cached_property
    def ref(self) -> ModelRef:
        """How a log names this model, with no secrets."""
        if (target := self._target) is None:
            return ModelRef(self.name)
        url = without_secrets(target.base_url)
        return ModelRef(target.model, target.provider.name, target.protocol, url)

    @classmethod
    def from_ref(cls, ref: ModelRef) -> "Model":
        """The model that a log names. A log cannot direct a provider's key to another host."""
        row = provider_named(ref.provider)
        foreign = row and ref.base_url and not serves(row, ref.base_url)
        return cls(
            f"{ref.provider}:{ref.name}" if ref.provider else ref.name,
            protocol=ref.protocol or None,
            base_url=ref.base_url or None,
            api_key="" if foreign else None,
        )

    def replace(self, **options: Unpack[ModelOptions]) -> "Model":
        """A copy with these options changed. Keys and headers stay with their own host."""
        changes: Any = {key: value for key, value in options.items() if value is not None}
        if self._target and isinstance(self._source, str):
            return Model(self._source, **_overridden(self._source, self._given, changes))
        return Model(self._source, **(self._given | changes))

    @property
    def declared_window(self) -> int | None:
        """The context window, if it is known without a look-up."""
        served = self._backend.context_window if self._backend else None
        return self._options.get("context_window") or served

    @property
    def context_window(self) -> int | None:
        """In tokens: as given, else as listed. The first look-up takes about half a second."""
        if self.declared_window or not self._is_listable():
            return self.declared_window
        from treadle.types.list_prices import list_window

        return list_window(self.name, self.ref.provider)

    @property
    def has_price(self) -> bool:
        """Whether its replies, and those of its fallbacks, can be priced."""
        target = self._target
        priced = bool(
            self._options.get("pricing")
            or (target and (target.provider.pricing or target.quirks.reports_cost))
        )
        if not priced and self._is_listable():
            from treadle.types.list_prices import is_listed

            priced = is_listed(self.name, self.ref.provider)
        return priced and all(fallback.has_price for fallback in self.fallbacks)

    def _is_listable(self) -> bool:
        """No list knows an adapter, or what a user's own server runs."""
        row = self._target.provider if self._target else None
        return row is not None and (row.needs_key or not row.name)

    async def aclose(self) -> None:
        """Close connections that no other model uses. The model can still be used afterwards."""
        for backend in (self._backend, *self.fallbacks):
            if backend:
                await backend.aclose()


def as_model(model: Model | ModelAdapter | str | None) -> Model:
    """With `None`: `TREADLE_MODEL`, the first provider whose key is set, or the embedded model."""
    if isinstance(model, Model):
        return model
    return Model(_default_model() if model is None else model)


def _default_model() -> str:
    if name := os.environ.get("TREADLE_MODEL", "").strip():
        return name
    for row in PROVIDERS.current.values():
        if row.default_model and row.key_from_environment():
            return f"{row.name}:{row.default_model}"
    return "local:" if find_spec("xllamacpp") else ""


def _target_of(name: str, options: dict[str, Any]) -> Target:
    return find_target(name, *map(options.get, ("provider", "protocol", "base_url")))


def _overridden(name: str, base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, less the credentials that were meant for another host."""
    if signs_in := not _SIGN_INS.isdisjoint(changes):
        base = {key: value for key, value in base.items() if key not in _SIGN_INS}
    if "base_url" not in changes and "provider" not in changes:
        return base | changes
    before, after = _target_of(name, base), _target_of(name, base | changes)
    if same_server(before.base_url, after.base_url):
        return base | changes
    secret = (*_SIGN_INS, "headers", "mcp_tokens")
    kept = {key: value for key, value in base.items() if key not in secret}
    chosen = signs_in or "provider" in changes or serves(after.provider, after.base_url)
    return kept | ({} if chosen else {"api_key": ""}) | changes


class _Unshown(dict[str, Any]):
    def __repr__(self) -> str:
        return "{...}"  # Keys, headers and proxies hold secrets, and crash reports show variables.


def _checked(given: dict[str, Any]) -> tuple[ModelOptions, Settings]:
    """The options with their defaults, each of the type that `ModelOptions` declares."""
    types = ModelOptions.__annotations__
    for key in given.keys() - types.keys():
        raise ConfigError(unknown_name("model option", key, types))
    values: Any = _Unshown(_DEFAULTS | given)
    for key in ("stop", "fallbacks", "hosted_tools"):
        if key in values and not isinstance(values[key], list | tuple):
            values[key] = (values[key],)
    if "hosted_tools" in values:  # As data, their fields are checked too.
        values["hosted_tools"] = msgspec.to_builtins(values["hosted_tools"], enc_hook=repr)
    if isinstance(values.get("thinking"), str):
        values["thinking"] = thinking_level(values["thinking"].strip().lower())
    if "auth" in given and (not isinstance(given["auth"], Auth) or given.get("api_key")):
        raise ConfigError("auth= takes an instance of a subclass of Auth, in place of api_key=.")
    if not isinstance(api_key := given.get("api_key", ""), str) and not callable(api_key):
        raise ConfigError("api_key= takes the key as text, or a function that returns it.")
    if not callable(given.get("retry_if", bool)):
        raise ConfigError("retry_if= takes a function from a ModelError to True or False.")
    for name in given.keys() - {*_OBJECTS, *Settings.__struct_fields__}:
        values[name] = _converted(given[name], types[name], f"The model option {name}")
    return values, _converted(values, Settings, "A model option")


def _converted(value: object, kind: Any, subject: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{subject} is wrong: {error}") from None
