"""Test an agent with no key and no network.

pytest imports this package in every run, so its names are loaded on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.models import ScriptedModel
    from treadle.testing.fakes import FakeModels, RecordedCall, fake_models
    from treadle.testing.scripts import tool_call
else:
    _HOMES = {
        "FakeModels": "testing.fakes",
        "RecordedCall": "testing.fakes",
        "ScriptedModel": "models",
        "fake_models": "testing.fakes",
        "tool_call": "testing.scripts",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'treadle.testing' has no attribute {name!r}")
        return getattr(import_module(f"treadle.{_HOMES[name]}"), name)


__all__ = ["FakeModels", "RecordedCall", "ScriptedModel", "fake_models", "tool_call"]
