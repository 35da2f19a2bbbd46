"""One request to one reply, on any provider, protocol and strategy."""

from treadle.models.adapter import ModelAdapter, register_model
from treadle.models.backend import PreparedRequest
from treadle.models.catalog import KnownModel, known_models
from treadle.models.model import Model, as_model
from treadle.models.presets import register_preset
from treadle.models.protocols import register_protocol
from treadle.models.protocols.base import WireProtocol
from treadle.models.providers import Provider, register_provider
from treadle.models.quirks import Quirks, ThinkingFields
from treadle.models.request import Request
from treadle.models.scripted import ScriptedModel
from treadle.models.strategies import register_strategy
from treadle.models.strategies.base import Strategy

__all__ = [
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
