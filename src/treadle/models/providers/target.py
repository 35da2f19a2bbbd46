"""From a model's name and options to the place that serves it."""

import os
import re
from urllib.parse import urlsplit

from msgspec.structs import replace

from treadle.errors import ConfigError, unknown_name
from treadle.models.protocols import check_protocol, get_protocol
from treadle.models.providers import PROVIDERS, UNLISTED, Provider, Quirks, provider_named
from treadle.models.secrets import without_secrets
from treadle.types.data import Data

# Many programs use these ports, so they say nothing about the provider.
_COMMON_HOSTS = ("localhost:8000", "localhost:8080")
_MAKERS = {"anthropic": "anthropic", "gemini": "gemini", "openai-responses": "openai"}
_MAKERS_RULES = ("thinks_by_default", "plain_properties")
_STRICTNESS = ("always", "without_thinking", "never").index


class Target(Data, frozen=True):
    """One model, at the place that serves it."""

    model: str
    """The name that the provider knows."""
    provider: Provider
    protocol: str
    base_url: str
    quirks: Quirks
    origin: str
    """Marks replies, so that their opaque state goes back only to where it came from."""


def find_target(name: str, provider: str | None, protocol: str | None, url: str | None) -> Target:
    row = None
    if provider and not (row := provider_named(provider)):
        raise ConfigError(unknown_name("provider", provider, PROVIDERS.current))
    prefix, colon, rest = name.partition(":")
    if colon and (prefixed := provider_named(prefix)) and row in (None, prefixed):
        row, name = prefixed, rest
    if url:
        _check_url(url, "base_url")
    if not (name or row or url):
        raise ConfigError(
            "No model is named. Name one, set TREADLE_MODEL, set a key such as ANTHROPIC_API_KEY "
            "or OPENAI_API_KEY, or install treadle[local] for a small model that runs on this "
            "machine."
        )
    row = row or (_provider_at(url) if url else _provider_of(name))
    if not name and row.needs_model and not (name := row.default_model):
        raise ConfigError(f"No model is named. Write '{row.name or 'PROVIDER'}:MODEL'.")
    if not url and (url := os.environ.get(row.url_variable, "").strip()):
        _check_url(url, row.url_variable)
    url = url or row.base_url
    if row.default_path and url and not urlsplit(url).path.strip("/"):
        url = urlsplit(url)._replace(path=row.default_path).geturl()
    if "claude" in name.lower() or "/anthropic" in urlsplit(url).path:
        protocol = protocol or row.claude_protocol
    is_chat = row.chat_urls and re.search(row.chat_urls, url)
    protocol = protocol.lower() if protocol else "openai-chat" if is_chat else row.protocol
    check_protocol(protocol)
    origin = f"{protocol} {row.name or host_of(url)} {name}"
    quirks = row.quirks_of(name)
    if row is UNLISTED and (maker := _MAKERS.get(protocol)):
        # A gateway passes thinking fields on, so they are those of the protocol's own provider.
        quirks = replace(quirks, thinking=PROVIDERS.current[maker].quirks_of(name).thinking)
    elif protocol != row.protocol:
        quirks = replace(quirks, thinking=None, fields={})
    is_self_hosted = row.name and not row.needs_key
    if not is_self_hosted and not (row.models and re.match(row.models, name, re.IGNORECASE)):
        quirks = _with_own_rules(quirks, name, protocol)
    return Target(name, row, protocol, url.rstrip("/"), quirks, origin)


def _with_own_rules(quirks: Quirks, name: str, protocol: str) -> Quirks:
    """A host's quirks for a model that another company made, whose rules follow it there."""
    own = UNLISTED.quirks_of(name)
    quirks = replace(
        quirks,
        sampling=max(quirks.sampling, own.sampling, key=_STRICTNESS),
        forced_tool=max(quirks.forced_tool, own.forced_tool, key=_STRICTNESS),
        strict_types=quirks.strict_types or own.strict_types,
    )
    for maker in (PROVIDERS.current["anthropic"], PROVIDERS.current["gemini"]):
        if maker.models and re.search(maker.models, name, re.IGNORECASE):
            own = maker.quirks_of(name)
            quirks = replace(quirks, **{rule: getattr(own, rule) for rule in _MAKERS_RULES})
            if not protocol.startswith("openai"):  # The others pass its own thinking fields on.
                thinking = own.thinking or get_protocol(maker.protocol).thinking
                most = min(quirks.strict_tools, own.strict_tools)
                quirks = replace(quirks, thinking=thinking, strict_tools=most)
    return quirks


def host_of(url: str) -> str:
    return urlsplit(url).netloc.lower()


def same_server(url: str, other: str) -> bool:
    return host_of(url) == host_of(other) and urlsplit(url).scheme == urlsplit(other).scheme


def serves(provider: Provider, url: str) -> bool:
    """Whether `url` is the provider's own, and so may be given its key."""
    if same_server(url, provider.base_url):
        return True
    secure = url.startswith("https:") or urlsplit(url).hostname in ("localhost", "127.0.0.1")
    return bool(secure and provider.hosts and re.fullmatch(provider.hosts, host_of(url)))


def _check_url(url: str, source: str) -> None:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if "@" in (parts.netloc if valid else url):
        raise ConfigError(f"{source} holds a user name or password. Use api_key= or headers=.")
    if not valid:
        raise ConfigError(
            f"{source} {without_secrets(url)!r} is not an address like 'http://localhost:8000/v1'."
        )


def _provider_at(url: str) -> Provider:
    if host_of(url) in _COMMON_HOSTS:
        return UNLISTED
    return next((row for row in reversed(PROVIDERS.current.values()) if serves(row, url)), UNLISTED)


def _provider_of(name: str) -> Provider:
    # The longest match wins: 'qwen/qwen3' is OpenRouter's. Of equals, the one registered last.
    matches = [
        (match.end(), place, row)
        for place, row in enumerate(PROVIDERS.current.values())
        if row.models and (match := re.match(row.models, name, re.IGNORECASE))
    ]
    if matches:
        return max(matches)[2]
    prefix, colon, _ = name.partition(":")
    if colon:
        problem = unknown_name("provider", prefix, PROVIDERS.current)
    else:
        problem = f"The name {name!r} shows no provider. Known: {', '.join(PROVIDERS.current)}."
    raise ConfigError(f"{problem} Write 'PROVIDER:{name}', give base_url=, or define a preset.")
