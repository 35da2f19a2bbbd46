"""Wire formats, a file each. A protocol is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING

from treadle.errors import ConfigError, unknown_name
from treadle.models.registry import Registry, Undo

if TYPE_CHECKING:
    from treadle.models.protocols.base import WireProtocol

_PROTOCOLS: "Registry[WireProtocol | None]" = Registry(
    dict.fromkeys(("openai-chat", "openai-responses", "anthropic", "gemini"))
    | dict.fromkeys(("bedrock-converse", "vertex-anthropic"))
)


def register_protocol(name: str, protocol: "WireProtocol") -> Undo:
    """Name a wire format, for `protocol=`. It returns a function that undoes this."""
    return _PROTOCOLS.register(name.lower(), protocol)


def check_protocol(name: str) -> None:
    if name not in _PROTOCOLS.current:
        raise ConfigError(unknown_name("protocol", name, _PROTOCOLS.current))


def get_protocol(name: str) -> "WireProtocol":
    check_protocol(name)
    module = f"{__name__}.{name.replace('-', '_')}"
    return _PROTOCOLS.current[name] or import_module(module).PROTOCOL
