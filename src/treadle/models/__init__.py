"""One request to one reply, on any provider, protocol and strategy."""

from treadle.models.adapter import ModelAdapter, ScriptedModel, register_model
from treadle.models.catalog import KnownModel, known_models
from treadle.models.http.auth import Auth
from treadle.models.model import Model, as_model
from treadle.models.presets import register_preset
from treadle.models.protocols import register_protocol
from treadle.models.protocols.base import WireProtocol
from treadle.models.providers import Provider, Quirks, register_provider
from treadle.models.providers.thinking import ThinkingFields
from treadle.models.request import PreparedRequest, Request
from treadle.models.strategies import Strategy, register_strategy

__all__ = [
    "Auth",
    "KnownModel",
    "Model",
    "ModelAdapter",
    "PreparedRequest",
    "Provider",
    "Quirks",
    "Request",
    "ScriptedModel",
    "Strategy",
    "ThinkingFields",
    "WireProtocol",
    "as_model",
    "known_models",
    "register_model",
    "register_preset",
    "register_protocol",
    "register_provider",
    "register_strategy",
]
